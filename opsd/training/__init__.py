"""The loop and its step, building a run from its settings, and resuming one. `step.py` is the place to start."""

from opsd.training.callbacks import load_callbacks
from opsd.training.components import build_components
from opsd.training.finished import require_same_inputs
from opsd.training.lost_rows import stored_entries
from opsd.training.model_loading import Models, inference_engine, load_models, student_dtype
from opsd.training.resume import claim_output_dir, find_resume_point, is_finished
from opsd.training.teacher_setup import place_teachers
from opsd.training.trainer import Trainer
