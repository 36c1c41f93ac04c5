"""The names that the judges of APPS and LiveCodeBench import for a program before it runs."""

import builtins
import importlib
from collections.abc import Iterable
from functools import cache

from opsd.rewards.code.sandboxed.loading import Imports

# The judges run `from module import *` on these. A later module's name hides an earlier one's, as in LiveCodeBench.
STARRED_MODULES = (
    *("typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json"),
)
_SYS_NAMES = (
    *("stdin", "stdout", "stderr", "argv", "maxsize", "float_info", "getsizeof", "intern"),
    *("setrecursionlimit", "getrecursionlimit", "set_int_max_str_digits"),
)
_MODULES = {name: name for name in (*STARRED_MODULES, "time", "fractions")} | {"np": "numpy"}


def imports_for(words: Iterable[str]) -> Imports:
    """Return the judge's implicit imports for those of a program's words that name one, such as `deque` or `np`.

    Only these are loaded, since loading them all would triple the time of a short test.
    """
    supplied_names = _supplied_names()
    return {word: supplied_names[word] for word in sorted(words) if word in supplied_names}


@cache
def _supplied_names() -> Imports:
    """Map each name that the judges import for a program to its module and attribute. Built-ins are never hidden."""
    names: Imports = {}
    for module_name in STARRED_MODULES:
        module = importlib.import_module(module_name)
        # `sys` has a fixed list, since this process's has names that a program's lacks, such as `last_value`.
        public_names = _SYS_NAMES if module_name == "sys" else getattr(module, "__all__", dir(module))
        names |= {name: (module_name, name) for name in public_names if not name.startswith("_")}
    names |= {alias: (module_name, None) for alias, module_name in _MODULES.items()}
    return {name: origin for name, origin in names.items() if not hasattr(builtins, name)}
