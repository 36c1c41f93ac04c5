# SDPO without feedback: Qwen3-8B learns from its moving average, which has read a right sample of the same question.
#
# Source: Hübotter et al. 2026, arXiv 2601.20802; experiments/generalization/run_sdpo_all.sh in
#   github.com/lasgroup/SDPO.
# Published score: the best mean@16 within 5 hours is 80.9 on chemistry, against 41.2 at the start and 74.5 for GRPO.
#   Physics has 75.6, biology 56.8, materials 78.4 and tool use 68.5. We have not reproduced it: this file has been
#   trained with tiny random models only.
# Hardware: 4 GPUs of 80 GB, as `opsd plan` calculates for prompts of 2,043 tokens.
#   It does not count what a sample adds to the teacher's prompt.
# Data: `system`, `prompt` and `answer`. Clone that repository into data/SDPO. Each folder of its datasets/ is one
#   run. For datasets/tooluse, add --data.answer_match react --reward.extract null.
# Differences from the original:
# - The teacher's prompt is in our own words, and is not cut at 10,240 tokens.
# - The sibling is the group's first other right sample. The original's is arbitrary, since it reorders the batch.
# - Samples come from the native engine, whose probabilities are the student's, so they need no correction. The
#   original corrects vLLM's, as `rollout.importance_cap: 2` does with `rollout.engine: vllm`.
# - Its other ratio is left out, since it is 1 with one update a step.
# - A letter is right in either case, and needs its closing tag. `react` also reads arguments that are nested.
# - Weight decay leaves out biases and norms, and the warm-up's first step has a rate above zero.
# - The last rows of an epoch are trained on, and not dropped.
# - It also evaluates before training, and gives a greedy reply beside the 16 samples. It has no limit of 5 hours.
output_dir: runs/sdpo

student:
  model: Qwen/Qwen3-8B
  chat_template_kwargs: {enable_thinking: false}

teacher:
  model: ema
  ema_rate: 0.05
  placement: sharded
  context: {name: sibling, arguments: {with_feedback: null}}

data:
  train: data/SDPO/datasets/sciknoweval/chemistry/train.json
  eval: data/SDPO/datasets/sciknoweval/chemistry/test.json
  max_prompt_tokens: 2048
  skip_bad_rows: true   # longer prompts are dropped

reward: {extract: "<answer>(.*?)</answer>"}
rollout: {samples_per_prompt: 8, max_new_tokens: 8192}
loss: {beta: 0.5, top_k: 100, reduction: sample_mean}
eval: {samples: 16, temperature: 0.6, top_p: 0.95}

train:
  epochs: 30
  prompts_per_step: 32
  learning_rate: 1.0e-5
  warmup_steps: 10
  weight_decay: 0.01
  eval_every: 5
  rank_timeout: 1800
