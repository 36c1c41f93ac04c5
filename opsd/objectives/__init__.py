"""The loss: routing samples to objectives, their weights and gradients, and the module that an engine trains."""

from opsd.objectives.chunked_loss import divergences, likeliest_ids, token_logprobs
from opsd.objectives.divergence import METRICS
from opsd.objectives.loss import Loss, policy_temperature
from opsd.objectives.routing import route
from opsd.objectives.student import Guard, Student, checkpoint_names
from opsd.objectives.targets import TokenOrigin, collate
from opsd.objectives.terms import Term, load_terms
from opsd.objectives.token_stats import TokenStats
from opsd.objectives.token_weights import call_token_weights, shares
