# For GPUs: a text model taught by its own initial weights, which have read a worked solution.
# Each row needs a `problem` and a worked `solution`, as in MATH and the OPSD paper's data, and may have a short `answer`.
# A starting point, run with tiny models only: ask `opsd probe` first whether this teacher leads.
output_dir: runs/text_maths

student:
  model: Qwen/Qwen2.5-1.5B-Instruct
  lora: {r: 64, alpha: 128}

teacher:
  prompt_template: |-
    {{ prompt }}

    One way to solve it:
    {{ solution }}

    Now solve it yourself, without mentioning the above.

data:
  train: data/maths.jsonl
  eval_fraction: 0.02
  instruction: Reason step by step, and put the final answer in \boxed{}.
  answer_match: math

reward: {extract: boxed}
rollout: {max_new_tokens: 1024}
loss: {beta: 0.0, clip: 0.05}
train: {steps: 300, prompts_per_step: 32, warmup_steps: 10, patience: 2}
