# For 8 GPUs of 80 GB: Qwen2.5-VL 7B, in full, taught by the 72B model. Each row needs an `image` and a `question`.
# Ask first whether it fits:
#   opsd plan --config qwen_vl_72b_to_7b.yaml --gpus 8 --gpu-memory 80
# The values are a starting point: this recipe has been run with tiny models only.
output_dir: runs/qwen_vl_72b_to_7b

student:
  model: Qwen/Qwen2.5-VL-7B-Instruct

teacher:
  model: Qwen/Qwen2.5-VL-72B-Instruct
  placement: sharded

data:
  train: data/questions.jsonl

rollout: {samples_per_prompt: 4, max_new_tokens: 1024}
train:
  steps: 300
  prompts_per_step: 64
  learning_rate: 1.0e-6
