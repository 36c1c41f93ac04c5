"""The objectives, and the loss that evaluates them and computes their gradient.

An objective is a function from a `TokenBatch` to a loss for each token. Start at `built_in.py`, which has those that
opsd ships with their formulas, and then read `Term` in `terms.py`, which records what an objective needs from a step.

Before training:

- `loading.py` makes the run's terms from its settings.
- `routing.py` chooses each sample's objectives, and `token_weights.py` helps to weigh its tokens.
- `readouts.py` computes logprobs and divergences without gradient.

The loss of one micro-batch, from the outside in:

- `targets.py` collates the micro-batch, and `student.py` is the module that the engine calls with it.
- `chunked_loss.py` applies the LM head to a few tokens at a time, in the sizes that `sizes.py` sets.
- `logits.py` and `teacher_logits.py` compute the logits. `stop_class.py` and `marginalisation.py` adapt those of a
  teacher that has other stop tokens or another vocabulary.
- `loss.py` calls the objectives on one block of logits, and records the results in `token_stats.py`.
- `divergence.py` and `variants.py` have the divergences' arithmetic, which `fusion.py` compiles.

Users' objectives:

- `plugin_calls.py` calls one, and validates its results through `checks.py`. `named_teachers.py` is an example.
- `modules.py`, `module_state.py` and `frozen_plugins.py` support those that have parameters of their own.
"""

from opsd.objectives.built_in import obstacle_to_logprobs
from opsd.objectives.divergence import DIVERGENCE_METRICS
from opsd.objectives.fusion import DivergenceKernels
from opsd.objectives.loading import load_terms
from opsd.objectives.loss import Loss, policy_temperature
from opsd.objectives.module_state import (
    ModuleSnapshot,
    ModuleState,
    load_module_state,
    module_state,
    parameter_shapes,
    share_buffers,
)
from opsd.objectives.modules import ObjectiveModule, ObjectiveModules, has_trainable_parameters
from opsd.objectives.readouts import (
    forward_and_reverse_kl,
    likeliest_ids,
    logprobs_and_entropy,
    teacher_logprobs,
    token_divergences,
    token_logprobs,
)
from opsd.objectives.routing import route_samples, trainable_objectives, trained_tokens
from opsd.objectives.sizes import block_tokens, piece_tokens
from opsd.objectives.student import Guard, Student, checkpoint_names
from opsd.objectives.targets import TeacherOutput, TokenOrigin, collate, loss_ids
from opsd.objectives.terms import Term
from opsd.objectives.token_stats import TokenStats
from opsd.objectives.token_weights import call_token_weights, reduction_factors
