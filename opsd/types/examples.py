"""A checked row of data: its messages and media, and the view of them that each model is shown.

Runs are fingerprinted by the `repr` of these dataclasses, so their class and field names must not change.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from opsd.plugins import STUDENT, TEACHER

Size = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # left, top, right, bottom


class VideoShape(NamedTuple):
    """A video's number of frames, frame size in pixels, and frame rate."""

    frames: int
    height: int
    width: int
    fps: float


@dataclass(frozen=True)
class ImageSlot:
    """The place in a message where the next image goes."""

    kind: ClassVar[str] = "image"


@dataclass(frozen=True)
class VideoSlot:
    """The place in a message where the next video goes."""

    kind: ClassVar[str] = "video"


Slot = ImageSlot | VideoSlot


@dataclass(frozen=True)
class Call:
    """A tool call in an assistant's message."""

    name: str
    arguments: str  # a JSON object, kept as text so that a message can be hashed
    id: str = ""
    # Why a sampled call could not be parsed. It is left out of the repr, which is what identifies a row.
    problem: str = field(default="", repr=False)

    @property
    def function(self) -> dict[str, Any]:
        """The call's name and parsed arguments, in the form that transformers' chat templates expect."""
        return {"name": self.name, "arguments": json.loads(self.arguments)}


@dataclass(frozen=True)
class Message:
    """One turn of a chat. Every chat layout in a data file is converted to this form.

    Attributes:
        role: Who speaks, such as `user` or `assistant`.
        parts: The text and the media slots, in order.
        thought: The reasoning before an assistant's reply. An empty string means that thinking was turned off.
        calls: The tool calls that an assistant's reply makes.
        call_id: In a tool's message, the id of the call that it answers.
        tool_name: In a tool's message, the name of the tool.
    """

    role: str
    parts: tuple[str | Slot, ...]
    thought: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    tool_name: str = ""

    @property
    def text(self) -> str:
        """The message's text parts, joined by newlines."""
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The message's image and video slots, in order."""
        return tuple(part for part in self.parts if not isinstance(part, str))


@dataclass(frozen=True)
class ImageSource:
    """An image that is not decoded yet: a file's path or bytes, and optionally a region to crop."""

    path: Path | bytes
    crop: Box | None = None
    crop_scale: float | None = None  # the value in `crop` of the right and bottom edges; None if `crop` is in pixels


@dataclass(frozen=True)
class VideoSource:
    """A video that is not decoded yet, with the rate and the limit at which to sample its frames."""

    content: Path | bytes | tuple[Path | bytes, ...]  # a video file, a folder of frames, or the frames' files
    fps: float
    max_frames: int


@dataclass(frozen=True)
class View:
    """The chat and media that one model is shown for an example, before tokenization.

    The student and a teacher can have different views, for instance when the teacher is also shown the gold answer.

    Attributes:
        messages: The chat so far. It has one slot for each image and video.
        images: The images, in the order of their slots.
        videos: The videos, in the order of their slots.
        image_budget: If set, images are scaled down until none takes more tokens than this.
        tools: The tools' schemas, as JSON.
        prefill: The start of the reply, which the model continues.
        runs_calls: Whether the model's tool calls are executed, so that it must be told how to write them.
        opening_texts: The texts that an environment's `reset` added. A tag in them counts as ordinary text.
    """

    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...]
    videos: tuple[VideoSource, ...] = ()
    image_budget: int | None = None
    tools: str = ""
    prefill: str = ""
    # These two are set only for episodes. They are left out of the repr, which is what identifies a row.
    runs_calls: bool = field(default=False, repr=False)
    opening_texts: tuple[str, ...] = field(default=(), repr=False)

    @property
    def media(self) -> tuple[ImageSource | VideoSource, ...]:
        """The images, followed by the videos."""
        return self.images + self.videos


class ColumnRole(StrEnum):
    """The use that was made of a row's column. The value of a media role is the name of the field that it fills."""

    UNREAD = auto()
    OTHER = auto()  # used, in a way that no later stage needs to know
    PROMPT = auto()
    SYSTEM = auto()
    TEMPLATE = auto()  # used by `data.prompt_template`
    OPTIONS = auto()
    REJECTION = auto()  # marks the row's reply as wrong
    IMAGES = auto()
    VIDEOS = auto()
    TEACHER_IMAGES = auto()
    TEACHER_VIDEOS = auto()
    NUMBERED_IMAGES = auto()  # one of several columns that have one image each
    IMAGE_ID = auto()
    BOX_BY_SIZE = auto()  # `bbox_xywh`: a box given by its corner, width and height


@dataclass(frozen=True)
class Example:
    """A row of a data file, once it is read and checked.

    Each row has at most one primary teacher: `teacher`, or the one that `data.teacher_column` chooses for the row.
    Objectives and plug-ins refer to it by the role `TEACHER`, whichever it is.

    Attributes:
        id: The row's identifier.
        origin: The file and line, for error messages.
        student: What the student is shown.
        teacher: What the primary teacher is shown. It is the student's view if the run does not use that teacher.
        answers: The gold answers. Any one of them is right.
        fields: Every column, plus opsd's native fields, for prompt templates and reward functions.
        source: The name of the row's file or dataset.
        options: The options of a multiple-choice question, from A on. The first gold answer is then a letter.
        demonstration: The reply that the row itself provides, which `sft` trains on.
        roles: The use that was made of each column.
        teacher_role: The role of the primary teacher, or None if the run does not use it.
        others: What each further teacher is shown, by role.
        scenario: What distinguishes an environment's rows, whose prompts may all be the same.
        written: The columns exactly as the file has them, for an environment's `reset`. Empty in other runs.
    """

    id: str | int
    origin: str
    student: View
    teacher: View
    answers: tuple[str, ...]
    fields: Mapping[str, Any]
    source: str = ""
    options: tuple[str, ...] = ()
    demonstration: Message | None = None
    roles: Mapping[str, ColumnRole] = field(default_factory=dict, compare=False)
    teacher_role: str | None = TEACHER
    others: Mapping[str, View] = field(default_factory=dict)
    scenario: str = ""
    written: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def views(self) -> dict[str, View]:
        """Every model's view by role: the student's, then the primary teacher's, then the other teachers'."""
        views = {STUDENT: self.student}
        if self.teacher_role:
            views[self.teacher_role] = self.teacher
        views.update(self.others)
        return views

    def resolve_role(self, role: str) -> str | None:
        """Replace the alias `TEACHER` by the role of this row's primary teacher. Other roles are returned unchanged."""
        return self.teacher_role if role == TEACHER else role

    def with_views(self, change: Callable[[str, View], View]) -> Example:
        """Return a copy in which every model's view is replaced by `change(role, view)`."""
        views = {role: change(role, view) for role, view in self.views.items()}
        others = {role: views[role] for role in self.others}
        return replace(self, student=views[STUDENT], teacher=views[self.teacher_role or STUDENT], others=others)
