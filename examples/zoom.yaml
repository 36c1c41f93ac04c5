# zoom.py on the built-in charts. The teacher is the student, told to look closer before it answers.
# From the checkout: opsd train --config examples/zoom.yaml
output_dir: runs/zoom

student:
  model: Qwen/Qwen3-VL-2B-Instruct
  lora: {}

teacher: {context: "examples.zoom:with_advice"}

data: {train: "builtin:charts", eval: "builtin:charts"}
rollout:
  environment: examples.zoom:Chart
  max_turns: 3
  max_new_tokens: 768   # an enlarged part takes up to 256
  samples_per_prompt: 2
train: {steps: 20, prompts_per_step: 4, learning_rate: 2.0e-4}
