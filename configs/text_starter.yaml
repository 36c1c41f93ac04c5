# Runs anywhere, on a file of your own: opsd train --config text_starter.yaml --data.train prompts.jsonl
# Each row needs only a `prompt`. A fifth of the rows are held out, and `eval/divergence` on them shows how near the
# student has come to its teacher. Replies are cut at 48 tokens, which keeps a CPU quick; raise that for longer ones.
output_dir: runs/text_starter

student:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, alpha: 32}

teacher:
  model: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: prompts.jsonl
  eval_fraction: 0.2

rollout: {max_new_tokens: 48}

train:
  steps: 20
  prompts_per_step: 8
  learning_rate: 1.0e-3
  lr_schedule: linear
  warmup_steps: 3
  eval_every: 10
  save_every: 10
