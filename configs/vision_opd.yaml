# Vision-OPD: Qwen3.5-4B sees the whole picture, and learns from its moving average, which sees a crop.
#
# Source: Yuan et al. 2026, arXiv 2605.18740; scripts/run_vision_opd.sh in github.com/VisionOPD/Vision-OPD.
# Published score: 77.1, the mean of six benchmarks of fine detail. We have not reproduced it: this file has been
#   trained with tiny random models only.
# Hardware: 4 GPUs of 80 GB, as `opsd plan` calculates for prompts of 7,899 tokens.
# Data: `problem`, `images` and `teacher_images`. Download the data set yuanqianhao/Vision-OPD-6K into
#   data/Vision-OPD-6K, and unpack its image archives where they lie. Its conversion to Parquet loads too.
# Differences from the original:
# - Thinking is turned off by the model's own template, where the original replaces the template.
# - Samples come from the native engine, whose probabilities are the student's, so they need no correction. The
#   original corrects vLLM's, as `rollout.importance_cap: 2` does with `rollout.engine: vllm`.
# - Its other ratio is left out, since it is 1 with one update a step.
# - The loss is a mean over all of a step's tokens. The original takes one for each micro-batch.
# - Weight decay leaves out biases and norms, and the warm-up's first step has a rate above zero.
# - The last rows of an epoch are trained on, and not dropped.
# - The six benchmarks are not run. Like the original, it holds nothing out: set data.eval to compare runs.
output_dir: runs/vision_opd

student:
  model: Qwen/Qwen3.5-4B
  chat_template_kwargs: {enable_thinking: false}
  freeze: []

teacher: {model: ema, ema_rate: 0.05}

data:
  train: data/Vision-OPD-6K/train.jsonl
  max_prompt_tokens: 8192

rollout: {samples_per_prompt: 8, max_new_tokens: 1024}
loss: {beta: 0.5, top_k: 100}

train:
  epochs: 1
  prompts_per_step: 96
  learning_rate: 2.0e-6
  warmup_steps: 10
  weight_decay: 0.01
