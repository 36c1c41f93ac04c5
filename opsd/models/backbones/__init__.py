"""Backbones, which turn a packed sequence into hidden states for the student and its teachers. Start at `base.py`.

- `packed.py` is the fast path: one forward pass over many samples, which computes each prompt once.
- `plain.py` is the fallback for any model. It calls transformers' own forward, through `transformers_forward.py`.
- `selection.py` chooses between them by comparing logits, which `widening.py` lets it do in float32.
- `frozen_tower.py` caches the outputs of a vision tower that does not train.
"""
