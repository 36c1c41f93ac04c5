"""A row's columns under their standard names, with a record of what each one was used for."""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from opsd.data.code_sets import code_prefix, columns_of_tests, question_column, question_with_interface
from opsd.data.names import COLUMN_NAMES, KNOWN_KEYS, PUBLIC_SETS, plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole

ColumnMap = Mapping[str, str | None]  # `data.columns`: for each field, its column, or None to turn the field off

_LONGEST_LITERAL = 100_000  # Python's parser needs a hundred times a text's size in memory
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMPY_TEXTS = re.compile(rf"\[{_QUOTED}(?:\s+{_QUOTED})+\]")  # an array of strings as NumPy prints it: ['a' 'b']


class Columns:
    """The columns of one row while it is interpreted.

    The code for each field (the prompt, the answer, the media and so on) looks for its columns among the `remaining`
    ones, and consumes those that it uses. Whatever is never consumed can then be reported to the user.

    Attributes:
        mapping: The user's `data.columns`, with the mapping of the public dataset that the row is recognised as.
        fields: Every non-null column, under its original and its standard name, for templates and reward functions.
        roles: What each non-blank column was used for, by its original name.
        remaining: The columns that have not been consumed, by standard name.
    """

    def __init__(self, raw_row: Mapping[str, Any], mapping: ColumnMap) -> None:
        """Give the row's recognised columns their standard names, and apply `mapping`, which is `data.columns`."""
        cells = {key: value for key, value in raw_row.items() if value is not None}  # null is an empty cell
        self.mapping = _with_public_set(raw_row, mapping)
        self.fields = dict(cells)
        self.roles = {key: ColumnRole.UNREAD for key, value in cells.items() if not is_blank(value)}
        self.remaining: dict[str, Any] = {}
        self._original_names: dict[str, str] = {}

        mapped_columns = {plain_name(column) for column in self.mapping.values() if column}
        for key, value in cells.items():
            name = plain_name(key) if plain_name(key) in KNOWN_KEYS else key
            if name in self._original_names:
                raise UserError(f"`{name}` is given twice, in different spellings")
            self.fields[name] = value
            self._original_names[name] = key
            if plain_name(key) not in mapped_columns:
                self.remaining[name] = value
        for field, column in self.mapping.items():
            self._apply_mapping(raw_row, field, column)

        self.fields = code_prefix(self.fields) | self.fields
        self.remaining |= question_with_interface(self.remaining)

    def __contains__(self, name: str) -> bool:
        return name in self.remaining

    def filled(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are unconsumed columns with a non-blank value, in the order given."""
        return [name for name in names if not is_blank(self.remaining.get(name))]

    def is_disabled(self, field: str) -> bool:
        """Return whether `data.columns` turns a field off by mapping it to null."""
        return field in self.mapping and self.mapping[field] is None

    def consume(self, name: str, role: ColumnRole) -> Any:
        """Remove a column from the remaining ones, record `role` as what it was used for, and return its value."""
        key = self._original_names[name]
        if key in self.roles:
            self.roles[key] = role
        return self.remaining.pop(name)

    def mark_template_columns(self, variables: Collection[str]) -> None:
        """Record the unread columns that are among the prompt template's `variables` as used by the template."""
        variable_names = {plain_name(variable) for variable in variables}
        for name, key in self._original_names.items():
            if plain_name(name) in variable_names and self.roles.get(key) == ColumnRole.UNREAD:
                self.roles[key] = ColumnRole.TEMPLATE

    def original_name(self, name: str) -> str:
        """Return what the data file calls the column whose standard name is `name`."""
        return self._original_names[name]

    def _apply_mapping(self, raw_row: Mapping[str, Any], field: str, column: str | None) -> None:
        """Apply one entry of `data.columns`: fill `field` from `column`, or turn it off if `column` is `None`.

        The columns that would otherwise be recognised as that field are removed from the remaining ones.
        """
        if column is None:
            for name in COLUMN_NAMES.get(field, (field,)):
                self.remaining.pop(name, None)
            return

        key, value = _look_up(raw_row, column)
        if value is None:
            if field == "prompt":
                raise UserError(f"data.columns takes the prompt from `{column}`; the row has {', '.join(raw_row)}")
            return
        for name in _displaced_names(field):
            self.remaining.pop(name, None)
        self.remaining[field] = value
        self.fields[field] = value
        self._original_names[field] = key


def _displaced_names(field: str) -> tuple[str, ...]:
    """Return the column names that stop being recognised once `data.columns` maps a column to `field`.

    A mapped prompt, answer or verdict displaces none: it takes priority anyway, and its synonyms have other uses.
    """
    for group, names in COLUMN_NAMES.items():
        if group not in ("prompt", "answer", "verdict") and field in names:
            return names
    return ()


def has_column(raw_row: Mapping[str, Any], column: str) -> bool:
    """Return whether a row has a non-null value for `column`, in any spelling. A dot reaches into a nested field."""
    _, value = _look_up(raw_row, column)
    return value is not None


def is_blank(value: Any) -> bool:
    """Return whether a cell is `None`, an empty list, or text with nothing but whitespace."""
    return value is None or (isinstance(value, str) and not value.strip()) or value == []


def parse_cell(value: Any) -> Any:
    """Return the list or dictionary that a table's cell holds as text, in JSON or as Python or NumPy prints it.

    Any other value, including text that cannot be parsed, is returned unchanged.
    """
    if not isinstance(value, str) or not re.match(r"\s*[\[({]", value):
        return value
    text = value.strip()
    if len(text) <= _LONGEST_LITERAL and _NUMPY_TEXTS.fullmatch(text):  # Python would join ['a' 'b'] into one string
        quoted_items = re.findall(_QUOTED, text)
        text = f"[{', '.join(quoted_items)}]"

    parsers: list[Callable[[str], Any]] = [json.loads]
    if len(text) <= _LONGEST_LITERAL:
        parsers.append(ast.literal_eval)
    for parse in parsers:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            result = parse(text)
            if isinstance(result, list | tuple):
                return list(result)
            return result if isinstance(result, dict) else value
    return value


def without_nulls(node: Any) -> Any:
    """Return a copy of nested data without the dictionary entries that are `None`.

    Parquet pads each mapping in a column with nulls for the keys that only the other rows have.
    """
    if isinstance(node, dict):
        return {key: without_nulls(value) for key, value in node.items() if value is not None}
    if isinstance(node, list):
        return [without_nulls(item) for item in node]
    return node


def as_text(value: Any) -> str:
    """Return a value as text, without the `.0` that a table's column of floats adds to a whole number."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def unread_columns(roles: Mapping[str, ColumnRole]) -> dict[str, None]:
    """Return the columns that went into neither the prompt nor the answer, as the keys of a dictionary, in order.

    `roles` says what each column was used for. A bounding box counts as unread. A programming problem's tests do not,
    since they take the place of its answer.
    """
    test_columns = columns_of_tests(roles)
    unread = [key for key, role in roles.items() if role in (ColumnRole.UNREAD, ColumnRole.BOX_BY_SIZE)]
    return dict.fromkeys(key for key in unread if plain_name(key) not in test_columns)


def describe_unread(unread: Collection[str], privileged: Collection[str] = ()) -> str:
    """Return the message that tells the user about the `unread` columns, which the student never sees.

    `privileged` are those of them that a teacher's template uses. They get a sentence of their own.
    """
    sentences = []
    unused = [key for key in unread if key not in privileged]
    if unused:
        sentences.append(
            f"The student does not see these columns, and none is its answer: {_format_names(unused)}. "
            "data.prompt_template can show them to it, and the teacher's template and rewards can read them."
        )
    if privileged:
        sentences.append(f"The teacher's template reads {_format_names(privileged)}, which the student does not see.")
    return " ".join(sentences)


def _format_names(names: Iterable[str]) -> str:
    """Join names with commas, each in backticks."""
    return ", ".join(f"`{name}`" for name in names)


def _with_public_set(raw_row: Mapping[str, Any], mapping: ColumnMap) -> ColumnMap:
    """Return the user's column `mapping`, extended with that of the public dataset that the row's columns identify.

    A dataset's mapping is not added if it contradicts the user's.
    """
    question = question_column(raw_row)
    if question and "prompt" not in mapping:
        return {"prompt": question, **mapping}
    names = {plain_name(key) for key in raw_row}
    for identifying_columns, set_mapping in PUBLIC_SETS.values():
        if identifying_columns <= names and _mappings_agree(mapping, set_mapping):
            return {**set_mapping, **mapping}
    return mapping


def _mappings_agree(user_mapping: ColumnMap, set_mapping: ColumnMap) -> bool:
    """Return whether two mappings from fields to columns agree wherever they name the same field or column."""
    for field, user_column in user_mapping.items():
        column = plain_name(user_column) if user_column else None
        overlaps = field in set_mapping or (column is not None and column in set_mapping.values())
        if overlaps and set_mapping.get(field) != column:
            return False
    return True


def _look_up(node: Any, column: str) -> tuple[str, Any]:
    """Find `column` in a row, in any spelling. A dot reaches into a nested field, as in `extra_info.answer`.

    Returns:
        The row's top-level key as the file spells it, and the value, which is `None` if there is no such column.
    """
    if not isinstance(node, Mapping):
        return column, None
    keys_by_name = {plain_name(key): key for key in node}
    key = keys_by_name.get(plain_name(column))
    if key is not None:
        return key, node[key]

    outer_name, _, inner_name = column.partition(".")
    outer_key = keys_by_name.get(plain_name(outer_name))
    if inner_name and outer_key:
        _, value = _look_up(node[outer_key], inner_name)
        return outer_key, value
    return column, None
