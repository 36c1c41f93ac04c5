"""On-policy self-distillation for vision-language and text models.

`__all__` is the whole public surface, which docs/python.md describes. The modules are internal.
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

_HOMES = {
    "train": "api",
    "TrainResult": "api",
    "evaluate": "api",
    "EvalResult": "api",
    "Config": "config",
    "UserError": "errors",
    "run_python": "confinement",
}


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `import opsd` and `opsd --help` wait for nothing."""
    if name not in __all__:
        raise AttributeError(f"module 'opsd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opsd.{_HOMES.get(name, 'plugins')}"), name)


def __dir__() -> list[str]:
    return __all__
