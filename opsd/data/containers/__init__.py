"""Opens a file or dataset as numbered rows that stay on disk. What the rows mean is the business of `layouts`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol

from opsd.config.data import SourceSettings
from opsd.data.containers.delimited import delimited_rows
from opsd.data.containers.json_text import json_rows
from opsd.data.containers.spool import Spool, open_text
from opsd.errors import UserError

_DELIMITED, _JSON = (".csv", ".tsv", ".tab"), (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = {b"PK\x03\x04": "a workbook or archive; save it as CSV", b"\x1f\x8b": "compressed; unpack it"}


class Rows(Protocol):
    folder: Path  # where media paths start

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Raises a `UserError` for a row that is not well formed."""

    def origin(self, index: int) -> str: ...


def open_rows(source: SourceSettings, setting: str, prompt_keys: Collection[str]) -> Rows:
    """`prompt_keys` tell a header from a title, and a row from an object that holds the rows."""
    path = Path(source.path).expanduser()
    try:
        if not path.exists():
            path = Path(source.path.replace("\\", "/")).expanduser()
        rows = _open(path, source, setting, prompt_keys)
    except OSError as error:
        raise UserError(f"{setting}: cannot read {source.path}: {error.strerror or error}.") from None
    except UnicodeError as error:
        raise UserError(f"{setting}: {path} cannot be decoded ({error}). Save it as UTF-8.") from None
    if not len(rows):
        raise UserError(f"{setting}: {path} has no rows.")
    return rows


def _open(path: Path, source: SourceSettings, setting: str, prompt_keys: Collection[str]) -> Rows:
    if path.is_dir() or _is_hub_name(path):
        from opsd.data.containers.arrow import open_dataset  # `datasets` is slow to import

        return open_dataset(path, source, setting)
    if source.split or source.subset:
        raise UserError(f"{setting}: `split` and `subset` choose within a dataset, and {path} is one file.")
    with path.open("rb") as file:
        head = file.read(4)
    if head == b"PAR1":
        from opsd.data.containers.arrow import open_parquet

        return open_parquet(path, setting)
    for magic, advice in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{setting}: {path} is {advice}.")
    with open_text(path, head, source.encoding) as text:
        # The content decides between JSON and JSONL, and where the name says nothing, between those and a table.
        start = text.read(4096).lstrip()
        text.seek(0)
        suffix = path.suffix.lower()
        is_json = suffix in _JSON or (suffix not in _DELIMITED and start[:1] in "[{")
        return Spool(path, (json_rows if is_json else delimited_rows)(text, path, prompt_keys))


def _is_hub_name(path: Path) -> bool:
    """A mistyped file is not looked for on the hub."""
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(path)) and not path.parent.exists()
    return bool(named) and path.suffix.lower() not in (*_DELIMITED, *_JSON, ".parquet", ".txt")
