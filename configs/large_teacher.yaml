# A large teacher: Qwen3-32B teaches Qwen3-8B on GSM8K and MATH, through the sampled token's log-probability alone.
#
# Source: examples/on_policy_distillation_trainer/run_qwen3_8b_fsdp.sh in github.com/verl-project/verl.
# Published score: none was found. We have not reproduced the run: this file has been trained with tiny random models
#   only.
# Hardware: 4 GPUs of 80 GB, as `opsd plan` calculates for prompts of 987 tokens.
# Data: GSM8K's `question` and `answer`, and MATH's `problem` and `solution`.
# Differences from the original:
# - The requests for steps and a format are in our own words.
# - The teacher is sharded over the student's GPUs. The original serves it on 4 more, as teacher.url would.
# - The teacher's own chat template renders its prompt, where the original passes on the student's ids.
# - Samples come from the native engine, and not from vLLM.
# - Weight decay leaves out biases and norms. The last rows of an epoch are trained on, and not dropped.
# - Held-out replies are graded by math-verify, before training and every 50 steps, and not every 5.
output_dir: runs/large_teacher

student: {model: Qwen/Qwen3-8B}
teacher: {model: Qwen/Qwen3-32B, placement: sharded}

data:
  train:
    - &gsm8k
      path: openai/gsm8k
      subset: main
      prompt_template: "{{ prompt }}\nGo one step at a time, and end with a line of #### and the number."
    - DigitalLearningGmbH/MATH-lighteval
  eval: [*gsm8k, DigitalLearningGmbH/MATH-lighteval]   # their test splits
  prompt_template: "{{ prompt }}\nGo one step at a time, and write the result in \\boxed{}."
  answer_match: math
  shuffle: false
  max_prompt_tokens: 1024
  skip_bad_rows: true   # longer prompts are dropped

rollout: {max_new_tokens: 2048}
loss: {sampled_token: true, sampled_token_clamp: 10}
eval: {teachers: false}   # a sharded teacher answers slowly

train:
  epochs: 15
  prompts_per_step: 128
  learning_rate: 1.0e-6
  weight_decay: 0.01
  save_every: 200
