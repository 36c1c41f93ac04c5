"""The loss: routing samples to objectives, their values and gradients, and the module that an engine trains."""

from opsd.objectives.divergence import METRICS
from opsd.objectives.routing import per_token, route
from opsd.objectives.student import Student
from opsd.objectives.targets import TokenOrigin, collate, for_teacher
from opsd.objectives.token_stats import TokenStats
