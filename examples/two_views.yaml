# two_views.py on the built-in charts. Both teachers are SmolVLM-500M, which is loaded once.
# From the checkout: opsd train --config examples/two_views.yaml
output_dir: runs/two_views

student:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  lora: {}
  processor: &one_tile {do_image_splitting: false, size: {longest_edge: 512}}

data: {train: "builtin:charts", eval: "builtin:charts"}
rollout: {samples_per_prompt: 4, max_new_tokens: 4}
train: {steps: 20, prompts_per_step: 4, learning_rate: 2.0e-4}

teacher:
  model: &large HuggingFaceTB/SmolVLM-500M-Instruct
  processor: *one_tile
  context: student   # without the rows' hints, so that the views differ in the image alone
teachers:
  blurred: {model: *large, processor: *one_tile, context: "examples.two_views:blurred"}

loss:
  routing: examples.two_views:loss
  token_weights: examples.two_views:weights
  reduction: sum   # the weights add up to 1
