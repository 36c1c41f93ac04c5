"""The seams: what a user's code is given and must return, and how it is loaded and called. It imports no torch."""

from opsd.plugins.batch import Objective, TokenBatch, logprobs_at, sample_runs
from opsd.plugins.callback import HOOKS, Callback, Event
from opsd.plugins.contents import definition_of, object_contents
from opsd.plugins.environment import names_variable, with_variables
from opsd.plugins.loading import (
    FAILURES,
    Plugin,
    fingerprint,
    import_plugin,
    load_plugin,
    name_of,
    place_of,
    what_happened,
)
from opsd.plugins.samples import (
    INITIAL_STUDENT,
    REFERENCE,
    STUDENT,
    TEACHER,
    Reading,
    Row,
    Sample,
    TeacherContext,
    TeacherPrompt,
    TokenWeights,
    Turn,
    not_prepared,
    role_of,
)
from opsd.plugins.sources import imported_sources
