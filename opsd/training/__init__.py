"""The training loop, and all that happens between its steps. Start at `Trainer` in `trainer.py`.

It calls the callbacks through `callbacks.py`, evaluates through `held_out.py`, and ends with `final_model.py`.
`optimizer_snapshot.py` lets it save the last completed step when a later one fails half way.
"""

from opsd.training.trainer import Trainer
