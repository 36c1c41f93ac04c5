"""Reading and editing of a model folder's JSON files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, or an empty dictionary if the file does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else {}


@contextmanager
def edited_json(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's object for editing, and write it back only if a value has changed.

    An unchanged file keeps its exact bytes. A missing file starts as an empty object.
    """
    content = read_json(path)
    yield content
    if content != read_json(path):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
