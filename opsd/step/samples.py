"""A step's samples as plug-ins see them. Every rank holds all of them, without their pixels."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opsd.data import as_row
from opsd.plugins import Reading, Sample, not_prepared
from opsd.rollout import sample_seed
from opsd.setup.run import Components
from opsd.types import Completion, Example, Rollout

Facts = dict[Reading, Any]


class StepSamples:
    """A group has its prompt's samples, and then the row's own reply if that is trained."""

    def __init__(self, components: Components, examples: Sequence[Example], rollouts: list[Rollout]) -> None:
        self.rollouts, self.all, self.groups = rollouts, list[Sample](), list[list[Sample]]()
        self._facts: list[Facts] = []
        shared = components.base.tokenizer, tuple(components.config.teachers), partial(_read, self._facts)
        for slot, (example, rollout) in enumerate(zip(examples, rollouts, strict=True)):
            row, start = as_row(example, example.student), len(self.all)
            for ids, text, is_reference, objectives, facts in _members(example, rollout):
                self.all.append(Sample(row, len(self.all), slot, ids, text, is_reference, objectives, *shared))
                self._facts.append(facts)
            self.groups.append(self.all[start:])

    def note_logprobs(self, role: str, by_index: dict[int, torch.Tensor]) -> None:
        for index, facts in enumerate(self._facts):
            facts[Reading("logprobs", role)] = by_index.get(index)


def seed_plugins(components: Components, step: int, stage: str, number: int = 0) -> None:
    """So that a plug-in which draws random numbers resumes exactly too."""
    if components.method.plugins:
        seed = sample_seed(components.config.seed, step, stage, number, 0) % 2**32
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)


def _members(example: Example, rollout: Rollout) -> Iterator[tuple[Completion, str, bool, Mapping[str, float], Facts]]:
    grades, routed = rollout.grades, rollout.routed
    feedback = grades.feedback or [""] * len(grades.totals)
    known: dict[Any, Sequence[Any]] = {
        "reward": grades.totals,
        "advantage": routed.advantages,
        "correct": grades.correct,
        "feedback": feedback,
    }
    for at, (ids, text) in enumerate(zip(rollout.completions, rollout.texts, strict=True)):
        yield ids, text, False, routed.samples[at], {Reading(what): each[at] for what, each in known.items() if each}
    if routed.reference:
        facts = {Reading(what): value for what, value in zip(known, (0.0, 0.0, True, ""), strict=True)}
        yield rollout.reference, example.answers[0], True, routed.reference, facts


def _read(facts: Sequence[Facts], sample: Sample, reading: Reading) -> Any:
    if reading not in facts[sample.index]:
        raise not_prepared(reading)
    value = facts[sample.index][reading]
    return value.clone() if isinstance(value, torch.Tensor) else value  # a plug-in may work in place
