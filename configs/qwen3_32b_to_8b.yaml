# For 8 GPUs of 80 GB: Qwen3-8B, in full, taught by Qwen3-32B. Each row needs a `problem`. Ask first whether it fits:
#   opsd plan --config qwen3_32b_to_8b.yaml --gpus 8 --gpu-memory 80
# The values are a starting point: this recipe has been run with tiny models only.
output_dir: runs/qwen3_32b_to_8b

student:
  model: Qwen/Qwen3-8B

teacher:
  model: Qwen/Qwen3-32B
  placement: sharded

data:
  train: data/maths.jsonl
  instruction: Reason step by step, and put the final answer in \boxed{}.
  answer_match: math

rollout: {samples_per_prompt: 4, max_new_tokens: 8192}
loss: {beta: 1.0}
train:
  steps: 300
  prompts_per_step: 64
  learning_rate: 1.0e-6
