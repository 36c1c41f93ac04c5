"""One file, folder or dataset as examples, made when they are asked for."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from opsd.config import DataSettings, SourceSettings
from opsd.data.columns import has_column
from opsd.data.downloads import download, refuse_url
from opsd.data.grounding import split_elements
from opsd.data.layouts import Layout, NativeRow, to_native
from opsd.data.locating import MediaLocator
from opsd.data.messages import MARKERS_ADVICE
from opsd.data.names import MEDIA_KEYS, ROW_KEYS, plain_name
from opsd.data.placements import MediaFolders
from opsd.data.questions import scenario_of
from opsd.data.readers import File, open_rows
from opsd.data.readers.delimited import refuse_decimal_comma
from opsd.data.relocation import MediaName
from opsd.data.rows import parse_row
from opsd.data.templates import compile_template
from opsd.errors import UserError, blame, nearest_hint
from opsd.types import ColumnRole, Example


class Source:
    def __init__(
        self,
        source: SourceSettings,
        setting: str,
        settings: DataSettings,
        fetch: Callable[[str], str] | None = None,
        dataset: Any = None,
        offer_tools: Callable[[Example], Example] | None = None,
        has_environment: bool = False,
    ) -> None:
        """`setting` is the key that named the source. `fetch` takes the place of what the settings do with a URL.

        `dataset` is the object that the source's path stands for, if `opsd.train` was given one. `offer_tools` adds
        the tools that an example's episodes can call. An environment reads all columns, and may write the whole prompt.
        """
        self.name, self.weight, self.own_template = source.label, source.weight, source.prompt_template
        self.path = source.path
        self._offer_tools = offer_tools
        self._has_environment = has_environment
        self.columns = settings.columns | source.columns
        self._settings, self._defaults = settings, source.defaults
        root = source.media_root or settings.media_root
        media_root = Path(root).expanduser() if root else None
        if media_root is not None and not media_root.is_dir():
            raise UserError(f"data.media_root: {media_root} is not a folder.")
        template = source.prompt_template or settings.prompt_template
        self._template = compile_template(template, "data.prompt_template") if template else None
        variables = self._template.variables if self._template else None
        self._layout = Layout(self.columns, settings.media_markers, variables, has_environment=has_environment)
        keys = [column] if (column := self.columns.get("prompt")) else ROW_KEYS
        self.rows = open_rows(source, setting, {*map(plain_name, (*keys, *(variables or ())))}, dataset)
        get = fetch or (download if settings.allow_urls else refuse_url)
        folders = cache(lambda folder: MediaFolders(folder, media_root, self.rows.folder))
        self._locator = cache(lambda file: MediaLocator(folders(file.folder), get, partial(self._media_names, file)))
        self._tally, self._rows_by_index = cache(self._count_readings), cache(_rows_by_index)
        self._require_columns(source.path)

    def __len__(self) -> int:
        return len(self.rows)

    def written(self, index: int) -> dict[str, Any]:
        """With the source's defaults, which so become part of the row's digest."""
        with blame(self.rows.origin(index)):
            row = self.rows[index]
        return row | {name: value for name, value in self._defaults.items() if row.get(name) in (None, "")}

    def examples(self, index: int, written: Mapping[str, Any] | None = None) -> list[Example]:
        written, file, place = written or self.written(index), self.rows.file_of(index), self.rows.origin(index)
        with blame(place):
            elements = split_elements(written)
            rows = [self._native(each, file) for each in elements or [written]]
            for row in rows:
                if file.has_semicolons and row.answer and not row.options:
                    refuse_decimal_comma(row.answer.value, row.answer.column)
        examples: list[Example] = []
        for number, row in enumerate(rows, start=1):
            identifier = row.fields.get("id", index + 1)
            identifier = f"{identifier}/{number}" if elements else identifier
            origin = f"{place} (id {identifier!s:.100})"
            with blame(origin):
                fields = row.fields | {"id": identifier} | self._answer(row, file) | self._media(row, file)
                parsed = parse_row(replace(row, fields=fields), origin, self.name, self._settings, self._template)
                if self._has_environment:
                    parsed = [replace(example, scenario=scenario_of(example)) for example in parsed]
                    if len(parsed) == 1 and not elements:  # a part of a row has a prompt and an answer of its own
                        parsed = [replace(parsed[0], written=written)]
                examples += map(self._offer_tools, parsed) if self._offer_tools else parsed
        return examples

    def _native(self, written: Mapping[str, Any], file: File) -> NativeRow:
        layout = replace(self._layout, is_table=file.is_table, is_columnar=file.is_columnar)
        return to_native(written, layout)

    def _answer(self, row: NativeRow, file: File) -> dict[str, Any]:
        """The `answer` field, and the `options` field too if the row had them under another name."""
        listed = {"options": list(row.options.texts)} if row.options and "options" not in row.fields else {}
        if row.answer is None:
            return listed
        value, field, column = row.answer
        if row.options:
            value = row.options.letters(value, field, column, lambda: self._tally(file))
        return listed | {"answer": value}

    def _count_readings(self, file: File) -> Counter[str]:
        fits = Counter[str]()
        for written in _readable(file):
            with suppress(UserError):
                row = self._native(written, file)
                fits.update(row.options.evidence(row.answer.value) if row.options and row.answer else ())
        return fits

    def _media(self, row: NativeRow, file: File) -> dict[str, Any]:
        locate = self._locator(file)
        found: dict[str, Any] = {}
        for field, kind, items in self._written_media(row, file):
            try:
                found[field] = [
                    [locate(frame, "image", field) for frame in item]
                    if isinstance(item, list)
                    else locate(item, kind, field)
                    for item in items
                ]
            except UserError as error:
                raise UserError(f"{error}{_other_reading(row, field)}") from None
        if "imgname" in row.fields and "table" not in row.fields and found.get("images"):
            found |= _chartqa_table(found["images"][0])
        return found

    def _written_media(self, row: NativeRow, file: File) -> Iterator[tuple[str, str, list[Any]]]:
        """Yield each media field of a row with its kind and its items. An item that is a list holds frames."""
        for field in MEDIA_KEYS:
            if field not in row.fields:
                continue
            items = row.fields[field]
            if field == "images" and "index" in row.fields and len(items) == 1 and _could_be_an_index(items[0]):
                items = self._borrowed_images(items[0], file) or items
            yield field, "video" if "video" in field else "image", items

    def _media_names(self, file: File) -> Iterator[MediaName]:
        """Yield the media names of all of a file's rows. A bad row gives none, and is reported when it is checked."""
        for written in _readable(file):
            with suppress(UserError):
                for element in split_elements(written) or [written]:
                    for field, kind, items in self._written_media(self._native(element, file), file):
                        yield from _names_among(items, kind, field)

    def _borrowed_images(self, index: str, file: File) -> list[Any] | None:
        """VLMEvalKit holds an image once, and other rows give the `index` of the row that has it."""
        lender = self._rows_by_index(file).get(index)
        return None if lender is None else self._native(file[lender], file).fields.get("images")

    def _require_columns(self, path: str) -> None:
        """A row may lack a mapped column, but one that no row has is a typing error."""
        missing, seen = {field: column for field, column in self.columns.items() if column}, set[str]()
        for row in (row for file in self.rows.files for row in _readable(file)) if missing else ():
            with suppress(UserError):
                for each in split_elements(row) or [row]:
                    seen.update(each)
                    missing = {field: column for field, column in missing.items() if not has_column(each, column)}
            if not missing:
                return
        for field, column in missing.items():
            raise UserError(f"data.columns.{field}: no row of {path} has `{column}`.{nearest_hint(column, seen)}")


