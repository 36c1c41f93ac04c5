"""The `data` section of the settings, and the settings of one data source."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_serializer, field_validator, model_validator

from opsd.config.fields import NUMBER, Count, Name, PositiveAmount, PositiveCount, RewardName, Section, as_list

MAX_SAMPLED_FRAMES = 1024


class SourceSettings(Section):
    """One file or dataset of rows, and how to read it."""

    path: Name
    """The source is this file, folder, glob pattern (`part-*.jsonl`) or dataset name on the Hub."""
    name: Name | None = None
    """The source has this name in metrics. `null` uses the file's name without its suffix."""
    weight: PositiveAmount | None = None
    """The source gets this share of a [blend of sources](data.md#mix-several-sources), relative to the other
    weights."""
    split: Name | None = None
    """This split is read. `null` picks `train`, or for `data.eval` `validation` and then `test`, or else the only
    split."""
    subset: Name | None = None
    """This configuration of a dataset, or sheet of a workbook, is read."""
    columns: dict[Name, Name | None] = Field(default={})
    """These entries override those of `data.columns` for this source."""
    defaults: dict[Name, JsonValue] = Field(default={})
    """A row that lacks one of these columns, or leaves it empty, gets the value here, as in `{data_source: gsm8k}`."""
    prompt_template: Name | None = None
    """This replaces `data.prompt_template` for this source."""
    media_root: Name | None = None
    """This replaces `data.media_root` for this source."""
    encoding: Name | None = None
    """A text file is decoded with this encoding, such as `cp1252`. Unicode files need none."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        """Reject a name that is not one of Python's text encodings."""
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("should be a text encoding, such as cp1252") from None
        return encoding

    @property
    def label(self) -> str:
        """The source's name in metrics and messages: `name`, or else the file name without its suffix."""
        return self.name or Path(self.path).stem


def _as_sources(value: Any) -> Any:
    """Expand the short forms of a list of sources: a single source needs no list, and a bare path no mapping."""
    return [source if isinstance(source, dict | SourceSettings) else {"path": source} for source in as_list(value)]


Sources = Annotated[tuple[SourceSettings, ...], BeforeValidator(_as_sources)]


def dump_sources(sources: tuple[SourceSettings, ...]) -> Any:
    """Return the shortest plain data that loads as these sources.

    A source that sets only its path becomes that path. One source is returned without a list, and no source as `None`.
    """
    entries = []
    for source in sources:
        settings = source.model_dump(exclude_defaults=True)
        entries.append(settings["path"] if len(settings) == 1 else settings)
    if not entries:
        return None
    return entries[0] if len(entries) == 1 else entries


def require_distinct_names(sources: tuple[SourceSettings, ...], setting: str) -> None:
    """Raise a `ValueError` that names `setting` if two sources have the same label, which metrics would confuse."""
    labels = [source.label for source in sources]
    if len(set(labels)) < len(labels):
        duplicate = max(labels, key=labels.count)
        raise ValueError(f"{setting} has two sources called {duplicate}; give each a name")


class DataSettings(Section):
    """The rows to train and evaluate on, and how they become prompts."""

    train: Sources
    """The training rows come from a [file or dataset](data_formats.md#files-and-datasets), from `builtin:charts`, from
    a mapping of the keys below, or from a list of these. A list of rows can replace a file."""
    eval: Sources = ()
    """The held-out rows are given in the same forms as `data.train`. Rows with gold answers give an accuracy, and any
    row can give a [divergence from the teacher](evaluation.md#evaluate-without-answers)."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1), NUMBER] | None = None
    """This share of `data.train` is [held out](data.md#hold-out-rows-for-evaluation), instead of `data.eval`. Setting
    one of the two on the command line unsets the other in the file."""
    media_root: Name | None = None
    """Relative paths of images and videos are looked up in this folder first, and then
    [in and around the data file's folder](data_formats.md#finding-media)."""
    columns: dict[Name, Name | None] = Field(default={})
    """This [maps opsd's fields to your columns](data_formats.md#recognised-columns), as in `{prompt: Frage}`. Mapping a
    field to `null` turns it off."""
    prompt_template: Name | None = None
    """This [Jinja template](data.md#build-the-prompt-from-several-columns) builds the student's question from the row's
    columns."""
    media_markers: bool = True
    """`<image>`, `<video>` and `<img>` in a prompt mark where media go. `false` keeps them as plain text."""
    turns: Literal["last", "all"] = "last"
    """`last` makes an example of a conversation's last reply only, and `all` makes one of every reply."""
    instruction: Name | None = None
    """This line, such as `Answer briefly.`, is appended to the last question in the student's and the teacher's
    prompts."""
    response_prefix: Name | None = None
    """Every reply is [prefilled with this text](data.md#start-every-reply-with-the-same-text), such as `<description>`,
    and the model continues it."""
    shuffle: bool = True
    """The rows are reshuffled for each epoch. `false` keeps the file's order."""
    skip_bad_rows: bool = False
    """[Rows that fail validation](data.md#handle-bad-rows-and-long-prompts) are skipped and counted, instead of
    stopping the run."""
    allow_urls: bool = False
    """Images and videos that rows give by URL are downloaded."""
    video_fps: PositiveAmount = 2.0
    """This many frames are sampled from each second of video."""
    max_frames: Annotated[int, Field(gt=0, le=MAX_SAMPLED_FRAMES), NUMBER] = 32
    """At most this many frames are sampled from one video. The limit is 1024."""
    max_prompt_tokens: PositiveCount | None = None
    """No student or teacher prompt may be longer than this. The models' context lengths always apply too."""
    overlong: tuple[Literal["drop_turns", "shrink_images"], ...] = ()
    """A prompt that is too long is [shortened](data.md#handle-bad-rows-and-long-prompts) by these methods, in the order
    listed: any of `drop_turns` and `shrink_images`."""
    image_token_budgets: tuple[PositiveCount, ...] = ()
    """Each step draws one of these numbers, and
    [scales each of the student's images](privileged_context.md#show-the-teacher-a-sharper-image) to at most that many
    tokens."""
    answer_match: RewardName = "exact"
    """This [built-in grader](graders.md) or reward function decides whether a reply is right."""
    teacher_column: Name | None = None
    """This column [chooses each row's teacher](methods.md#use-several-teachers). Its values are keys of `teachers`, or
    `teacher`."""
    workers: Count | None = None
    """This many threads decode and tile the next step's images during the current step. `null` means 4 with a GPU, and
    0 on a CPU."""

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        """Reject missing training data, two kinds of held-out data, misplaced weights and duplicate names."""
        if not self.train:
            raise ValueError("data.train is required")
        if self.eval and self.eval_fraction:
            raise ValueError("set data.eval or data.eval_fraction, not both")
        has_weight = [source.weight is not None for source in self.train]
        if any(has_weight) and not all(has_weight):
            raise ValueError("data.train: give every source a weight, or none")
        if any(source.weight for source in self.eval):
            raise ValueError("data.eval takes no weights: each of its rows is scored once")
        require_distinct_names(self.train, "data.train")
        require_distinct_names(self.eval, "data.eval")
        return self

    @field_serializer("train", "eval")
    def _serialize_sources(self, sources: tuple[SourceSettings, ...]) -> Any:
        """Serialize the sources in their shortest form, as a user would write them."""
        return dump_sources(sources)
