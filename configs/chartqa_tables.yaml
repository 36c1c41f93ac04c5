# For GPUs: LLaVA-OneVision 0.5B taught by its own initial weights, which also read the chart's data table.
# Unpack the ChartQA release (github.com/vis-nlp/ChartQA) so that data/chartqa holds train/ and val/.
# A starting point, run with tiny models only: ask `opsd probe` first whether this teacher leads.
output_dir: runs/chartqa_tables

student:
  model: llava-hf/llava-onevision-qwen2-0.5b-ov-hf

teacher:
  prompt_template: |-
    {% if table is defined %}The chart's data:
    {{ table }}
    {% endif %}{{ prompt }}

data:
  train: [data/chartqa/train/train_human.json, data/chartqa/train/train_augmented.json]
  eval: [data/chartqa/val/val_human.json, data/chartqa/val/val_augmented.json]
  instruction: Answer with a single word or number.
  answer_match: chartqa

rollout: {samples_per_prompt: 8, max_new_tokens: 32}
train: {epochs: 1, prompts_per_step: 32, warmup_steps: 20, eval_every: 100}
