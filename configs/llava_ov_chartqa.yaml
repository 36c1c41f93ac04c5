# For GPUs: LLaVA-OneVision 0.5B taught by the 7B model on ChartQA.
# Unpack the release (github.com/vis-nlp/ChartQA) so that data/chartqa holds train/ and val/. Then:
#   accelerate launch --config_file configs/accelerate/zero2.yaml --num_processes 8 \
#     train.py --config llava_ov_chartqa.yaml
# The values are a starting point: this recipe has been run with tiny models only.
output_dir: runs/llava_ov_chartqa

student:
  model: llava-hf/llava-onevision-qwen2-0.5b-ov-hf
  freeze: [vision_tower]

teacher:
  model: llava-hf/llava-onevision-qwen2-7b-ov-hf
  placement: auto

data:
  train: [data/chartqa/train/train_human.json, data/chartqa/train/train_augmented.json]
  eval: [data/chartqa/val/val_human.json, data/chartqa/val/val_augmented.json]
  instruction: Answer with a single word or number.
  answer_match: chartqa

rollout:
  samples_per_prompt: 8
  max_new_tokens: 32

loss:
  beta: 0.5

train:
  epochs: 1
  prompts_per_step: 32
  learning_rate: 1.0e-5
  warmup_steps: 20
  lr_schedule: cosine
  eval_every: 100
