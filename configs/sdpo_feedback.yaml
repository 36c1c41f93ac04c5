# SDPO with feedback: Qwen3-8B writes programs. Its moving average has read a right one, or else why this one failed.
# The reward runs the model's programs, confined by the kernel. docs/programs.md#confinement says what that needs.
#
# Source: Hübotter et al. 2026, arXiv 2601.20802; experiments/rich_feedback/run_sdpo.sh in github.com/lasgroup/SDPO.
# Published score: 48.8 on LiveCodeBench v6, against 41.2 for GRPO. We have not reproduced it: this file has been
#   trained with tiny random models only.
# Hardware: 4 GPUs of 80 GB, as `opsd plan` calculates for prompts of 2,034 tokens.
#   It does not count what a sample adds to the teacher's prompt.
# Data: `prompt` and `tests`. Clone that repository into data/SDPO, and fetch datasets/lcb_v6 as its data/README.md
#   says. Both files have the same LiveCodeBench problems, and train.json has half of each one's tests.
# Differences from the original:
# - The teacher's prompts and the feedback are in our own words, and are not cut at 10,240 tokens.
# - Feedback quotes the shortest test that fails. The original quotes an error first, or else two wrong answers.
# - A program may import anything, and has 4 GiB of memory and not 1. Its output is compared word by word, with
#   numbers by their value. It is the reply's last block that looks like a solution, and not the longest.
# - The sibling is the group's first other right sample. The original's is arbitrary, since it reorders the batch.
# - The EMA's rate is the script's 0.01. The script sets it under a key that its config lacks, whose own rate is 0.05.
# - Each update has the 8 samples of one prompt, where the original's 8 are of any prompts. So one rank computes it
#   while the others wait, unless train.sequence_parallel_size divides it among them.
# - Samples come from the native engine, whose probabilities are the student's, so they need no correction. The
#   original corrects vLLM's, as `rollout.importance_cap: 2` does with `rollout.engine: vllm`.
# - Weight decay leaves out biases and norms. The last rows of an epoch are trained on, and not dropped.
# - A row of more than 32,000,000 characters is skipped.
# - It also evaluates before training, and gives a greedy reply beside the 4 samples.
output_dir: runs/sdpo_feedback

student:
  model: Qwen/Qwen3-8B
  chat_template_kwargs: {enable_thinking: false}

teacher:
  model: ema
  ema_rate: 0.01
  placement: sharded
  context: sibling

data:
  train: data/SDPO/datasets/lcb_v6/train.json
  eval: data/SDPO/datasets/lcb_v6/test.json
  prompt_template: '{{ prompt | replace("(self, ", "(") }}'   # a signature is shown as a plain function's
  answer_match: code
  media_markers: false   # a problem's text may hold <img> or <image>
  max_prompt_tokens: 2048
  skip_bad_rows: true   # longer prompts are dropped

rollout: {samples_per_prompt: 8, max_new_tokens: 8192}
loss: {beta: 1.0, top_k: 20, reduction: sample_mean, ratio_cap: 2}
eval: {samples: 4, temperature: 0.6, top_p: 0.95}

train:
  epochs: 30
  prompts_per_step: 32
  mini_batches: 32
  learning_rate: 1.0e-6
  weight_decay: 0.01
  eval_every: 5
  rank_timeout: 3600   # slow programs hold up their rank
