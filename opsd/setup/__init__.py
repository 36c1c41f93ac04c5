"""Builds a run from its settings: its models, their placement and its engine. Start at `run.py`."""

from opsd.setup.callbacks import callback_state, load_callbacks
from opsd.setup.model_loading import Models, inference_engine, load_models, student_dtype
from opsd.setup.run import build_components
from opsd.setup.teacher_placement import place_teachers
