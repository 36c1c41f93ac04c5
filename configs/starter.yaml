# Runs anywhere, on a file of your own: opsd train --config starter.yaml --data.train rows.jsonl
# Each row needs a `question` and a short `answer`, and may have an `image`. The teacher is the student's initial
# weights, told the row's `hint`, or else its answer. A fifth of the rows are held out.
output_dir: runs/starter

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_tower, projector]
  lora: {r: 16, alpha: 32}
  processor:
    do_image_splitting: false   # one tile of 64 tokens an image
    size: {longest_edge: 512}

teacher:
  prompt_template: |-
    {% if hint is defined %}{{ hint }}{% else %}The answer is {{ answer }}.{% endif %}
    {{ prompt }}

data:
  train: rows.jsonl
  eval_fraction: 0.2
  instruction: Answer with a single word or number.

rollout: {max_new_tokens: 8}
train: {steps: 20, prompts_per_step: 8, learning_rate: 4.0e-4, warmup_steps: 2, eval_every: 10}
