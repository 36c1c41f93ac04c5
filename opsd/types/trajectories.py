"""What sampling and grading make: completions and episodes, with their grades and routes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import compress
from typing import Any

from opsd.types.examples import ImageSource, Message, Size
from opsd.types.prompts import Completion, Transcript


class FinishReason(StrEnum):
    STOP_ID = auto()
    STOP_STRING = auto()
    LENGTH = auto()
    TURNS = auto()  # an episode has had `rollout.max_turns`
    ENVIRONMENT = auto()  # its `step` has ended the episode

    @classmethod
    def of(cls, ids: Completion, stop_ids: Collection[int], max_new_tokens: int) -> FinishReason:
        """Tell why a finished completion ended. Every engine asks here, so that they agree on a stop at the cap."""
        if ids[-1] in stop_ids:
            return cls.STOP_ID
        if len(ids) >= max_new_tokens:
            return cls.LENGTH
        return cls.STOP_STRING


@dataclass(frozen=True)
class Observation:
    """What tools or an environment give a model to read. The messages hold one slot for each image."""

    messages: tuple[Message, ...]  # the results of a turn's calls, in their order, or one turn of the user
    images: tuple[ImageSource, ...] = ()

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.messages)


@dataclass(frozen=True)
class Exchange:
    """One turn of an episode, and what answered it."""

    ids: Completion  # as they were sampled
    finish_reason: FinishReason  # of the turn
    text: str  # as graders and `step` read it
    reply: Message  # the same, parsed into its thought, words and calls
    results: tuple[bool, ...] = ()  # whether each call succeeded. It is empty if they were not run.
    observation: Observation | None = None  # None if the model did not go on to read one


@dataclass(frozen=True)
class EpisodeRecord:
    """An episode in a form that belongs to no model, so that each can write the observations in its own way."""

    opening: Observation | None  # what `reset` added to the prompt
    exchanges: tuple[Exchange, ...]
    reward: float | None = None  # from `get_reward`
    dropped_observation: bool = False  # whether it ended because its last turn's observation would have passed the cap


@dataclass(frozen=True)
class Trajectory:
    """One completion as an engine returns it, or a whole episode.

    Models read all of `ids`. Graders, plug-ins, the loss and the metrics are given only `loss_ids`, so none of them can
    count a token that the mask leaves out.
    """

    ids: Completion
    loss_mask: tuple[bool, ...]  # for each id
    finish_reason: FinishReason
    # Of each of `loss_ids`, at a temperature of 1. None where the sampler ran on the student's own weights. Where that
    # took over an episode from a server, there are only those of the server's turns, which come first.
    sampler_logprobs: tuple[float, ...] | None = None
    episode: EpisodeRecord | None = None

    def __post_init__(self) -> None:
        if len(self.loss_mask) != len(self.ids):
            raise ValueError(f"the loss mask has {len(self.loss_mask)} entries for {len(self.ids)} ids")
        if not any(self.loss_mask):
            raise ValueError("the loss mask leaves out every id")
        if self.sampler_logprobs is not None and len(self.sampler_logprobs) > sum(self.loss_mask):
            raise ValueError(f"there are {len(self.sampler_logprobs)} log-probabilities for {sum(self.loss_mask)} ids")

    @classmethod
    def unmasked(
        cls, ids: Completion, finish_reason: FinishReason, sampler_logprobs: tuple[float, ...] | None = None
    ) -> Trajectory:
        """Make a trajectory in which every id carries loss."""
        return cls(ids, (True,) * len(ids), finish_reason, sampler_logprobs)

    @property
    def opening(self) -> Observation | None:
        return self.episode.opening if self.episode else None

    @property
    def without_images(self) -> Transcript:
        """The ids and the mask as a transcript. That is all that a model reads of a completion of one turn."""
        return Transcript(self.ids, self.loss_mask)

    @property
    def loss_ids(self) -> Completion:
        return tuple(compress(self.ids, self.loss_mask))

    @property
    def loss_positions(self) -> list[int]:
        """The index in `ids` of each of `loss_ids`."""
        return self.without_images.loss_positions


@dataclass(frozen=True)
class Replies:
    """What a model answered to one prompt."""

    texts: Sequence[str]  # as the model's users would read them
    ids: Sequence[Completion]
    image_size: Size | None = None  # of the first image, as it was resized for the model
    episodes: Sequence[EpisodeRecord] = ()  # for each reply, whose text is then that of its last turn
    environments: Sequence[Any] = ()  # the instance that each episode was played in


@dataclass(frozen=True)
class Grades:
    """For each of one prompt's replies. A list that was not asked for is empty."""

    correct: list[bool]
    rewards: dict[str, list[float | None]]  # by function
    totals: list[float]  # their weighted sums
    scores: list[float] = field(default_factory=list)  # `correct` as 0 or 1, or a benchmark's partial credit
    feedback: list[str] = field(default_factory=list)  # what the functions said, if any of them did


@dataclass(frozen=True)
class Routed:
    """The objectives, with their weights, that train on one prompt's samples and on its demonstration."""

    samples: Sequence[Mapping[str, float]]
    demonstration: Mapping[str, float]
    outcomes: list[str]  # of each sample; empty where routing does not depend on them
    advantages: list[float]  # of each sample; empty without rewards


@dataclass(frozen=True)
class Rollout:
    """One example's graded samples. It has no pixels, so it is small enough to send to every rank."""

    id: str | int
    source: str
    prompt_tokens: int
    teacher_tokens: int
    trajectories: tuple[Trajectory, ...]  # the samples; none where only the demonstration is trained
    demonstration: Trajectory | None  # the row's own reply, if it is trained
    texts: list[str]
    cites_hint: list[bool]
    grades: Grades
    routed: Routed

    def verdict(self, sample: int) -> dict[str, Any]:
        """A sample's grades under their names in the logs. Only those that routing needed are known."""
        known: dict[str, Sequence[Any]] = {
            "correct": self.grades.correct,
            "reward": self.grades.totals,
            "route": self.routed.outcomes,
            "feedback": self.grades.feedback,
        }
        return {name: values[sample] for name, values in known.items() if values}
