# For GPUs: clicks that hit are trained by GRPO. Clicks that miss are taught by a teacher that is told the box.
# Each row needs a screenshot, an instruction, and a `bbox` in fractions of the image, as in SeeClick's data.
# A starting point, run with tiny models only: ask `opsd probe` first whether this teacher leads.
output_dir: runs/gui_grounding

student:
  model: Qwen/Qwen2-VL-2B-Instruct
  processor: {max_pixels: 1003520}

teacher:
  prompt_template: |-
    {% set edges = bbox | map('float') | list -%}
    The element spans x {{ (edges[0] * 1000) | int }} to {{ (edges[2] * 1000) | int }}, and y {{ (edges[1] * 1000) | int }} to {{ (edges[3] * 1000) | int }}.
    {{ prompt }}

data:
  train: data/screens.jsonl
  eval_fraction: 0.05
  instruction: Answer with the point to click, as (x,y), each from 0 to 1000.
  answer_match: click

reward: {click_scale: 1000, bbox_scale: 1}
rollout: {samples_per_prompt: 8, max_new_tokens: 24}
loss: {routing: distil_on_wrong}
train: {epochs: 1, prompts_per_step: 32, learning_rate: 2.0e-6, warmup_steps: 10}
