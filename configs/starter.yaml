# Runs anywhere, on a file of your own: opsd train --config starter.yaml --data.train rows.jsonl
# Each row needs a `question` and a short `answer`, and may have an `image`. A fifth of the rows are held out.
# The student sees the bare question. Its teacher is its own initial weights, given rules for the form of an answer and
# the row's `hint`, if it has one. The answers serve only to measure the two. docs/measurements.md has the gain.
# A hint should give evidence and not the answer, since a teacher that is told the answer can do harm.
output_dir: runs/starter

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_tower, projector]
  lora: {r: 16, alpha: 32}
  processor: {do_image_splitting: false, do_resize: false}   # an image is scaled once, to one tile of 64 tokens

teacher:
  prompt_template: |-
    {% if hint is defined %}{{ hint }}
    {% endif %}Keep to these instructions for the question below:
    -Use as few words as you can.
    -Write a number in full, in digits, without units.
    -Do not end with a period.
    Question: {{ prompt }}

data:
  train: rows.jsonl
  eval_fraction: 0.2

rollout: {samples_per_prompt: 2, max_new_tokens: 10}
loss: {beta: 0}   # forward KL

train:
  steps: 20
  prompts_per_step: 8
  learning_rate: 1.0e-3
  lr_schedule: linear
  warmup_steps: 3
  eval_every: 0            # before and after training only
  min_teacher_lead: 0.05   # the run stops before training unless the teacher leads by 5 points
