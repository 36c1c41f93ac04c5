# OPSD on mathematics: Qwen3-1.7B learns from its own initial weights, which have read a worked solution.
#
# Source: Zhao et al. 2026, arXiv 2601.18734, as revised on 18 March 2026; scripts/run_opsd_1b.sh in
#   github.com/siyan-zhao/OPSD.
# Published score: at step 100, mean@12 rises from 51.5 to 57.2 on AIME24, from 36.7 to 41.1 on AIME25, and from 23.1
#   to 29.2 on HMMT25. We have not reproduced it: this file has been trained with tiny random models only.
# Hardware: 1 GPU of 80 GB, as `opsd plan` calculates for prompts of 2,089 tokens.
# Data: `problem` and `solution`. The benchmarks need `problem` and `answer`.
# Differences from the original:
# - The prompts are in our own words.
# - It stops at step 100, at a constant rate. The original decays linearly over 30 epochs, by under 1% in those steps.
#   That schedule, and the lack of weight decay, are inferred from its trainer's defaults.
# - Samples come from the native engine, and not from vLLM.
# - The benchmarks are scored in the run, by math-verify, with a greedy reply beside the 12 samples.
output_dir: runs/opsd_maths

student:
  model: Qwen/Qwen3-1.7B
  chat_template_kwargs: {enable_thinking: false}
  lora: {r: 64, alpha: 128, target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}

teacher:
  model: self
  chat_template_kwargs: {enable_thinking: true}
  prompt_template: |-
    Problem: {{ problem }}

    --- A worked solution begins ---
    {{ solution }}
    --- The worked solution ends ---

    Make sure that you see why it holds. Then reach the same answer by reasoning of your own, and copy nothing from it.

    Work through it one step at a time, and write the result in \boxed{}.

data:
  train: siyanzhao/Openthoughts_math_30k_opsd
  eval:
    - {path: HuggingFaceH4/aime_2024, name: aime24}
    - {path: yentinglin/aime_2025, name: aime25}
    - {path: MathArena/hmmt_feb_2025, name: hmmt25}
  prompt_template: |-
    Problem: {{ prompt }}

    Work through it one step at a time, and write the result in \boxed{}.
  answer_match: math

rollout: {max_new_tokens: 1024, temperature: 1.1, top_p: 0.95, top_k: 20}
loss: {beta: 0.0, clip: 0.05, temperature: 1.1}

eval:
  samples: 12
  temperature: 1.0
  top_k: 0
  max_new_tokens: 38912
  chat_template_kwargs: {enable_thinking: true}
  teachers: false   # HMMT25 has no solutions to show

train:
  steps: 100
  prompts_per_step: 32
  learning_rate: 5.0e-6
  max_grad_norm: 0.1
  eval_every: 0
  rank_timeout: 7200   # ranks end such long evaluations far apart
