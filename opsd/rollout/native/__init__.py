"""The native rollout engine: continuous batching over a paged KV cache, in the manner of vLLM.

Start at `engine.py`, whose loop admits requests, prefills their prompts and decodes. It uses these parts:

- `scheduler.py` admits samples first come, first served, up to 512 at once. If the cache fills, the newest sample is
  preempted, and is later prefilled again as a longer prompt.
- `kv_cache.py` keeps keys and values in pages of 64 tokens, within `rollout.max_cache_tokens`. A prompt's pages are
  shared by its samples, and by prompts that have a common prefix and are admitted together. A `PageLayout` is the page
  table of a batch for up to 32 decode steps. `recurrent_cache.py` keeps the states of recurrent layers.
- `runner.py` runs one decode step, under a CUDA graph (`cuda_graphs.py`) for each power of two of the batch size.
- `paged_attention.py` attends page by page in plain torch, over a float32 cache. On CUDA, `triton_attention.py` does so
  in Triton kernels, which `backends.py` first tests against the torch version.
- The `Sampler`, which the plain engine shares, draws the tokens on the device.

In a multi-turn episode, a sample leaves the batch when its turn ends, and keeps its pages and recurrent states:

- `episode_scheduler.py` adds these paused episodes to the scheduler. They too can be preempted.
- `pending_calls.py` decides when they rejoin: at steps that depend only on the tokens, as long as the tools are quick.
- `observations.py` prefills the observations of those that rejoin, in a forward pass that attends to their pages.

On a GPU, eight decode steps are queued before their tokens are copied to the host. The cache is freed after each
rollout. The kernels find it through a table of addresses, so the CUDA graphs outlive it. They are recorded again only
if their other inputs have moved, which happens under ZeRO-3 and with recurrent layers.
"""
