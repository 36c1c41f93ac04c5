"""A step's samples in the form that plug-ins see. Every rank has all of them, without their pixels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor

from opsd.data import as_plain_message, as_row
from opsd.episodes import turns_of
from opsd.objectives import Term
from opsd.plugins import STUDENT, PluginInput, Sample, unprepared_input_error
from opsd.types import Example, Rollout, Target, Trajectory

SampleValues = Mapping[PluginInput, Any]  # the values that plug-ins can read from one sample, such as its reward
Logprobs = dict[int, Tensor]  # [loss ids] for each sample, by `Sample.index`

_DEMONSTRATION_VALUES: SampleValues = {
    PluginInput("reward"): 0.0,
    PluginInput("advantage"): 0.0,
    PluginInput("correct"): True,
    PluginInput("feedback"): "",
}


@dataclass(frozen=True)
class StepSamples:
    """All ranks' samples of one step. Each tuple is indexed by `Sample.index`.

    The order is example by example: first its samples, then its demonstration if that is trained on.
    """

    all: tuple[Sample, ...]
    trajectories: tuple[Trajectory, ...]
    _values: tuple[SampleValues, ...]

    @classmethod
    def from_rollouts(
        cls, examples: Sequence[Example], rollouts: Sequence[Rollout], tokenizer: Any, teacher_names: Sequence[str]
    ) -> Self:
        """Create a `Sample` for every trajectory and demonstration of the rollouts, numbered across the whole step."""
        samples: list[Sample] = []
        trajectories = []
        all_values = []
        for example_index, (example, rollout) in enumerate(zip(examples, rollouts, strict=True)):
            row = as_row(example, example.student)
            for member in _group_members(example, rollout):
                trajectory = member.trajectory
                sample = Sample(
                    row=row,
                    index=len(samples),
                    group=example_index,
                    ids=trajectory.loss_ids,
                    text=member.text,
                    is_reference=member.is_demonstration,
                    objectives=member.objectives,
                    tokenizer=tokenizer,
                    _teachers=teacher_names,
                    _read=partial(_look_up_value, member.values),
                    opening=trajectory.opening.text if trajectory.opening else "",
                    _turns=turns_of(trajectory),
                )
                samples.append(sample)
                trajectories.append(trajectory)
                all_values.append(member.values)
        return cls(tuple(samples), tuple(trajectories), tuple(all_values))

    def targets_by_example(self) -> dict[int, list[Target]]:
        """Return a `Target` for each sample, grouped by example index. The targets have no loss weights yet."""
        targets: dict[int, list[Target]] = {}
        for sample, trajectory in zip(self.all, self.trajectories, strict=True):
            targets.setdefault(sample.group, []).append(Target(trajectory, sample))
        return targets

    def routed_terms(self, terms: Mapping[str, Term]) -> dict[str, Term]:
        """Return only the terms whose objective trains on at least one sample of this step."""
        routed_names: set[str] = set()
        for sample in self.all:
            routed_names.update(sample.objectives)
        return {name: term for name, term in terms.items() if name in routed_names}

    def with_logprobs(self, logprobs_by_role: Mapping[str, Logprobs]) -> Self:
        """Return a copy from which plug-ins can also read each sample's logprobs under these models.

        A sample's logprobs are None under a teacher that had no prompt for it.
        """
        new_values = {PluginInput("logprobs", role): logprobs for role, logprobs in logprobs_by_role.items()}
        return self._with_values(new_values)

    def with_entropy(self, entropy: Mapping[int, Tensor]) -> Self:
        """Return a copy from which plug-ins can also read the student's entropy, unless `entropy` is empty."""
        if not entropy:
            return self
        return self._with_values({PluginInput("entropy", STUDENT): entropy})

    def _with_values(self, new_values: Mapping[PluginInput, Mapping[int, Tensor]]) -> Self:
        """Return a copy whose samples offer plug-ins these further values, each of which is given by `Sample.index`."""
        if not new_values:
            return self
        samples = []
        all_values = []
        for sample, earlier_values in zip(self.all, self._values, strict=True):
            values = dict(earlier_values)
            for plugin_input, values_by_index in new_values.items():
                values[plugin_input] = values_by_index.get(sample.index)
            samples.append(replace(sample, _read=partial(_look_up_value, values)))
            all_values.append(values)
        return replace(self, all=tuple(samples), _values=tuple(all_values))


class _GroupMember(NamedTuple):
    """One sample or demonstration of a rollout, with its text, its objectives and its grades."""

    trajectory: Trajectory
    text: str
    objectives: Mapping[str, float]
    values: SampleValues
    is_demonstration: bool = False


def _group_members(example: Example, rollout: Rollout) -> Iterator[_GroupMember]:
    """Yield each of a rollout's samples with its grades, and then the demonstration if it is trained on."""
    grades = rollout.grades
    routed = rollout.routed
    # A column is empty if the run did not compute it, and the samples then lack that value.
    columns: dict[PluginInput, Sequence[Any]] = {
        PluginInput("reward"): grades.totals,
        PluginInput("advantage"): routed.advantages,
        PluginInput("correct"): grades.correct,
        PluginInput("feedback"): grades.feedback or [""] * len(grades.totals),
    }
    for index, trajectory in enumerate(rollout.trajectories):
        values = {plugin_input: column[index] for plugin_input, column in columns.items() if column}
        yield _GroupMember(trajectory, rollout.texts[index], routed.samples[index], values)

    if rollout.demonstration:
        assert example.demonstration is not None
        text = as_plain_message(example.demonstration).text
        yield _GroupMember(
            rollout.demonstration, text, routed.demonstration, _DEMONSTRATION_VALUES, is_demonstration=True
        )


def _look_up_value(values: SampleValues, _: Sample, plugin_input: PluginInput) -> Any:
    """Return the value that a plug-in asks a sample for, or raise a `UserError` if the step did not compute it."""
    if plugin_input not in values:
        raise unprepared_input_error(plugin_input)
    value = values[plugin_input]
    if isinstance(value, Tensor):
        return value.clone()  # the plug-in may change it in place
    return value
