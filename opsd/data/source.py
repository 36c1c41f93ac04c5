"""One file or dataset as examples, made when they are asked for."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opsd.config.data import DataSettings, SourceSettings
from opsd.data.containers import open_rows
from opsd.data.downloads import download, refuse_url
from opsd.data.layouts import has_column, to_native
from opsd.data.locating import MediaLocator
from opsd.data.names import MEDIA_KEYS, PROMPT_KEYS, plain_name
from opsd.data.rows import blame, parse_row
from opsd.errors import UserError, nearest_hint
from opsd.types import Example


class Source:
    def __init__(
        self, source: SourceSettings, setting: str, settings: DataSettings, fetch: Callable[[str], str] | None = None
    ) -> None:
        """`setting` is the key that named the source. `fetch` takes the place of what the settings do with a URL."""
        self.name, self.weight = source.label, source.weight
        self.columns = settings.columns | source.columns
        self._settings = settings
        root = source.media_root or settings.media_root
        media_root = Path(root).expanduser() if root else None
        if media_root is not None and not media_root.is_dir():
            raise UserError(f"data.media_root: {media_root} is not a folder.")
        prompt_keys = [plain_name(self.columns["prompt"])] if "prompt" in self.columns else PROMPT_KEYS
        self.rows = open_rows(source, setting, prompt_keys)
        self._locate = MediaLocator(
            self.rows.folder, media_root, fetch or (download if settings.allow_urls else refuse_url)
        )
        self._require_columns(source.path)

    def __len__(self) -> int:
        return len(self.rows)

    def written(self, index: int) -> dict[str, Any]:
        with blame(self.rows.origin(index)):
            return self.rows[index]

    def examples(self, index: int, written: Mapping[str, Any] | None = None) -> list[Example]:
        written = written or self.written(index)
        with blame(self.rows.origin(index)):
            row: dict[str, Any] = {"id": index + 1} | to_native(written, self.columns)
        origin = f"{self.rows.origin(index)} (id {row['id']!s:.100})"
        with blame(origin):
            for field in MEDIA_KEYS.keys() & row.keys():
                row[field] = [self._located(item, "video" if "video" in field else "image") for item in row[field]]
            if row.pop("imgname", None) and "table" not in row:
                row |= _chartqa_table(row["images"][0])
            return parse_row(row, origin, self.name, self._settings)

    def _located(self, item: Any, kind: str) -> Any:
        return [self._locate(frame, "image") for frame in item] if isinstance(item, list) else self._locate(item, kind)

    def _require_columns(self, path: str) -> None:
        """A row may lack a mapped column, but one that no row has is a typing error."""
        missing, seen = dict(self.columns), set[str]()
        for index in range(len(self)):
            if not missing:
                return
            try:
                row = self.rows[index]
            except UserError:  # it is reported when the rows are checked
                continue
            seen.update(row)
            missing = {field: column for field, column in missing.items() if not has_column(row, column)}
        for field, column in missing.items():
            raise UserError(f"data.columns.{field}: no row of {path} has `{column}`.{nearest_hint(column, seen)}")


def _chartqa_table(image: Any) -> dict[str, str]:
    """The release keeps a chart's data in tables/, beside png/."""
    if not isinstance(image, Path) or not (path := image.parent.parent / "tables" / f"{image.stem}.csv").is_file():
        return {}
    try:
        return {"table": path.read_text(encoding="utf-8-sig").strip()}
    except (OSError, ValueError) as error:
        raise UserError(f"the table {path} cannot be read: {error}") from None
