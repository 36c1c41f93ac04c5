# Runs on a CPU: SmolVLM-500M teaches SmolVLM-256M to answer questions about charts. The rows need no answers.
#   opsd train --config smolvlm_chartqa.yaml --data.train rows.jsonl
# Add --data.eval or --data.eval_fraction for an accuracy. By default it reads ChartQA (github.com/vis-nlp/ChartQA),
# from data/chartqa/test. It is the distillation that the study in docs/measurements.md chose. There it taught the form
# of an answer, and SFT on 32 labelled rows did better.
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
  instruction: Answer with a single word or number.
  answer_match: relaxed

rollout: {samples_per_prompt: 2, max_new_tokens: 10}
train: {steps: 48, prompts_per_step: 8, learning_rate: 5.0e-4, lr_schedule: linear, warmup_steps: 3, eval_every: 0}
