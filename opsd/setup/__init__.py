"""Building a run from its settings: its models, their placement and its engine. Start at `build_run` in `run.py`.

It calls the other modules in this order:

- `callbacks.py` loads and validates the user's callbacks.
- `rollout_servers.py` connects to the vLLM servers that sample.
- `teacher_lead.py` implements `train.min_teacher_lead`.
- `device_memory.py` measures the available memory, and `auto_settings.py` resolves the `auto` settings for it.
- `teacher_placement.py` chooses each teacher's devices, or connects to its servers.
- `model_loading.py` loads the student, and `teacher_loading.py` its teachers.
"""

from opsd.setup.auto_settings import resolve_auto_for_evaluation
from opsd.setup.callbacks import callback_state, load_callbacks
from opsd.setup.model_loading import load_for_inference, load_models, student_dtype
from opsd.setup.run import Run, build_run
from opsd.setup.teacher_lead import require_lead
from opsd.setup.teacher_placement import connect_teachers, place_teachers, require_servable_ids
