"""One training step, with a file for each stage. Start at `train_step.py`."""

from opsd.step.loaded_models import Models
from opsd.step.prompt_loader import PromptLoader
from opsd.step.train_step import Pipeline, StepOutput, train_step
from opsd.step.weight_sync import WeightSync
