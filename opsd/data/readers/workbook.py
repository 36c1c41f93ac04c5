"""An Excel workbook's sheet, with each cell as the text that the sheet shows."""

import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from opsd.data.limits import MAX_ROW_CHARACTERS
from opsd.data.names import plain_name
from opsd.data.readers.delimited import HEADER_LINES, as_json, checked_header
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError, first_line

log = logging.getLogger(__name__)

_BLOCK = 1 << 16
_MOST_BYTES_A_CHARACTER = 4


def workbook_rows(content: Path, path: Path, prompt_keys: Collection[str], sheet: str | None) -> Iterator[NumberedRow]:
    """`content` has the bytes of the file that the user knows as `path`."""
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no values
    try:
        with zipfile.ZipFile(content) as archive:
            _refuse_long_cells(archive, path)
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                log.warning(f"{path} holds pictures, which are not read. Name each row's image file in a column.")
        # One reading has the formulas' results, and only the other shows a formula that was never worked out.
        with (
            content.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(file, read_only=True)) as formulas,
        ):
            for each in (*values.worksheets, *formulas.worksheets):
                each.reset_dimensions()  # some programs state too small a size
            name, header_at = _choose_sheet(values, path, prompt_keys, sheet)
            yield from _rows(values[name], formulas[name], header_at, path)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
        raise UserError(f"{path} is not a workbook that can be read: {first_line(error)}") from None


def _refuse_long_cells(archive: zipfile.ZipFile, path: Path) -> None:
    """Measure the text between the workbook's XML tags, since openpyxl reads a cell whole before it can be judged."""
    limit = _MOST_BYTES_A_CHARACTER * MAX_ROW_CHARACTERS
    for member in archive.infolist():
        if member.file_size <= limit or not member.filename.endswith(".xml"):
            continue
        with archive.open(member) as file:
            since_tag = 0
            while block := file.read(_BLOCK):
                since_tag = 0 if b"<" in block else since_tag + len(block)
                if since_tag > limit:
                    raise UserError(f"{path}: a cell is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def _choose_sheet(book: Any, path: Path, prompt_keys: Collection[str], wanted: str | None) -> tuple[str, int]:
    """Its name, and the number of its header's row."""
    if wanted is not None and wanted not in book.sheetnames:
        raise UserError(f"{path} has no sheet {wanted}, but {', '.join(book.sheetnames)}.")
    sheets = [each for each in book.worksheets if wanted in (None, each.title)]
    headers = {each.title: at for each in sheets if (at := _find_header(each, prompt_keys))}
    if not headers:
        raise UserError(
            f"{path}: no header with a column such as `prompt` or `question`. Name the prompt's column in data.columns."
        )
    if len(headers) > 1:
        raise UserError(f"{path} has rows in the sheets {', '.join(headers)}. Name one of them with `subset`.")
    if others := [each.title for each in sheets if each.title not in headers and any(map(any, each.values))]:
        log.warning(f"{path}: these sheets have no prompt column, and are not read: {', '.join(others)}.")
    return next(iter(headers.items()))


def _find_header(sheet: Any, prompt_keys: Collection[str]) -> int | None:
    """A title can be a column's name, so a row of one cell comes last."""
    rows = ([plain_name(str(cell)) for cell in row if cell is not None] for row in islice(sheet.values, HEADER_LINES))
    found = [(len(row) == 1, at) for at, row in enumerate(rows, start=1) if any(cell in prompt_keys for cell in row)]
    return min(found)[1] if found else None


def _rows(values: Any, formulas: Any, header_at: int, path: Path) -> Iterator[NumberedRow]:
    header: list[str] = []
    for number, (row, typed) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), start=1):
        cells = list(map(_shown, row))
        if number < header_at and any(cells):
            log.warning(f"{path}: row {number}, above the header, is taken for a title.")
        elif number == header_at:
            header = checked_header(cells, f"{path}, row {number}")
        elif problem := next(filter(None, map(_problem, row, typed)), None):
            yield number, UserError(problem)
        elif sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            yield number, UserError(TOO_LONG)
        elif any(cells) and cells != header:
            yield number, as_json(header, cells + [""] * (len(header) - len(cells)))


def _problem(cell: Any, typed: Any) -> str | None:
    if cell.data_type == "e":
        return f"cell {cell.coordinate} holds the error {cell.value}"
    if typed.data_type == "f" and cell.value is None and cell.data_type != "str":
        return f"cell {typed.coordinate} holds a formula with no stored result; open the workbook and save it again"
    return None


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) not in (int, float):
        return "" if value is None else str(value).strip()
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    if value == int(value):  # a postcode's zeros are its format's
        return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
    return f"{value:.15g}"  # all that a spreadsheet shows
