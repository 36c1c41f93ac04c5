"""Packing of the modules of `sandboxed/` into the source of one program, since a sandbox cannot import them."""

import marshal
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).with_name("sandboxed")
# The empty `opsd` is for pickle, which imports a function's top package before it writes the function's name.
_LOADER = """
import marshal, sys
sys.modules["opsd"] = type(sys)("opsd")
for name, code in {modules!r}:
    module = sys.modules["opsd.rewards.code.sandboxed." + name] = type(sys)("opsd.rewards.code.sandboxed." + name)
    exec(marshal.loads(code), vars(module))
"""


def main_source(*arguments: object) -> str:
    """Return the source of a standalone program that calls `loading.run_as_main` with these arguments."""
    loader = _loader_source("loading")
    return f"{loader}module.run_as_main(*{arguments!a})"


def examiner_source(job_file: str) -> str:
    """Return the source of a standalone program that calls `examiner.examine` on the tests in `job_file`."""
    modules = ("loading", "quoting", "channel", "copies", "host", "remote", "connection", "results", "examiner")
    loader = _loader_source(*modules)
    return f"{loader}module.examine({job_file!a})"


@cache
def _loader_source(*names: str) -> str:
    """Return source that loads the named modules of `sandboxed/` from embedded bytecode.

    Each name must come after those that it imports. The source leaves the last module in the variable `module`.
    """
    modules = []
    for name in names:
        source = (_FOLDER / f"{name}.py").read_text(encoding="utf-8")
        code = compile(source, f"<{name}>", "exec", optimize=0)
        modules.append((name, marshal.dumps(code)))
    return _LOADER.format(modules=modules)
