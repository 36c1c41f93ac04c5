"""One training step: sample from the student, score the samples with the teachers, and update the weights.

Start at `train_step` in `pipeline.py`. It calls the stages in this order:

1. `prompt_loader.py` draws the step's examples and encodes their prompts.
2. `sampling.py` samples completions or episodes. `weight_sync.py` first updates any vLLM servers, and
   `prefill_reuse.py` keeps the prefill for training.
3. `grading.py` grades the samples and routes each to its objectives.
4. `samples.py` converts them to the form that plug-ins see.
5. `teacher_prompts.py` pairs each sample with its teachers' prompts. `context_prompts.py` makes the prompts that
   depend on the samples, and `prompt_tally.py` counts the samples that a teacher had to skip.
6. `forward_passes.py` runs the forward passes without gradient that must precede training, through `student_pass.py`
   and `teacher_pass.py`. `sampler_gap.py` uses them to check vLLM's samples.
7. `weighting.py` computes each token's weight in the loss.
8. `optimization.py` runs the updates. `objective_weights.py` trains any parameters that the objectives have.
9. `loss_metrics.py`, `rollout_metrics.py`, `episode_metrics.py` and `meter.py` compute the step's metrics.

`loaded_models.py` has the student and the teachers, which most stages use.
"""

from opsd.step.loaded_models import Models
from opsd.step.objective_weights import ObjectiveTrainer
from opsd.step.pipeline import Pipeline, StepOutput, train_step
from opsd.step.prompt_loader import PromptLoader
from opsd.step.weight_sync import WeightSync
