"""CSV and TSV, as spreadsheets save them."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TextIO

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import ANSWER_KEYS, plain_name
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
HEADER_LINES = 50
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9.]+,([0-9]{1,2}|[0-9]{4,}) ?%?")


def delimited_rows(file: TextIO, path: Path, prompt_keys: Collection[str]) -> Iterator[NumberedRow]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    skipped, delimiter = _find_header(file, path, prompt_keys)
    file.seek(0)
    lines = _bounded_lines(file, path)
    if title := [line for line in islice(lines, skipped) if line.strip(f"{_DELIMITERS} \n") and line[:4] != "sep="]:
        log.warning(f"{path}: {len(title)} line(s) above the header are taken for a title.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        header = checked_header(next(reader), f"{path}, line {line}")
        while True:
            line = skipped + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != header:  # joined exports repeat their header
                yield line, as_json(header, cells, delimiter)
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not a valid table ({error}); check its quotes") from None


def checked_header(cells: Sequence[str], place: str) -> list[str]:
    named = [plain_name(name) for name in cells if name.strip()]
    if len(set(named)) < len(named):
        raise UserError(f"{place}: the header has `{max(named, key=named.count)}` twice")
    return [cell.strip() for cell in cells]


def _find_header(file: TextIO, path: Path, prompt_keys: Collection[str]) -> tuple[int, str]:
    """The lines above it, and its delimiter. A title can be a column's name, so a line of one cell comes last."""
    lone, first = None, ""
    for number, line in enumerate(islice(_bounded_lines(file, path), HEADER_LINES)):
        first = first or line.strip()
        for delimiter in _DELIMITERS:
            cells = [plain_name(cell.strip(' "\n')) for cell in line.split(delimiter) if cell.strip()]
            if any(cell in prompt_keys for cell in cells):
                if len(cells) > 1:
                    return number, delimiter
                lone = lone or (number, "\t" if ".tsv" in path.name.lower() else delimiter)
    if lone is None:
        raise UserError(
            f"{path}: no header with a column such as `prompt` or `question` (the file begins {first[:80]!r}). "
            "Name the prompt's column in data.columns."
        )
    return lone


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise UserError(f"{path}, line {number}: {TOO_LONG}")
        yield line.removeprefix("\ufeff") if number == 1 else line  # a stated encoding leaves the byte-order mark


def as_json(header: Sequence[str], cells: Sequence[str], delimiter: str = "") -> str | UserError:
    width = max(index for index, name in enumerate(header) if name) + 1
    if len(cells) < width or any(cells[width:]):
        advice = f"; a cell that holds {delimiter!r} needs quotes" if delimiter and len(cells) > width else ""
        return UserError(f"the row has {len(cells)} cell(s), and the header {width}{advice}")
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
    for name, cell in row.items():
        if delimiter == ";" and plain_name(name) in ANSWER_KEYS and _DECIMAL_COMMA.fullmatch(cell):
            return UserError(f"`{name}` is {cell}, which may be a decimal or a list; write a point, or `, ` for a list")
    return json.dumps(row, ensure_ascii=False)
