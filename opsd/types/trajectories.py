"""The results of sampling and grading: completions and episodes, with their grades and objectives."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import compress
from typing import Any

from opsd.types.examples import ImageSource, Message, Size
from opsd.types.prompts import Completion, Transcript


class FinishReason(StrEnum):
    """The reason why a completion, a turn or an episode ended."""

    STOP_ID = auto()
    STOP_STRING = auto()
    LENGTH = auto()
    TURNS = auto()  # the episode reached `rollout.max_turns`
    ENVIRONMENT = auto()  # the environment's `step` ended the episode

    @classmethod
    def of(cls, ids: Completion, stop_ids: Collection[int], max_new_tokens: int) -> FinishReason:
        """Return why a finished completion ended.

        A stop token exactly at the length limit counts as a stop. All engines call this, so that they agree on that.
        """
        if ids[-1] in stop_ids:
            return cls.STOP_ID
        if len(ids) >= max_new_tokens:
            return cls.LENGTH
        return cls.STOP_STRING


@dataclass(frozen=True)
class Observation:
    """The output of tools or an environment, which the model is shown before its next turn."""

    # The results of a turn's tool calls in order, or one user message. They have one slot for each image.
    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...] = ()

    @property
    def text(self) -> str:
        """The text of all the messages, joined by newlines."""
        return "\n".join(message.text for message in self.messages)


@dataclass(frozen=True)
class Exchange:
    """One turn of an episode, and the observation that followed it.

    Attributes:
        ids: The turn's sampled ids.
        finish_reason: Why the turn ended.
        text: The turn as graders and the environment's `step` receive it.
        reply: The same text, parsed into its thought, words and tool calls.
        results: Whether each tool call succeeded. Empty if the calls were not run.
        observation: What the model was shown next, or None if it was shown nothing more.
    """

    ids: Completion
    finish_reason: FinishReason
    text: str
    reply: Message
    results: tuple[bool, ...] = ()
    observation: Observation | None = None


@dataclass(frozen=True)
class EpisodeRecord:
    """An episode with its observations not yet tokenized, so that each model can encode them with its chat template."""

    opening: Observation | None  # what the environment's `reset` added to the prompt
    exchanges: tuple[Exchange, ...]
    reward: float | None = None  # from the environment's `get_reward`
    dropped_observation: bool = False  # whether it ended because the last observation would exceed the length limit


@dataclass(frozen=True)
class Trajectory:
    """One completion or one whole episode, as a rollout engine returns it.

    Models run on all of `ids`. Graders, plug-ins, the loss and the metrics receive only `loss_ids`, so none of them can
    count a token that the mask leaves out.

    Attributes:
        ids: Every id after the prompt, including an episode's observations.
        loss_mask: For each id, whether the student sampled it.
        finish_reason: Why the completion or episode ended.
        sampler_logprobs: A vLLM server's logprob of each of `loss_ids`, at temperature 1. None if the sample was drawn
            from the student in this process. If this process took over an episode from a server, they cover only the
            server's turns, which come first.
        episode: The turns and observations, if this is an episode.
    """

    ids: Completion
    loss_mask: tuple[bool, ...]
    finish_reason: FinishReason
    sampler_logprobs: tuple[float, ...] | None = None
    episode: EpisodeRecord | None = None

    def __post_init__(self) -> None:
        """Raise a `ValueError` if the mask or the logprobs do not fit the ids, or if no id carries loss."""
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
        """Create a trajectory in which every id carries loss."""
        return cls(ids, (True,) * len(ids), finish_reason, sampler_logprobs)

    @property
    def opening(self) -> Observation | None:
        """The observation that the environment's `reset` added to the prompt, if there is one."""
        return self.episode.opening if self.episode else None

    @property
    def without_images(self) -> Transcript:
        """The ids and the loss mask as a `Transcript`, without the images of any observations.

        For a single-turn completion, this is the student's whole input after the prompt.
        """
        return Transcript(self.ids, self.loss_mask)

    @property
    def loss_ids(self) -> Completion:
        """The ids that carry loss, which are those that the student sampled."""
        return tuple(compress(self.ids, self.loss_mask))

    @property
    def loss_positions(self) -> list[int]:
        """The index in `ids` of each of `loss_ids`."""
        return self.without_images.loss_positions


@dataclass(frozen=True)
class Replies:
    """A model's replies to one prompt, in the form that graders receive."""

    texts: Sequence[str]  # decoded as a user of the model would see them
    ids: Sequence[Completion]
    image_size: Size | None = None  # of the prompt's first image, after it was resized for the model
    episodes: Sequence[EpisodeRecord] = ()  # one for each reply, whose text is then that of the last turn
    environments: Sequence[Any] = ()  # the environment instance of each episode


@dataclass(frozen=True)
class Grades:
    """The grades of one prompt's replies. Each list has one entry for each reply, or is empty if it was not needed."""

    correct: list[bool]
    rewards: dict[str, list[float | None]]  # by reward function
    totals: list[float]  # the weighted sum of each reply's rewards
    scores: list[float] = field(default_factory=list)  # `correct` as 0 or 1, or a benchmark's partial credit
    feedback: list[str] = field(default_factory=list)  # the reward functions' comments, if any of them made one


@dataclass(frozen=True)
class Routed:
    """The objectives that train on one prompt's samples and on its demonstration."""

    samples: Sequence[Mapping[str, float]]  # for each sample, the weight of each of its objectives, by name
    demonstration: Mapping[str, float]  # the same for the demonstration; empty if it is not trained on
    outcomes: list[str]  # each sample's entry of `OUTCOMES`; empty if routing does not depend on outcomes
    advantages: list[float]  # one for each sample; empty without rewards


@dataclass(frozen=True)
class Rollout:
    """One example's samples, graded and routed. It has no pixels, so it is small enough to send to every rank."""

    id: str | int  # the example's id
    source: str
    prompt_tokens: int  # the length of the student's prompt
    teacher_tokens: int  # the length of the primary teacher's prompt
    trajectories: tuple[Trajectory, ...]  # the samples; empty if only the demonstration is trained on
    demonstration: Trajectory | None  # the reply that the row provides, if it is trained on
    texts: list[str]  # each sample's decoded reply
    cites_hint: list[bool]  # whether each sample mentions a hint or a given answer that the student was not shown
    grades: Grades
    routed: Routed

    def verdict(self, sample: int) -> dict[str, Any]:
        """Return the grades of the sample at this index, under their names in the logs. Uncomputed ones are omitted."""
        columns: dict[str, Sequence[Any]] = {
            "correct": self.grades.correct,
            "reward": self.grades.totals,
            "route": self.routed.outcomes,
            "feedback": self.grades.feedback,
        }
        return {name: values[sample] for name, values in columns.items() if values}
