# For GPUs: the student sees the whole picture, and its moving average sees a crop of the part that matters.
# Each row needs an `answer`, and a `bbox` in pixels: [left, top, right, bottom].
# A starting point, run with tiny models only: ask `opsd probe` first whether this teacher leads.
output_dir: runs/crop_teacher

student:
  model: Qwen/Qwen2.5-VL-3B-Instruct
  processor: {max_pixels: 1003520}

teacher: {model: ema, ema_rate: 0.05, crop: alone}

data:
  train: data/crops.jsonl
  eval_fraction: 0.05
  instruction: Answer with a single word or phrase.

rollout: {samples_per_prompt: 4, max_new_tokens: 32}
loss: {top_k: 100}
train: {epochs: 1, prompts_per_step: 32, learning_rate: 2.0e-6, warmup_steps: 10}
