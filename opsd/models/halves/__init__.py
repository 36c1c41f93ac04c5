"""A decoder layer as two pure functions of tensors, before and after attention. Start at `layer.py`."""
