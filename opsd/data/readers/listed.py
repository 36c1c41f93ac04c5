"""The reader for rows that are passed from Python, or written in the config, as a list of dictionaries."""

import math
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from opsd.data.images import as_png
from opsd.data.limits import MAX_NESTING
from opsd.data.readers.spool import TOO_DEEP
from opsd.errors import UserError


class ListedRows:
    """A list of rows in memory, as a `DataFile`. `label` names the list in error messages."""

    is_table = False
    is_columnar = False
    has_semicolons = False

    def __init__(self, rows: Sequence[Any], label: str, folder: Path) -> None:
        self.folder = folder
        self._rows = tuple(rows)
        self._label = label

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a copy of a row as plain data, or raise a `UserError` if it is not a dictionary of such data."""
        row = self._rows[index]
        if not isinstance(row, Mapping):
            raise UserError(f"each row should be a dictionary, not a {type(row).__name__}")
        return {str(column): _as_data(value, str(column), depth=1) for column, value in row.items()}

    def origin(self, index: int) -> str:
        """Return the list's label and the row's number, for error messages."""
        return f"{self._label}, row {index + 1}"


def _as_data(value: Any, column: str, depth: int) -> Any:
    """Return a copy of a cell's value in the types that a data file could hold.

    NumPy values become Python ones, NaN becomes `None`, a path a string, and a PIL image PNG bytes. Any other kind of
    object raises a `UserError`, since a resumed run could not check that it is unchanged.
    """
    if depth > MAX_NESTING:
        raise UserError(TOO_DEEP)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and math.isnan(value):  # as pandas leaves a cell empty
        return None
    if value is None or isinstance(value, str | bytes | int | float | Decimal | date):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_data(item, column, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, column, depth + 1) for item in value]
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, Image.Image):
        return as_png(value)
    raise UserError(f"`{column}` holds a {type(value).__name__}; give text, numbers, lists, dictionaries or images")
