"""The native rollout engine: continuous batching over a paged cache. Start at `engine.py`."""
