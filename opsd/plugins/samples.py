"""Rows and samples as a user's code sees them, and the types of teacher contexts and token weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from opsd.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


def role_of(name: str) -> str:
    """Return the role of the teacher called `name` in the setting `teachers`.

    A role identifies a model by its section of the settings: `student`, `teacher` or `teachers.NAME`.
    """
    return f"teachers.{name}"


# Marks a value that is None only under some teacher contexts, so that type checkers do not demand a test for it.
MaybeNone: TypeAlias = Any

STUDENT = "student"
TEACHER = "teacher"
REFERENCE = role_of("reference")
INITIAL_STUDENT = role_of("initial_student")  # measures `eval/drift` if `teachers.reference` is another model


class PluginInput(NamedTuple):
    """A value that is costly to compute, such as a teacher's logits, and so is prepared only if a plug-in uses it."""

    what: Literal["logits", "hidden states", "logprobs", "entropy", "reward", "advantage", "correct", "feedback"]
    role: str = ""  # the model that it comes from, if any. TEACHER stands for the teacher that the row chooses.


def unprepared_input_error(requested: PluginInput) -> UserError:
    """Return the error for a plug-in that asks for a value which it did not use in its trial call at start-up."""
    what = f"the {requested.what} of `{requested.role}`" if requested.role else f"`{requested.what}`"
    return UserError(
        f"it reads {what}, which this run does not prepare, since it was not read in the trial at the start. "
        "Read it on every call, ahead of any condition"
    )


