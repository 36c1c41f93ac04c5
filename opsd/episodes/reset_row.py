"""Gives an environment's `reset` the columns of a row."""

import copy
import inspect
import threading
from collections.abc import Callable, Collection
from typing import Any

from PIL import Image

from opsd.data import load_image
from opsd.types import ColumnRole, Example, ImageSource


class ResetRow:
    """A row that several episodes begin from. Its images are decoded once, and only if `reset` takes them."""

    def __init__(self, example: Example, withheld: Collection[str]) -> None:
        self.origin = example.origin
        self._roles = example.roles
        self._fields = example.fields
        columns = {**example.fields, **example.written}
        self._columns = {name: value for name, value in columns.items() if name not in (*withheld, "self")}
        self._images: dict[str, list[Image.Image]] = {}
        self._lock = threading.Lock()

    def arguments_for(self, reset: Callable[..., Any]) -> dict[str, Any]:
        """Return a copy of each column that `reset` names, or of all if it has `**kwargs`."""
        parameters = inspect.signature(reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: self._copy_of(name) for name in self._columns if takes_all or name in parameters}

    def _copy_of(self, column: str) -> Any:
        value = self._columns[column]
        field = self._roles.get(column, column)
        if column in (ColumnRole.IMAGES, ColumnRole.TEACHER_IMAGES):
            field = column
        if field not in (ColumnRole.IMAGES, ColumnRole.TEACHER_IMAGES) or not self._fields.get(field):
            return copy.deepcopy(value)
        images = [image.copy() for image in self._decoded(field)]
        return images if isinstance(value, list) or len(images) > 1 else images[0]

    def _decoded(self, field: str) -> list[Image.Image]:
        with self._lock:
            if field not in self._images:
                self._images[field] = [load_image(ImageSource(file)) for file in self._fields[field]]
            return self._images[field]
