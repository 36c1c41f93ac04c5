"""The plug-in interface: the types that a user's code receives, and the loading and calling of that code.

Start with the public types. `batch.py` has what an objective receives, `samples.py` what token weights and teacher
contexts receive, and `callback.py` the callbacks' hooks.

`loading.py` imports a plug-in and reports its failures. It uses `environment.py` for arguments that come from
environment variables, and `sources.py` to reload edited files. `contents.py` hashes a plug-in that was passed as a
Python object. Nothing here imports torch.
"""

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
