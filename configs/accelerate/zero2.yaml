# accelerate launch --config_file configs/accelerate/zero2.yaml --num_processes N train.py --config ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
num_machines: 1
num_processes: 2
