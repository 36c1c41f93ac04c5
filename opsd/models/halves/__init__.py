"""A decoder layer as two pure functions of tensors, its "halves": one before attention, and one after.

Only attention depends on how tokens are packed or cached. The halves treat each token alone, so `torch.compile` needs
to compile them only once, and training and decoding share them. Start at `layer.py`.

- `layer.py` defines the halves, from the projections and norms in `operations.py`.
- `reading.py` extracts their weights from a transformers layer.
- `passes.py` runs them over a packed sequence, and `decoding.py` over one new token of each sample.
- `sampling.py` chooses the form of the decoding step for each rollout.
- `trials.py` tests all of these against transformers' own layers before a run relies on them.
"""
