# calculator.py on products of large numbers. The teacher is the student, told to use the tool.
# From the checkout: opsd train --config examples/calculator.yaml
output_dir: runs/calculator

student:
  model: Qwen/Qwen3-0.6B
  lora: {}
  chat_template_kwargs: {enable_thinking: false}

teacher:
  prompt_template: "{{ prompt }} Do not work it out yourself. Call the calculator, and then give its result alone."

data: {train: examples/calculator.jsonl, eval_fraction: 0.25}
rollout:
  tools: ["examples.calculator:calculate"]
  max_turns: 3
  max_new_tokens: 192
  samples_per_prompt: 2
train: {steps: 20, prompts_per_step: 4, learning_rate: 2.0e-4}
