# For 8 GPUs of 80 GB: Qwen3-8B, in full, taught by its own initial weights, which have read a worked solution.
# Each row needs a `problem` and a worked `solution`. Ask first whether it fits:
#   opsd plan --config qwen3_8b_self.yaml --gpus 8 --gpu-memory 80
# The values are a starting point: this recipe has been run with tiny models only.
output_dir: runs/qwen3_8b_self

student:
  model: Qwen/Qwen3-8B
  chat_template_kwargs: {enable_thinking: false}

teacher:
  placement: sharded
  prompt_template: |-
    {{ prompt }}

    One way to solve it:
    {{ solution }}

    Now solve it yourself, without mentioning the above.

data:
  train: data/maths.jsonl
  instruction: Reason step by step, and put the final answer in \boxed{}.
  answer_match: math

rollout: {max_new_tokens: 4096}
loss: {beta: 0.0, clip: 0.05}
train:
  steps: 300
  prompts_per_step: 64
  learning_rate: 1.0e-6
