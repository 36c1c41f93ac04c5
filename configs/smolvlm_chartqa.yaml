# Runs on a CPU: SmolVLM-500M teaches SmolVLM-256M to answer questions about charts. The rows need no answers.
#   opsd train --config smolvlm_chartqa.yaml --data.train rows.jsonl
# On 2 cores in float32 that takes 28 minutes, when every row has a chart of its own. More rows add no steps.
# Add --data.eval or --data.eval_fraction for an accuracy. By default it reads ChartQA (github.com/vis-nlp/ChartQA),
# from data/chartqa/test. It is the distillation that the study in docs/measurements.md chose. There it tied with SFT on
# 32 labelled rows, and did not improve on the untrained student with this prompt.
output_dir: runs/smolvlm_chartqa

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_tower, projector]
  lora: {r: 16, alpha: 32}
  processor: &one_tile {do_image_splitting: false, do_resize: false}   # scaled once, straight to the tile

teacher:
  model: HuggingFaceTB/SmolVLM-500M-Instruct
  processor: *one_tile

data:
  train: data/chartqa/test/test_*.json
  # Rules before the question get a bare value from both models, which a line after it does not.
  prompt_template: |-
    Keep to these instructions for the question below:
    -Use as few words as you can.
    -Write a number in full, in digits, without units.
    -Do not end with a period.
    Question: {{ prompt }}
  answer_match: chartqa

reward: {extract: '^.*[^.\s]'}   # drops SmolVLM's closing full stop, for which `chartqa` would mark "Yes." wrong

rollout: {samples_per_prompt: 2, max_new_tokens: 10}
loss: {beta: 0}
train: {steps: 40, prompts_per_step: 8, learning_rate: 1.0e-3, lr_schedule: linear, warmup_steps: 3, eval_every: 0}
