"""Turns a packed sequence into hidden states, on the packed or the plain path. Start at `base.py`."""
