"""`Source`, which turns the rows of one file, folder or dataset into examples on demand."""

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
from opsd.data.layouts import NativeRow, ReadingRules, to_native
from opsd.data.locating import MediaLocator
from opsd.data.media_search import MediaFolders
from opsd.data.messages import MARKERS_ADVICE
from opsd.data.names import MEDIA_KEYS, ROW_KEYS, plain_name
from opsd.data.questions import scenario_of
from opsd.data.readers import DataFile, open_rows
from opsd.data.readers.delimited import refuse_decimal_comma
from opsd.data.relocation import MediaName
from opsd.data.rows import build_examples
from opsd.data.templates import compile_template
from opsd.errors import UserError, blame, did_you_mean
from opsd.types import ColumnRole, Example


class Source:
    """One file, folder or dataset of rows. A row is read and converted into examples each time that it is asked for.

    Args:
        source: Where the rows are, and the settings for this source alone.
        setting: The setting that names the source, such as `data.train`.
        settings: The `data` settings, which all sources share.
        fetch: Is called with each media URL, instead of downloading or rejecting it as `data.allow_urls` says.
        dataset: The `datasets` object or list of rows that `source.path` stands for, if one was passed from Python.
        offer_tools: Returns an example with the tools that its episodes can call added to its prompts.
        has_environment: Whether the run has an environment, which gets all columns and may write the whole prompt.

    Attributes:
        columns: `data.columns`, with the source's own entries laid over it.
        template_override: The source's own `prompt_template`, if it has one.
        rows: The rows as their files have them.
    """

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
        """Open the source's files, and check that the columns which `data.columns` names exist."""
        self.name = source.label
        self.path = source.path
        self.weight = source.weight
        self.template_override = source.prompt_template
        self.columns = settings.columns | source.columns
        self._settings = settings
        self._defaults = source.defaults
        self._offer_tools = offer_tools
        self._has_environment = has_environment

        root_setting = source.media_root or settings.media_root
        media_root = Path(root_setting).expanduser() if root_setting else None
        if media_root is not None and not media_root.is_dir():
            raise UserError(f"data.media_root: {media_root} is not a folder.")

        template_text = source.prompt_template or settings.prompt_template
        self._template = compile_template(template_text, "data.prompt_template") if template_text else None
        variables = self._template.variables if self._template else None
        self._rules = ReadingRules(self.columns, settings.media_markers, variables, has_environment=has_environment)

        # The readers recognise a header or a row by a column that the prompt could come from.
        prompt_column = self.columns.get("prompt")
        prompt_keys = [prompt_column] if prompt_column else list(ROW_KEYS)
        prompt_keys.extend(variables or ())
        self.rows = open_rows(source, setting, {plain_name(key) for key in prompt_keys}, dataset)

        # Each of these is computed once for a file or a folder, when a row first needs it.
        default_fetch = download if settings.allow_urls else refuse_url
        self._fetch = fetch or default_fetch
        self._media_folders = cache(lambda folder: MediaFolders(folder, media_root, self.rows.folder))
        self._locator = cache(self._make_locator)
        self._answer_tally = cache(self._tally_answers)
        self._rows_by_index = cache(_rows_by_index)

        self._require_mapped_columns()

    def __len__(self) -> int:
        return len(self.rows)

    def raw_row(self, index: int) -> dict[str, Any]:
        """Return a row as its file has it, with the source's `defaults` in the columns that it lacks or leaves empty.

        A row's digest is computed from this, so a change to the defaults counts as a change to the data.
        """
        with blame(self.rows.origin(index)):
            row = self.rows[index]
        return row | {name: value for name, value in self._defaults.items() if row.get(name) in (None, "")}

    def examples(self, index: int, raw_row: Mapping[str, Any] | None = None) -> list[Example]:
        """Convert the row at `index` into examples. Pass `raw_row` if it has already been read.

        A row usually gives one example. It gives several if it lists `elements`, or under `data.turns: all`.

        Raises:
            UserError: If the row is malformed, or its media cannot be found. The message gives its file and line.
        """
        raw_row = raw_row or self.raw_row(index)
        file = self.rows.file_of(index)
        row_origin = self.rows.origin(index)
        with blame(row_origin):
            elements = split_elements(raw_row)
            native_rows = [self._to_native(element, file) for element in elements or [raw_row]]
            for row in native_rows:
                if file.has_semicolons and row.answer and not row.options:
                    refuse_decimal_comma(row.answer.value, row.answer.column)

        examples: list[Example] = []
        for number, row in enumerate(native_rows, start=1):
            example_id = row.fields.get("id", index + 1)
            if elements:
                example_id = f"{example_id}/{number}"
            origin = f"{row_origin} (id {example_id!s:.100})"
            with blame(origin):
                fields = (
                    row.fields | {"id": example_id} | self._answer_fields(row, file) | self._media_fields(row, file)
                )
                row_examples = build_examples(
                    replace(row, fields=fields), origin, self.name, self._settings, self._template
                )
                if self._has_environment:
                    row_examples = [replace(example, scenario=scenario_of(example)) for example in row_examples]
                    # The environment gets the raw row only if that is the whole example, and not several.
                    if len(row_examples) == 1 and not elements:
                        row_examples = [replace(row_examples[0], written=raw_row)]
                if self._offer_tools:
                    row_examples = [self._offer_tools(example) for example in row_examples]
            examples += row_examples
        return examples

    def _to_native(self, raw_row: Mapping[str, Any], file: DataFile) -> NativeRow:
        """Convert a row into opsd's own layout, under this source's settings and the format of its `file`."""
        rules = replace(self._rules, is_table=file.is_table, is_columnar=file.is_columnar)
        return to_native(raw_row, rules)

    def _answer_fields(self, row: NativeRow, file: DataFile) -> dict[str, Any]:
        """Return the `answer` and `options` fields to add to a row, as far as it has them.

        A multiple-choice answer becomes its option's letter. A column that is already named `options` is left alone.
        """
        fields: dict[str, Any] = {}
        if row.options and "options" not in row.fields:
            fields["options"] = list(row.options.texts)
        if row.answer is None:
            return fields

        value, field, column = row.answer
        if row.options:
            value = row.options.answer_as_letters(value, field, column, tally=lambda: self._answer_tally(file))
        fields["answer"] = value
        return fields

    def _tally_answers(self, file: DataFile) -> Counter[str]:
        """Count how many of a file's multiple-choice answers fit each reading: as a letter, a text or an index."""
        row_counts = Counter[str]()
        for raw_row in _all_rows(file):
            with suppress(UserError):
                row = self._to_native(raw_row, file)
                if row.options and row.answer:
                    row_counts.update(row.options.evidence(row.answer.value))
        return row_counts

    def _make_locator(self, file: DataFile) -> MediaLocator:
        """Create the object that finds the images and videos which the rows of `file` name."""
        return MediaLocator(self._media_folders(file.folder), self._fetch, partial(self._all_media_names, file))

    def _media_fields(self, row: NativeRow, file: DataFile) -> dict[str, Any]:
        """Return a row's media fields with each name resolved to a path or bytes. A ChartQA row also gets `table`."""
        locate = self._locator(file)
        fields: dict[str, Any] = {}
        for field, kind, items in self._named_media(row, file):
            located: list[Any] = []
            try:
                for item in items:
                    if isinstance(item, list):
                        located.append([locate(frame, "image", field) for frame in item])
                    else:
                        located.append(locate(item, kind, field))
            except UserError as error:
                raise UserError(f"{error}{_unintended_media_advice(row, field)}") from None
            fields[field] = located

        if "imgname" in row.fields and "table" not in row.fields and fields.get("images"):
            fields |= _chartqa_table(fields["images"][0])
        return fields

    def _named_media(self, row: NativeRow, file: DataFile) -> Iterator[tuple[str, str, list[Any]]]:
        """Yield each media field of a row with its kind (`image` or `video`) and its items, not yet located.

        An item that is a list holds a video's frames.
        """
        for field in MEDIA_KEYS:
            if field not in row.fields:
                continue
            items = row.fields[field]
            if field == "images" and "index" in row.fields and len(items) == 1 and _could_be_an_index(items[0]):
                items = self._images_of_indexed_row(items[0], file) or items
            kind = "video" if "video" in field else "image"
            yield field, kind, items

    def _all_media_names(self, file: DataFile) -> Iterator[MediaName]:
        """Yield the media names in all of a file's rows. Bad rows are skipped, since validation reports them."""
        for raw_row in _all_rows(file):
            with suppress(UserError):
                for element in split_elements(raw_row) or [raw_row]:
                    row = self._to_native(element, file)
                    for field, kind, items in self._named_media(row, file):
                        yield from _media_names(items, kind, field)

    def _images_of_indexed_row(self, index: str, file: DataFile) -> list[Any] | None:
        """Return the images of the row whose `index` column has this value, or `None` if there is no such row.

        VLMEvalKit stores an image once, and other rows give the `index` of the row that has it.
        """
        position = self._rows_by_index(file).get(index)
        if position is None:
            return None
        return self._to_native(file[position], file).fields.get("images")

    def _require_mapped_columns(self) -> None:
        """Raise a `UserError` if `data.columns` names a column that no row has, which is probably a typing error.

        Single rows may lack a column. The scan stops as soon as every column has been seen.
        """
        missing = {field: column for field, column in self.columns.items() if column}
        if not missing:
            return

        seen_columns: set[str] = set()
        for file in self.rows.files:
            for raw_row in _all_rows(file):
                with suppress(UserError):
                    for element in split_elements(raw_row) or [raw_row]:
                        seen_columns.update(element)
                        missing = {
                            field: column for field, column in missing.items() if not has_column(element, column)
                        }
                if not missing:
                    return

        field, column = next(iter(missing.items()))
        hint = did_you_mean(column, seen_columns)
        raise UserError(f"data.columns.{field}: no row of {self.path} has `{column}`.{hint}")


