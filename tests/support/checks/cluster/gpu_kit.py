"""The packages that the GPU kit brings, and those that a GPU host has without it."""

import re
from importlib.metadata import requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.files import REPOSITORY

_LINES = re.findall(r"^\w\S*$", (REPOSITORY / "requirements-gpu-kit.txt").read_text(), re.MULTILINE)
KIT = {requirement.name: requirement for requirement in map(Requirement, _LINES)}
HOST = {"torch", "torchvision", "numpy", "pandas", "pyarrow", "tokenizers", "pytest"}


def with_dependencies(names):
    """Return the names of these installed packages, and of all that they need."""
    found = set()
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            needs = map(Requirement, requires(name) or [])
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found
