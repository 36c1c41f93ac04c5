# A teacher for each row: Qwen3-VL-8B learns GSM8K from Qwen3-32B and Geometry3K from Qwen3-VL-32B, in the same steps.
#
# Source: examples/on_policy_distillation_trainer/run_qwen3_8b_mopd_fsdp.sh in github.com/verl-project/verl.
# Published score: none was found. We have not reproduced the run: this file has been trained with tiny random models
#   only.
# Hardware: 8 GPUs of 80 GB, as `opsd plan` calculates for prompts of 988 tokens.
# Data: GSM8K's `question` and `answer`, and Geometry3K's `problem`, `images` and `answer`. They have no `data_source`,
#   so each source gives its own. A file of yours needs that column.
# Differences from the original:
# - The requests for steps and a format are in our own words.
# - The teachers are sharded over the student's GPUs. The original serves each on 2 more, as their `url` would.
# - A teacher's own chat template renders its prompt, where the original passes on the student's ids.
# - Samples come from the native engine, and not from vLLM.
# - Weight decay leaves out biases and norms. The last rows of an epoch are trained on, and not dropped.
# - Held-out replies are graded by math-verify, before training and every 50 steps, and not every 5. Geometry3K's
#   score has no share for the format.
output_dir: runs/teacher_per_row

student:
  model: Qwen/Qwen3-VL-8B-Instruct
  freeze: []

teachers:
  openai/gsm8k: {model: Qwen/Qwen3-32B, placement: sharded}
  hiyouga/geometry3k: {model: Qwen/Qwen3-VL-32B-Instruct, placement: sharded}

data:
  train:
    - &gsm8k
      path: openai/gsm8k
      subset: main
      defaults: {data_source: openai/gsm8k}
      prompt_template: "{{ prompt }}\nGo one step at a time, and end with a line of #### and the number."
    - &geometry3k
      path: hiyouga/geometry3k
      defaults: {data_source: hiyouga/geometry3k}
      prompt_template: "{{ prompt }}\nReason between <think> and </think>, and then write the result in \\boxed{}."
  eval: [*gsm8k, {<<: *geometry3k, split: test}]
  teacher_column: data_source
  answer_match: math
  max_prompt_tokens: 1024
  skip_bad_rows: true   # longer prompts are dropped

rollout: {max_new_tokens: 2048}
loss: {sampled_token: true, sampled_token_clamp: 10}
eval: {teachers: false}   # sharded teachers answer slowly

train:
  epochs: 15
  prompts_per_step: 128
  learning_rate: 1.0e-6
  weight_decay: 0.01
  save_every: 200
