"""One training step, a file for each stage. Start at `train_step.py`."""
