"""The training loop: steps, and the callbacks, saving and evaluation between them. Start at `trainer.py`."""

from opsd.training.trainer import Trainer
