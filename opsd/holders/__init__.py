"""Opening of anything that a model setting can name: a whole model, an adapter, a checkpoint or a run folder.

A holder is an adapter or a checkpoint: it has trained weights, and names the base model that they apply to. To open a
model is to read its config, tokenizer and processor, without loading its weights.

Start at `lineage.py`, which follows holders down to a whole model. `peft_adapters.py` and `training_checkpoints.py` are
the two kinds of holder. `opening.py` opens a run's student and teachers, `students.py` decides whether a student's
adapter goes on training, and `run_settings.py` finds the settings that a model was trained with.
"""

from opsd.holders.lineage import MissingBase, open_model, trace_lineage
from opsd.holders.opening import open_student, open_teacher
from opsd.holders.peft_adapters import BASE_FILE
from opsd.holders.run_settings import load_run_config
from opsd.holders.students import ready_to_train