def _all_rows(file: DataFile) -> Iterator[dict[str, Any]]:
    """Yield every row of a file, with `{}` in place of a malformed one, which validation reports."""
    for index in range(len(file)):
        try:
            yield file[index]
        except UserError:
            yield {}


def _media_names(items: list[Any], kind: str, field: str) -> Iterator[MediaName]:
    """Yield the names among one media field's items, including those of a video's frames. Bytes are skipped."""
    for item in items:
        if isinstance(item, list):
            yield from _media_names(item, "image", field)
        elif isinstance(item, str):
            yield MediaName(item, kind, field)


def _could_be_an_index(image: str | bytes) -> bool:
    """Return whether an image cell could be another row's `index`: short text without a file's suffix."""
    return isinstance(image, str) and len(image) <= 64 and "." not in image


def _rows_by_index(file: DataFile) -> dict[str, int]:
    """Map each value of a file's `index` column, as text, to the position of the row that has it."""
    return {str(row.get("index")): position for position, row in enumerate(_all_rows(file))}


def _unintended_media_advice(row: NativeRow, field: str) -> str:
    """Return advice to append to the error for a missing image or video, in case the row never meant to name one.

    That can happen if the name came from `image_id` or from a tag in the prompt. For a media column the advice is
    empty.
    """
    roles = row.roles.values()
    if ColumnRole.IMAGE_ID in roles:
        return ". The name is the row's `image_id`; for text alone, set data.columns to {images: null}"
    has_media_column = field in roles or ColumnRole.NUMBERED_IMAGES in roles
    return "" if has_media_column else f". The prompt's text names it; {MARKERS_ADVICE}"


def _chartqa_table(image: Any) -> dict[str, str]:
    """Return `{"table": CSV text}` with the data behind a ChartQA chart, or `{}` if there is no such file.

    ChartQA's release keeps the tables in `tables/`, beside the charts in `png/`.
    """
    if not isinstance(image, Path):
        return {}
    path = image.parent.parent / "tables" / f"{image.stem}.csv"
    if not path.is_file():
        return {}
    try:
        return {"table": path.read_text(encoding="utf-8-sig").strip()}
    except (OSError, ValueError) as error:
        raise UserError(f"the table {path} cannot be read: {error}") from None