def _readable(file: File) -> Iterator[dict[str, Any]]:
    """A row that is not well formed is empty here, and is reported when the rows are checked."""
    for index in range(len(file)):
        try:
            yield file[index]
        except UserError:
            yield {}


def _names_among(items: list[Any], kind: str, field: str) -> Iterator[MediaName]:
    for item in items:
        if isinstance(item, list):
            yield from _names_among(item, "image", field)
        elif isinstance(item, str):
            yield MediaName(item, kind, field)


def _could_be_an_index(image: str | bytes) -> bool:
    return isinstance(image, str) and len(image) <= 64 and "." not in image


def _rows_by_index(file: File) -> dict[str, int]:
    return {str(row.get("index")): number for number, row in enumerate(_readable(file))}


def _other_reading(row: NativeRow, field: str) -> str:
    """Advice for a medium that was not found, in case the row never meant to name one."""
    roles = row.roles.values()
    if ColumnRole.IMAGE_ID in roles:
        return ". The name is the row's `image_id`; for text alone, set data.columns to {images: null}"
    has_a_column = field in roles or ColumnRole.NUMBERED_IMAGES in roles
    return "" if has_a_column else f". The prompt's text names it; {MARKERS_ADVICE}"


def _chartqa_table(image: Any) -> dict[str, str]:
    """The release keeps a chart's data in tables/, beside png/."""
    if not isinstance(image, Path) or not (path := image.parent.parent / "tables" / f"{image.stem}.csv").is_file():
        return {}
    try:
        return {"table": path.read_text(encoding="utf-8-sig").strip()}
    except (OSError, ValueError) as error:
        raise UserError(f"the table {path} cannot be read: {error}") from None
