"""The reader for CSV and TSV files, including the title lines and delimiters that spreadsheets write."""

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
HEADER_LINES = 50  # a table's header must be among this many first lines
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
    """Where a table's header line is, and the delimiter that separates its cells."""

    lines_above: int
    delimiter: str


def delimited_rows(file: TextIO, path: Path, header: Header) -> Iterator[NumberedRow]:
    """Yield each row of a CSV or TSV file as JSON text, with its line number.

    Lines above the header are skipped as a title. A row with the wrong number of cells is yielded as a `UserError`, but
    broken quoting raises one, since the later rows cannot be found.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    file.seek(0)
    lines = _BoundedLines(file, path)
    title_lines = [line for line in islice(lines, header.lines_above) if _is_title(line)]
    if title_lines:
        log.warning(f"{path}: {len(title_lines)} line(s) above the header are taken for a title.")

    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line_number = lines.start_row()
    try:
        columns = column_names(next(reader), f"{path}, line {line_number}")
        while True:
            line_number = lines.start_row()
            cells = next(reader, None)
            if cells is None:
                return
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != columns:  # concatenated exports repeat their header
                yield line_number, cells_as_json(columns, cells, header.delimiter)
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: not a valid table ({error}); check its quotes") from None


def _is_title(line: str) -> bool:
    """Return whether a line above the header has text, unlike a line of empty cells or Excel's `sep=` hint."""
    return bool(line.strip(f"{_DELIMITERS} \n")) and not line.startswith("sep=")


def refuse_decimal_comma(answer: object, column: str) -> None:
    """Raise a `UserError` if a gold answer is a number with a comma in it, such as `3,5`.

    This is for files whose cells are separated by semicolons. There the comma is probably a decimal point, which
    graders would misread.
    """
    # A pair in brackets is a point or an interval.
    if isinstance(answer, str) and not answer.startswith(("(", "[", "{")) and _DECIMAL_COMMA.fullmatch(answer):
        raise UserError(
            f"`{column}` is {answer}, which may be a decimal or a list; "
            "write a point for a decimal, `, ` for a list, and no mark between thousands"
        )


def column_names(header_cells: Sequence[str], origin: str) -> list[str]:
    """Return a header's cells stripped of spaces, or raise a `UserError` at `origin` if two name the same column."""
    names = [plain_name(cell) for cell in header_cells if cell.strip()]
    if len(set(names)) < len(names):
        duplicate = max(names, key=names.count)
        raise UserError(f"{origin}: the header has `{duplicate}` twice")
    return [cell.strip() for cell in header_cells]


def find_header(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Header:
    """Find a table's header and delimiter, by looking for the first line with a cell that is one of `prompt_keys`.

    A title such as "Problem" can look like a header, so a line of one cell is chosen only if no longer line matches.

    Raises:
        UserError: If none of the first `HEADER_LINES` lines has such a cell.
    """
    single_cell_header = None
    first_text = ""
    lines = _BoundedLines(file, path)
    for line_index, line in enumerate(islice(lines, HEADER_LINES)):
        lines.start_row()
        first_text = first_text or line.strip()
        for delimiter in _DELIMITERS:
            names = [plain_name(cell.strip(' "\n')) for cell in line.split(delimiter) if cell.strip()]
            if not any(name in prompt_keys for name in names):
                continue
            if len(names) > 1:
                return Header(line_index, delimiter)
            if single_cell_header is None:
                is_tsv = ".tsv" in path.name.lower()
                single_cell_header = Header(line_index, "\t" if is_tsv else delimiter)

    if single_cell_header is None:
        raise UserError(
            f"{path}: no header with a column such as `prompt` or `question` (the file begins {first_text[:80]!r}). "
            "Name the prompt's column in data.columns."
        )
    return single_cell_header


class _BoundedLines:
    """An iterator over a file's lines that raises a `UserError` once a single row exceeds the length limit.

    A CSV row can span several lines, so the caller marks where each row begins with `start_row`.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._lines_read = 0
        self.start_row()

    def start_row(self) -> int:
        """Reset the count of characters for a new row, and return the number of the line on which it begins."""
        self._characters_left = MAX_ROW_CHARACTERS + 1  # with the newline
        self._first_line = self._lines_read + 1
        return self._first_line

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        """Return the next line, reading no further than just past the current row's limit."""
        line = self._file.readline(self._characters_left + 1)
        if not line:
            raise StopIteration
        self._lines_read += 1
        self._characters_left -= len(line)
        if self._characters_left < 0:
            raise UserError(f"{self._path}, line {self._first_line}: {TOO_LONG}")
        # Python does not strip the byte-order mark under an encoding that the user names, such as utf-8.
        return line.removeprefix("\ufeff") if self._lines_read == 1 else line


def cells_as_json(columns: Sequence[str], cells: Sequence[str], delimiter: str = "") -> str | UserError:
    """Return a table's row as the text of a JSON object, without its empty cells and unnamed columns.

    If the row is shorter than the header, or has text beyond it, a `UserError` is returned instead of raised, so that
    only this row is lost. `delimiter` is used in its advice.
    """
    width = max(index for index, name in enumerate(columns) if name) + 1
    if len(cells) < width or any(cells[width:]):
        advice = ""
        if delimiter and len(cells) > width:
            advice = f"; a cell that holds {delimiter!r} needs quotes"
        return UserError(f"the row has {len(cells)} cell(s), and the header {width}{advice}")
    row = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
    return json.dumps(row, ensure_ascii=False)
