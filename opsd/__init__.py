"""On-policy self-distillation for vision-language and text models.

The names in `__all__` are the whole public interface, and docs/api.md is their reference. Start with `train` and
`evaluate`. The modules are internal, and docs/architecture.md describes how they fit together.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opsd.api import EvalResult, TrainResult, evaluate, train
    from opsd.config import Config
    from opsd.confinement import run_python
    from opsd.errors import UserError
    from opsd.plugins import (
        Callback,
        Event,
        Objective,
        Row,
        Sample,
        TeacherContext,
        TeacherPrompt,
        TokenBatch,
        TokenWeights,
        Turn,
    )

__all__ = [
    "Callback",
    "Config",
    "EvalResult",
    "Event",
    "Objective",
    "Row",
    "Sample",
    "TeacherContext",
    "TeacherPrompt",
    "TokenBatch",
    "TokenWeights",
    "TrainResult",
    "Turn",
    "UserError",
    "evaluate",
    "run_python",
    "train",
]

# The public names that are not listed here are in `opsd.plugins`.
_MODULE_BY_NAME = {
    "train": "api",
    "TrainResult": "api",
    "evaluate": "api",
    "EvalResult": "api",
    "Config": "config",
    "UserError": "errors",
    "run_python": "confinement",
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that `import opsd` and `opsd --help` stay fast."""
    if name not in __all__:
        raise AttributeError(f"module 'opsd' has no attribute {name!r}")
    module_name = _MODULE_BY_NAME.get(name, "plugins")
    module = importlib.import_module(f"opsd.{module_name}")
    return getattr(module, name)


def __dir__() -> list[str]:
    """List the public names, including those that have not been imported yet."""
    return __all__
