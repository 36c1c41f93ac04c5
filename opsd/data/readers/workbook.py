"""The reader for Excel workbooks, which turns each cell into the text that the sheet displays."""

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
from opsd.data.readers.delimited import HEADER_LINES, cells_as_json, column_names
from opsd.data.readers.spool import TOO_LONG, NumberedRow
from opsd.errors import UserError, first_line

log = logging.getLogger(__name__)

_BLOCK = 1 << 16  # bytes read at a time
_MAX_BYTES_PER_CHARACTER = 4


def workbook_rows(
    unpacked_path: Path, path: Path, prompt_keys: Collection[str], sheet: str | None
) -> Iterator[NumberedRow]:
    """Yield each row of one sheet of an Excel workbook as JSON text, with its row number.

    Args:
        unpacked_path: The file to read, which is a temporary copy if `path` is compressed.
        path: The file that the user named, for messages.
        prompt_keys: The column names by which the header is recognised.
        sheet: The sheet's name. With `None`, exactly one sheet must have such a header.
    """
    warnings.filterwarnings("ignore", module="openpyxl")  # it warns of styles and extensions, which hold no values
    try:
        with zipfile.ZipFile(unpacked_path) as archive:
            _reject_long_cells(archive, path)
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                log.warning(f"{path} holds pictures, which are not read. Name each row's image file in a column.")

        # Open it twice: one view has the formulas' results, and only the other reveals a formula that has no result.
        with (
            unpacked_path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as value_book,
            closing(openpyxl.load_workbook(file, read_only=True)) as formula_book,
        ):
            for worksheet in (*value_book.worksheets, *formula_book.worksheets):
                worksheet.reset_dimensions()  # some programs state too small a size
            sheet_name, header_row = _choose_sheet(value_book, path, prompt_keys, sheet)
            yield from _sheet_rows(value_book[sheet_name], formula_book[sheet_name], header_row, path)
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
        raise UserError(f"{path} is not a workbook that can be read: {first_line(error)}") from None


def _reject_long_cells(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise a `UserError` if any run of text between the workbook's XML tags is too long for a row.

    This runs before openpyxl, which would load such a cell into memory whole before its length could be checked.
    """
    limit = _MAX_BYTES_PER_CHARACTER * MAX_ROW_CHARACTERS
    for member in archive.infolist():
        if member.file_size <= limit or not member.filename.endswith(".xml"):
            continue
        with archive.open(member) as file:
            bytes_since_tag = 0
            while block := file.read(_BLOCK):
                bytes_since_tag = 0 if b"<" in block else bytes_since_tag + len(block)
                if bytes_since_tag > limit:
                    raise UserError(f"{path}: a cell is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")


def _choose_sheet(book: Any, path: Path, prompt_keys: Collection[str], sheet_name: str | None) -> tuple[str, int]:
    """Return the name of the sheet to read, and the number of its header row.

    That is `sheet_name` if it is given, and otherwise the only sheet whose header has a prompt column.
    """
    if sheet_name is not None and sheet_name not in book.sheetnames:
        raise UserError(f"{path} has no sheet {sheet_name}, but {', '.join(book.sheetnames)}.")
    sheets = [sheet for sheet in book.worksheets if sheet_name in (None, sheet.title)]

    header_rows = {}
    for sheet in sheets:
        if header_row := _find_header(sheet, prompt_keys):
            header_rows[sheet.title] = header_row
    if not header_rows:
        raise UserError(
            f"{path}: no header with a column such as `prompt` or `question`. Name the prompt's column in data.columns."
        )
    if len(header_rows) > 1:
        raise UserError(f"{path} has rows in the sheets {', '.join(header_rows)}. Name one of them with `subset`.")

    ignored_names = [sheet.title for sheet in sheets if sheet.title not in header_rows and _has_content(sheet)]
    if ignored_names:
        log.warning(f"{path}: these sheets have no prompt column, and are not read: {', '.join(ignored_names)}.")
    return next(iter(header_rows.items()))


def _has_content(sheet: Any) -> bool:
    """Return whether any cell of a sheet has a value other than zero or empty text."""
    return any(any(row) for row in sheet.values)


def _find_header(sheet: Any, prompt_keys: Collection[str]) -> int | None:
    """Return the number of a sheet's first row with a cell that is one of `prompt_keys`, or `None`.

    A title such as "Problem" can look like a header, so a row of one cell is chosen only if no longer row matches.
    """
    matches = []
    for row_number, row in enumerate(islice(sheet.values, HEADER_LINES), start=1):
        names = [plain_name(str(cell)) for cell in row if cell is not None]
        if any(name in prompt_keys for name in names):
            is_single_cell = len(names) == 1
            matches.append((is_single_cell, row_number))
    if not matches:
        return None
    _, header_row = min(matches)
    return header_row


def _sheet_rows(value_sheet: Any, formula_sheet: Any, header_row: int, path: Path) -> Iterator[NumberedRow]:
    """Yield the number and the JSON text of each row below the header, or a `UserError` for one that is unusable.

    The two sheets are views of the same one: with the results of its formulas, and with the formulas themselves.
    """
    columns: list[str] = []
    row_pairs = zip(value_sheet.iter_rows(), formula_sheet.iter_rows(), strict=True)
    for row_number, (value_cells, formula_cells) in enumerate(row_pairs, start=1):
        texts = [_displayed_text(cell) for cell in value_cells]
        if row_number < header_row and any(texts):
            log.warning(f"{path}: row {row_number}, above the header, is taken for a title.")
        elif row_number == header_row:
            columns = column_names(texts, f"{path}, row {row_number}")
        elif problem := _first_cell_problem(value_cells, formula_cells):
            yield row_number, UserError(problem)
        elif sum(len(text) for text in texts) > MAX_ROW_CHARACTERS:
            yield row_number, UserError(TOO_LONG)
        elif any(texts) and texts != columns:
            padding = [""] * (len(columns) - len(texts))
            yield row_number, cells_as_json(columns, texts + padding)


def _first_cell_problem(value_cells: Any, formula_cells: Any) -> str | None:
    """Describe a row's first cell that holds an Excel error or a formula that was never computed, or return `None`."""
    for cell, formula_cell in zip(value_cells, formula_cells, strict=False):
        if cell.data_type == "e":
            return f"cell {cell.coordinate} holds the error {cell.value}"
        has_result = cell.value is not None or cell.data_type == "str"  # the result may be empty text
        if formula_cell.data_type == "f" and not has_result:
            return (
                f"cell {formula_cell.coordinate} holds a formula with no stored result; "
                "open the workbook and save it again"
            )
    return None


def _displayed_text(cell: Any) -> str:
    """Return a cell's value as a spreadsheet displays it, with its percent sign or its leading zeros."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime) and value.time() == time():  # a date is stored as its midnight
        return value.date().isoformat()
    if type(value) not in (int, float):
        return str(value).strip()

    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    if value == int(value):
        # A postcode's leading zeros are not in the value, but in a format such as 00000.
        width = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
        return str(int(value)).zfill(width)
    return f"{value:.15g}"  # a spreadsheet shows at most 15 digits
