# SmolLM2-135M learns the game of game.py from itself, shown each route's foods. See docs/agent_study.md.
# From the checkout, this writes the rows and trains: python -m examples.feeding train
output_dir: runs/feeding

student:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16   # on a CPU without bfloat16 instructions, give float32
  lora: {r: 16, alpha: 32}

teacher:
  model: self   # it reads each row's teacher_prompt

data:
  train: runs/feeding_rows/train.jsonl
  eval:
    - {path: runs/feeding_rows/test_regulars.jsonl, name: regulars}
    - {path: runs/feeding_rows/test_stranger.jsonl, name: stranger}

rollout:
  environment: examples.feeding.game:FeedingGame
  max_turns: 4
  max_turn_tokens: 3   # the animal, its food and the end of the turn
  max_new_tokens: 96

loss:
  beta: 0   # forward KL, since at first the student gives the right foods next to no probability

train:
  steps: 20
  prompts_per_step: 8
  learning_rate: 2.0e-3
  lr_schedule: linear
  warmup_steps: 2
  eval_every: 0
