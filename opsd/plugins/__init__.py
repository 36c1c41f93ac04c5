"""The plug-in interface: the types that a user's code receives, and the loading and calling of that code.

Start with the public types. `batch.py` has what an objective receives, `samples.py` what token weights and teacher
contexts receive, and `callback.py` the callbacks' hooks.

`loading.py` imports a plug-in and reports its failures. It uses `environment.py` for arguments that come from
environment variables, and `sources.py` to reload edited files. `contents.py` hashes a plug-in that was passed as a
Python object. Nothing here imports torch.
"""

from opsd.plugins.batch import Objective, TokenBatch, count_tokens_by_sample, logprobs_at
from opsd.plugins.callback import HOOKS, Callback, Event
from opsd.plugins.contents import definition_of, object_contents
from opsd.plugins.environment import is_env_reference, resolve_env_references
from opsd.plugins.loading import (
    PLUGIN_ERRORS,
    Plugin,
    describe_failure,
    failure_location,
    fingerprint,
    import_plugin,
    load_plugin,
    name_of,
)
from opsd.plugins.samples import (
    INITIAL_STUDENT,
    REFERENCE,
    STUDENT,
    TEACHER,
    PluginInput,
    Row,
    Sample,
    TeacherContext,
    TeacherPrompt,
    TokenWeights,
    Turn,
    role_of,
    unprepared_input_error,
)
from opsd.plugins.sources import imported_sources
