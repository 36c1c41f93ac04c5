"""Opens anything that holds a model: a whole one, an adapter, a checkpoint or a run folder. Start at `opening.py`."""

from opsd.holders.opening import open_student, open_teacher
