"""The conversion of a data row's columns into the keyword arguments of an environment's `reset`."""

import copy
import inspect
import threading
from collections.abc import Callable, Collection
from typing import Any

from PIL import Image

from opsd.data import load_image
from opsd.types import ColumnRole, Example, ImageSource

_IMAGE_FIELDS = (ColumnRole.IMAGES, ColumnRole.TEACHER_IMAGES)


class ResetRow:
    """A data row that several episodes begin from. Its images are decoded once, and only if `reset` asks for them."""

    def __init__(self, example: Example, withheld_columns: Collection[str]) -> None:
        """Collect an example's columns, except `withheld_columns` and one named "self", which no method can accept."""
        self.origin = example.origin
        self._roles = example.roles
        self._fields = example.fields
        columns = {**example.fields, **example.written}
        excluded_names = (*withheld_columns, "self")
        self._columns = {name: value for name, value in columns.items() if name not in excluded_names}
        self._decoded_images: dict[str, list[Image.Image]] = {}
        self._lock = threading.Lock()

    def arguments_for(self, reset: Callable[..., Any]) -> dict[str, Any]:
        """Return copies of the columns that `reset` has parameters for, or of all columns if it has `**kwargs`."""
        parameters = inspect.signature(reset).parameters
        accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: self._copy_column(name) for name in self._columns if accepts_any or name in parameters}

    def _copy_column(self, column: str) -> Any:
        """Return a copy of a column's value that one episode may change freely. An image column gives PIL images."""
        value = self._columns[column]
        # The role of a column of images is also the name of the field that has their files.
        field = column if column in _IMAGE_FIELDS else self._roles.get(column, column)
        if field not in _IMAGE_FIELDS or not self._fields.get(field):
            return copy.deepcopy(value)

        images = [image.copy() for image in self._load_images(field)]
        if isinstance(value, list) or len(images) > 1:
            return images
        return images[0]

    def _load_images(self, field: str) -> list[Image.Image]:
        """Decode the images of a field at first use, and cache them for the row's other episodes."""
        with self._lock:
            if field not in self._decoded_images:
                self._decoded_images[field] = [load_image(ImageSource(file)) for file in self._fields[field]]
            return self._decoded_images[field]