class NamedTeachers(Mapping[str, Any]):
    """A lazy mapping from a teacher's name to one of its values, such as its logits.

    Iteration lists the names in the setting `teachers`. `reference` can be looked up too, since it needs no settings.
    """

    def __init__(self, names: Sequence[str], value_for_role: Callable[[str], Any]) -> None:
        self._names = names
        self._value_for_role = value_for_role

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            hint = did_you_mean(str(name), self._names)
            raise KeyError(f"`teachers` has no {name}.{hint}")
        return self._value_for_role(role_of(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names or role_of(str(name)) == REFERENCE

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Row(Mapping[str, Any]):
    """One record of a data file, as a read-only mapping from column names to values.

    Beside the file's columns it has `id`, `answer` and opsd's other native fields, as in `row["answer"]`.
    """

    def __init__(self, fields: Mapping[str, Any], question: str, images: Callable[[], list[Image]]) -> None:
        self._fields = fields
        self._images = images
        self.question = question
        """The text of the last user turn."""

    @cached_property
    def images(self) -> list[Image]:
        """The prompt's images, as PIL images in RGB. They are loaded on first use."""
        return self._images()

    def __getitem__(self, column: str) -> Any:
        return self._fields[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


@dataclass(frozen=True, eq=False)
class Turn:
    """One of the student's turns in a `Sample`, with the observation that followed it."""

    text: str
    """The text that the student wrote in this turn."""
    tokens: slice
    """The turn's slice of `Sample.ids`, and so of `Sample.logprobs` and every other per-token value.

    `TokenBatch.positions` counts in the same way, so a token is in this turn if its position lies in the slice.
    """
    calls: Sequence[Mapping[str, Any]] = ()
    """The turn's tool calls. Each has the keys `name`, `arguments` and `failed`, which is `None` if it was not run."""
    observation: str | None = None
    """The text of the tools' results or of the environment's response, or `None` if the student was shown none."""
    _images: Callable[[], list[Image]] = field(default=list, repr=False)

    @cached_property
    def images(self) -> list[Image]:
        """The observation's images, as PIL images in RGB. They are loaded on first use."""
        return self._images()


@dataclass(frozen=True, eq=False)
class Sample:
    """One completion or episode that the student drew in training.

    Logprobs are taken at `rollout.temperature`, or at 1 for a greedy sample or a demonstration (a row's own reply).

    Grades, logprobs and the entropy are computed only if a plug-in uses them in its trial call at the start of the
    run. So use them on every call, ahead of any condition. Asking for one that was not prepared raises a `UserError`.
    """

    row: Row = field(repr=False)
    """The row that the prompt came from."""
    index: int
    """The sample's number among all of the step's samples, over all ranks."""
    group: int
    """The number of its prompt in the step. The samples of one prompt form a group."""
    ids: tuple[int, ...]
    """The token ids that carry loss, without an episode's observations. Per-token values have one entry for each."""
    text: str
    """The text that graders see. For an episode, that is the last turn."""
    is_reference: bool
    """Whether this is a demonstration, which is the row's own reply and not sampled. It comes last in its group."""
    objectives: Mapping[str, float]
    """The names of the objectives that the sample is routed to, with their weights."""
    tokenizer: Any = field(repr=False)
    """The student's tokenizer."""
    _teachers: Sequence[str] = field(repr=False)  # the names in the setting `teachers`
    _read: Callable[[Sample, PluginInput], Any] = field(repr=False)  # looks up a prepared value
    opening: str = ""
    """The text that an environment's `reset` added to the prompt."""
    _turns: Sequence[Turn] = field(default=(), repr=False)

    @property
    def turns(self) -> Sequence[Turn]:
        """The student's turns, in order. A sample that is not an episode has exactly one."""
        if self._turns:
            return self._turns
        return (Turn(self.text, slice(0, len(self.ids))),)

    @property
    def reward(self) -> float:
        """The weighted sum of the scores of `reward.functions`. It is 0 for a demonstration."""
        return self._read(self, PluginInput("reward"))

    @property
    def advantage(self) -> float:
        """The reward minus its group's mean, divided by the group's standard deviation.

        It is 0 for a demonstration, and in a group whose rewards are all equal.
        """
        return self._read(self, PluginInput("advantage"))

    @property
    def correct(self) -> bool:
        """Whether the answer check `data.answer_match` accepts the sample. A demonstration is always correct."""
        return self._read(self, PluginInput("correct"))

    @property
    def feedback(self) -> str:
        """The text that the reward functions returned about the sample, or an empty string."""
        return self._read(self, PluginInput("feedback"))

    @property
    def logprobs(self) -> Tensor:
        """The student's logprob of each of `ids` before the step's first update. Shape `[tokens]`.

        The tensor is on the CPU, and has no gradient.
        """
        return self._read(self, PluginInput("logprobs", STUDENT))

    @property
    def entropy(self) -> Tensor:
        """The student's entropy at each token, in nats and at the temperature of `logprobs`. Shape `[tokens]`."""
        return self._read(self, PluginInput("entropy", STUDENT))

    @property
    def teacher_logprobs(self) -> Tensor | MaybeNone:
        """The logprob of each of `ids` under the row's teacher, on the CPU. Shape `[tokens]`.

        If the teacher has a `span`, the tokens outside it have the student's own logprobs. The value is `None` if the
        teacher does not score this sample: if its `span` has no match, if its `context` returned no prompt, or if
        prompt and sample exceed its context length.
        """
        return self._read(self, PluginInput("logprobs", TEACHER))

    @property
    def teachers(self) -> Mapping[str, Tensor | MaybeNone]:
        """The logprobs of `ids` under each teacher in the setting `teachers`, by name.

        Each has shape `[tokens]` or is `None`, by the same rules as `teacher_logprobs`.
        """
        return NamedTeachers(self._teachers, lambda role: self._read(self, PluginInput("logprobs", role)))


@dataclass(frozen=True)
class TeacherPrompt:
    """The question and images that a `TeacherContext` shows a teacher in place of the row's. Earlier turns stay."""

    text: str | None = None
    """The text that replaces the last question. `None` keeps the row's."""
    images: Sequence[Image | str | PathLike[str]] | None = None
    """The PIL images or paths that replace the prompt's images. `None` keeps the row's."""


_OptionalPrompt: TypeAlias = str | TeacherPrompt | None

TeacherContext: TypeAlias = (
    Callable[[Row], str | TeacherPrompt]
    | Callable[[Row, Sequence[Sample]], _OptionalPrompt | Sequence[_OptionalPrompt]]
)
"""A function that writes a teacher's prompt. Name it in `teacher.context`.

It returns the text that replaces the row's last question, or a `TeacherPrompt`. It has one of two signatures:

- `context(row)` runs whenever the row is read, so its result must depend on the row alone.
- `context(row, samples)` runs for each group, after grading. It returns one prompt for the whole group, or a list with
  one for each sample. `None` means that this teacher does not score the sample.

Example::

    def with_answer(row: opsd.Row):
        return f"The answer is {row['answer']}. {row.question}"

    opsd.train("opsd.yaml", teacher={"context": with_answer})
"""

TokenWeights: TypeAlias = Callable[[Sequence[Sample]], Sequence["Tensor | Sequence[float] | float"]]
"""A function that decides how much each sample or token counts in the loss. Name it in `loss.token_weights`.

It takes all of a step's samples from all ranks, group by group. It returns one entry for each sample: a number, or a
sequence or tensor of shape `[tokens]`. The weights multiply the tokens' losses before `loss.reduction` is applied. It
runs once a step, on the main rank and without gradient.

Example::

    def uncertain_tokens(samples: list[opsd.Sample]):
        return [(sample.entropy > 0.5).float() for sample in samples]

    opsd.train("opsd.yaml", loss={"token_weights": uncertain_tokens})
"""
