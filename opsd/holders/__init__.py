"""Opens anything that holds a model: a whole one, an adapter, a checkpoint or a run folder. Start at `lineage.py`."""

from opsd.holders.lineage import MissingBase, open_model, trace_lineage
from opsd.holders.opening import open_student, open_teacher
from opsd.holders.peft_adapters import BASE_FILE
from opsd.holders.run_settings import trained_settings
from opsd.holders.students import ready_to_train
