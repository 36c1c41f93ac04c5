"""CSV and TSV, as spreadsheets save them."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self, TextIO

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import plain_name
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
HEADER_LINES = 50
_DECIMAL_COMMA = re.compile(
    r"""
    (?:[A-Z]{3}\s)?[^\w,]{0,4}                         # a currency or a sign
    (?:[0-9.]*|[0-9]{1,3}(?:[\s'\u2019][0-9]{3})+)     # the whole part, which may be in groups
    ,[0-9]+(?:[eE][-+]?[0-9]+)?
    \s?[^\s0-9,]{0,5}                                  # a percent sign, a currency or a unit
    """,
    re.VERBOSE,
)


class Header(NamedTuple):
    lines_above: int
    delimiter: str


def delimited_rows(file: TextIO, path: Path, found: Header) -> Iterator[NumberedRow]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = found
    file.seek(0)
    lines = _BoundedLines(file, path)
    if title := [line for line in islice(lines, skipped) if line.strip(f"{_DELIMITERS} \n") and line[:4] != "sep="]:
        log.warning(f"{path}: {len(title)} line(s) above the header are taken for a title.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines.start_row()
    try:
        header = checked_header(next(reader), f"{path}, line {line}")
        while True:
            line = lines.start_row()
            if (cells := next(reader, None)) is None:
                return
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != header:  # joined exports repeat their header
                yield line, as_json(header, cells, delimiter)
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not a valid table ({error}); check its quotes") from None


def refuse_decimal_comma(answer: object, column: str) -> None:
    """Refuse a number with a comma. Where cells end in semicolons it is likely a decimal, which graders misread."""
    # A pair in brackets is a point or an interval.
    if isinstance(answer, str) and not answer.startswith(("(", "[", "{")) and _DECIMAL_COMMA.fullmatch(answer):
        raise UserError(
            f"`{column}` is {answer}, which may be a decimal or a list; "
            "write a point for a decimal, `, ` for a list, and no mark between thousands"
        )


def checked_header(cells: Sequence[str], place: str) -> list[str]:
    named = [plain_name(name) for name in cells if name.strip()]
    if len(set(named)) < len(named):
        raise UserError(f"{place}: the header has `{max(named, key=named.count)}` twice")
    return [cell.strip() for cell in cells]


def find_header(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Header:
    """Find the line that names the columns. A title can be a column's name, so a line of one cell comes last."""
    lone, first = None, ""
    lines = _BoundedLines(file, path)
    for number, line in enumerate(islice(lines, HEADER_LINES)):
        lines.start_row()
        first = first or line.strip()
        for delimiter in _DELIMITERS:
            cells = [plain_name(cell.strip(' "\n')) for cell in line.split(delimiter) if cell.strip()]
            if any(cell in prompt_keys for cell in cells):
                if len(cells) > 1:
                    return Header(number, delimiter)
                lone = lone or Header(number, "\t" if ".tsv" in path.name.lower() else delimiter)
    if lone is None:
        raise UserError(
            f"{path}: no header with a column such as `prompt` or `question` (the file begins {first[:80]!r}). "
            "Name the prompt's column in data.columns."
        )
    return lone


class _BoundedLines:
    """A file's lines, which end in an error once one row has taken too many characters. A row can span lines."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._lines_read = 0
        self.start_row()

    def start_row(self) -> int:
        """Begin to count anew, and return the number of the next line."""
        self._room = MAX_ROW_CHARACTERS + 1  # with the line's end
        self._first_line = self._lines_read + 1
        return self._first_line

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._file.readline(self._room + 1)
        if not line:
            raise StopIteration
        self._lines_read += 1
        self._room -= len(line)
        if self._room < 0:
            raise UserError(f"{self._path}, line {self._first_line}: {TOO_LONG}")
        # A stated encoding leaves the byte-order mark.
        return line.removeprefix("\ufeff") if self._lines_read == 1 else line


def as_json(header: Sequence[str], cells: Sequence[str], delimiter: str = "") -> str | UserError:
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width or any(cells[width:]):
        advice = f"; a cell that holds {delimiter!r} needs quotes" if delimiter and len(cells) > width else ""
        return UserError(f"the row has {len(cells)} cell(s), and the header {width}{advice}")
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
    return json.dumps(row, ensure_ascii=False)
