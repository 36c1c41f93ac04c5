# RLSD: Qwen3-VL-8B learns from rewards. A copy of it, told the answer, decides which tokens get the credit.
#
# Source: Yang et al. 2026, arXiv 2604.03128; examples/visual_rl/rlsd_train.sh in github.com/iie-ycx/RLSD.
# Published score: 56.18, the mean of five benchmarks, against 51.49 at the start and 53.86 for GRPO. We have not
#   reproduced it: this file has been trained with tiny random models only.
# Hardware: 4 GPUs of 80 GB, as `opsd plan` calculates for prompts of 2,114 tokens.
# Data: `problem`, `answer`, `images` and `problem_type`. Download the data set iieycx/rlsd-train-MMFineReason-123K
#   into data/rlsd, and unpack val_data_image.zip there.
# Differences from the original:
# - The prompts are in our own words. The teacher also reads the student's instruction, and options are lettered.
# - The graders are ours. `numerical` is graded by math-verify, and not to two decimals. A type that is not listed
#   below is graded by `exact`, where the original has ROUGE and graders for OCR, code and grounding.
# - The format reward does not forgive spaces inside a tag.
# - An advantage is divided by its group's deviation plus 1e-4, and not plus 1e-6.
# - PPO's clip of 0.2 and 0.28 is left out, since the ratio is 1 with one update a step.
# - Samples come from the native engine, and not from vLLM.
# - Weight decay leaves out biases and norms. The last rows of an epoch are trained on, and not dropped.
# - Held-out replies are greedy, where the original samples with a presence penalty. The five benchmarks are not run.
output_dir: runs/rlsd

student:
  model: Qwen/Qwen3-VL-8B-Instruct
  freeze: []
  processor: {min_pixels: 262144, max_pixels: 1048576}

teacher:
  model: live
  update_every: 20
  placement: sharded
  prompt_template: |-
    {{ prompt }}

    For reference, the final answer is: {{ answer }}

    Now solve the problem independently, with your reasoning in <thought></thought> and your answer in <answer></answer>.

data:
  train: data/rlsd/MMFineReason_data_with_conclusion.json
  eval: data/rlsd/vl_math_val_mini_data.json
  shuffle: false
  max_prompt_tokens: 16384
  prompt_template: |-
    {% set wanted = {
      "math": "the result", "multiple choice": "only the right option's letter", "numerical": "only the number",
    } -%}
    Reason between <thought> and </thought>. Then put {{ wanted.get(problem_type | lower, "your answer") }} between <answer> and </answer>.

    {{ prompt }}

reward:
  extract: <answer>(.*?)</answer>
  format: <thought>.*</thought>.*<answer>.*</answer>
  column: problem_type
  cases:
    multiple choice: choice
    numerical: math
    math:
      answer_match: math
      functions:
        - {name: math, weight: 0.9}
        - {name: format, weight: 0.1}
        - name: trl.rewards:get_soft_overlong_punishment   # as in the original, it starts past the longest sample
          weight: 0.1
          arguments: {max_completion_len: 16384, soft_punish_cache: 3072}

rollout: {samples_per_prompt: 8, max_new_tokens: 4096}
loss: {routing: rlsd, rlsd_lambda: 0.5, rlsd_steps: 60, rlsd_clip: 0.2}
eval: {teachers: false}   # a sharded teacher answers slowly

train:
  epochs: 10
  prompts_per_step: 256
  learning_rate: 1.0e-6
  weight_decay: 0.01
  eval_every: 5
  rank_timeout: 1800
