"""Opens a pretrained model, from a folder or the hub, and loads its weights. Start at `pretrained.py`."""
