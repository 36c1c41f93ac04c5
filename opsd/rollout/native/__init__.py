"""The native rollout engine: continuous batching over a paged cache. Start at `engine.py`, the loop over these parts.

- `Scheduler` lets samples in, first come first served, up to 512 at once. If the cache fills, the youngest is preempted
  and later read again as a prompt.
- `KVCache` has pages of 64 tokens, within `rollout.max_cache_tokens`. A prompt's pages are shared by its samples, and
  by prompts that begin alike and start together. A `Layout` says who reads which page, for up to 32 steps.
- `ModelRunner` takes one token of each sample through the decoder, under a CUDA graph for each power of two of the
  batch's size.
- `PagedAttention` attends page by page. On CUDA it uses Triton kernels, which are tried against torch's at first use.
  Elsewhere it is plain torch, with a float32 cache.
- `Sampler`, which the plain engine shares, chooses ids on the device. Its noise is computed there too, from each
  sample's seed and the token's position.

An episode leaves the batch when its turn ends, and keeps its pages and its recurrent states.

- `PendingCalls` says when episodes rejoin: at steps that the tokens decide, as long as their tools answer promptly.
- `ObservationReader` reads the observations of those that rejoin in one pass, which attends to their pages.
- `EpisodeScheduler` adds the paused episodes to a `Scheduler`. They too can be preempted.

On a GPU, eight steps are queued before their ids are read back. The cache is freed after each rollout. The kernels find
it through a table of addresses, so the graphs outlive it. They are recorded again only if what they read has moved:
under ZeRO-3, and with recurrent layers.
"""
