"""A row as opsd reads it: its messages and media, and what each model is shown."""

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
    kind: ClassVar[str] = "video"


Slot = ImageSlot | VideoSlot


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: str  # a JSON object, as text so that a message can be hashed
    id: str = ""
    # Why a sampled call cannot be read. It is no part of the repr, by which rows are told apart.
    problem: str = field(default="", repr=False)

    @property
    def function(self) -> dict[str, Any]:
        """The call as transformers' templates read it."""
        return {"name": self.name, "arguments": json.loads(self.arguments)}


@dataclass(frozen=True)
class Message:
    """A turn of a chat, in the one form that every layout is read into. A reply is its thought, text and calls."""

    role: str
    parts: tuple[str | Slot, ...]
    thought: str | None = None  # an empty one says that the reply was written with thinking off
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool's turn answers
    tool_name: str = ""  # of the tool that speaks

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(part for part in self.parts if not isinstance(part, str))


@dataclass(frozen=True)
class ImageSource:
    """An image file, by its path or its bytes, or a region of one."""

    path: Path | bytes
    crop: Box | None = None
    crop_scale: float | None = None  # the coordinate of the far edges; None for pixels


@dataclass(frozen=True)
class VideoSource:
    content: Path | bytes | tuple[Path | bytes, ...]  # a video file, a folder of frames, or the frames' files
    fps: float
    max_frames: int


@dataclass(frozen=True)
class View:
    """What one model is shown. The messages hold one slot for each image and video."""

    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...]
    videos: tuple[VideoSource, ...] = ()
    image_budget: int | None = None  # images are scaled down until none takes more tokens
    tools: str = ""  # their schemas, as JSON
    prefill: str = ""  # the start of the reply, which the model continues
    # These two are set only for episodes. They are no part of the repr, by which rows are told apart.
    runs_calls: bool = field(default=False, repr=False)  # so the model must be told how to write them
    opening_texts: tuple[str, ...] = field(default=(), repr=False)  # what `reset` added, in which no tag counts

    @property
    def media(self) -> tuple[ImageSource | VideoSource, ...]:
        return self.images + self.videos


class ColumnRole(StrEnum):
    """What a row's column was taken for. The roles of media have the names of their fields."""

    UNREAD = auto()
    OTHER = auto()  # read, in a way that no later stage asks about
    PROMPT = auto()
    SYSTEM = auto()
    TEMPLATE = auto()  # read by `data.prompt_template`
    OPTIONS = auto()
    REJECTION = auto()  # says that the row's reply is wrong
    IMAGES = auto()
    VIDEOS = auto()
    TEACHER_IMAGES = auto()
    TEACHER_VIDEOS = auto()
    NUMBERED_IMAGES = auto()
    IMAGE_ID = auto()
    BOX_BY_SIZE = auto()


@dataclass(frozen=True)
class Example:
    id: str | int
    origin: str  # the file and line, for error messages
    student: View
    teacher: View  # of the row's own teacher; the student's, if nothing reads that one
    answers: tuple[str, ...]  # any of them is right
    fields: Mapping[str, Any]  # every column and the native fields, for templates and rewards
    source: str = ""  # the name of its file or dataset
    options: tuple[str, ...] = ()  # of a multiple-choice question, from A on. Its first answer is then the letter.
    demonstration: Message | None = None  # the row's own reply, which `sft` trains on
    roles: Mapping[str, ColumnRole] = field(default_factory=dict, compare=False)  # by column
    teacher_role: str | None = TEACHER  # which teacher is the row's own
    others: Mapping[str, View] = field(default_factory=dict)  # of further teachers, by role
    scenario: str = ""  # what tells an environment's rows apart beside their prompts, which may all be the same
    # The row's columns as its file has them, for an environment's `reset`. It is empty in other runs.
    written: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def views(self) -> dict[str, View]:
        """By role, the student's first."""
        own = {self.teacher_role: self.teacher} if self.teacher_role else {}
        return {STUDENT: self.student, **own, **self.others}

    def role_for(self, read: str) -> str | None:
        """The teacher that a plug-in means by `read`, in which TEACHER stands for the row's own."""
        return self.teacher_role if read == TEACHER else read

    def with_views(self, change: Callable[[str, View], View]) -> Example:
        views = {role: change(role, view) for role, view in self.views.items()}
        others = {role: views[role] for role in self.others}
        return replace(self, student=views[STUDENT], teacher=views[self.teacher_role or STUDENT], others=others)
