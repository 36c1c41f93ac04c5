# Runs anywhere, a laptop's CPU included. SmolVLM learns to read a bar by its place in a chart,
# taught by its own initial weights, which are also told the bar's label.
output_dir: runs/opsd
seed: 0

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_tower, projector]
  lora: {r: 16, alpha: 32}
  processor:
    do_image_splitting: false   # one tile of 64 tokens a chart
    size: {longest_edge: 512}

teacher:
  model: self
  prefix_cache_mb: 256   # holds all 48 charts

data:
  train: builtin:charts
  eval: builtin:charts

rollout:
  max_new_tokens: 4

loss:
  beta: 0.0   # forward KL

train:
  steps: 60
  prompts_per_step: 8
  learning_rate: 4.0e-4
  warmup_steps: 3
  lr_schedule: linear
  eval_every: 30
