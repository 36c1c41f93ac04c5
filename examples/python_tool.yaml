# python_tool.py on questions that a short program answers. The teacher is the student, told to write one.
# From the checkout: opsd train --config examples/python_tool.yaml
output_dir: runs/python_tool

student:
  model: Qwen/Qwen3-1.7B
  lora: {}
  chat_template_kwargs: {enable_thinking: false}

teacher:
  prompt_template: "{{ prompt }} Run a short Python program that prints the result, and then give that number alone."

data: {train: examples/python_tool.jsonl, eval_fraction: 0.25}
rollout:
  tools: ["examples.python_tool:python"]
  max_turns: 4
  max_new_tokens: 768
  samples_per_prompt: 2
  max_concurrent_calls: 8   # each call is a process
train: {steps: 20, prompts_per_step: 4, learning_rate: 2.0e-4}
