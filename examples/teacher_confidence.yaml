# teacher_confidence.py on the built-in charts, whose rows give the teacher a hint.
# From the checkout: opsd train --config examples/teacher_confidence.yaml
output_dir: runs/teacher_confidence

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: {do_image_splitting: false, size: {longest_edge: 512}}

data: {train: "builtin:charts", eval: "builtin:charts"}
rollout: {samples_per_prompt: 1, max_new_tokens: 4}
train: {steps: 20, prompts_per_step: 4, learning_rate: 2.0e-4}

loss:
  routing: examples.teacher_confidence:loss
  token_weights: examples.teacher_confidence:digit_places
