"""Answers held-out examples, each on exactly one rank or sequence group."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from opsd.config import Config, RolloutSettings
from opsd.data import Question, question_in
from opsd.distributed import World
from opsd.errors import blame
from opsd.models import Family, encode, read_replies
from opsd.rewards import Grader
from opsd.rollout import RolloutEngine, sample_seed
from opsd.types import Completion, Example, Prompt, Trajectory

EVALUATED_AT_ONCE = 32  # bounds the pixels held at once

Side = Literal["student", "teacher"]


@dataclass(frozen=True)
class Reply:
    id: str | int
    source: str
    text: str  # of the greedy reply
    correct: bool | None  # None where the example has no answer, as is `score`
    samples_correct: list[bool]  # for each further reply, which is sampled
    score: float | None  # of the greedy reply, from 0 to 1. Accuracy is its mean.
    samples_scores: list[float]
    question: Question
    at_cap: bool  # whether the greedy reply took all the tokens that it may
    ids: Completion = ()  # of the greedy reply
    divergence: float | None = None  # from its teacher, as a mean over `ids`, if that was measured


@dataclass(frozen=True)
class Evaluator:
    grader: Grader
    config: Config
    world: World

    def replies(
        self, engine: RolloutEngine, side: Side, example_at: Callable[[int], Example], count: int, samples: int = 0
    ) -> list[Reply]:
        """Each side is shown its own view. Every rank gets all replies, in the examples' order."""
        share, own = self.world.shard(range(count)), []
        with self.world.sampling():
            for start in range(0, len(share), EVALUATED_AT_ONCE):
                own += self._answer(
                    engine, side, list(map(example_at, share[start : start + EVALUATED_AT_ONCE])), samples
                )
                engine.backbone.release_images()
        return [reply for ranks_share in self.world.all_gather_dp(own) for reply in ranks_share]

    def teachers_replies(
        self,
        engines: Mapping[str, RolloutEngine],
        side: Side,
        example_at: Callable[[int], Example],
        roles: Sequence[str | None],
    ) -> list[Reply]:
        """Each example is answered by the teacher that `roles` gives it, and left out if that has no engine."""
        replies: dict[int, Reply] = {}
        for role, engine in engines.items():
            own = [index for index, each in enumerate(roles) if each == role]
            found = self.replies(engine, side, lambda at, own=own: example_at(own[at]), len(own))  # type: ignore[misc]
            replies |= zip(own, found, strict=True)
        return [replies[index] for index in sorted(replies)]

    def _answer(self, engine: RolloutEngine, side: Side, batch: list[Example], samples: int) -> list[Reply]:
        family = engine.backbone.family
        if side == "student":
            family = family.with_template_kwargs(self.config.eval.chat_template_kwargs)
        prompts = []
        answered = []  # the indices of the examples that can be graded
        for index, example in enumerate(batch):
            with blame(example.origin):
                prompts.append(encode(family, getattr(example, side)))
                if not self.grader.missing_answer(example):
                    answered.append(index)
        drawn = engine.sample(prompts, [[0]] * len(batch), greedy(self.config.eval_rollout))
        if samples:
            seed = self.config.seed
            seeds = [[sample_seed(seed, 0, batch[index].id, 0, n) for n in range(samples)] for index in answered]
            rollout = self.config.eval_rollout.model_copy(update={"samples_per_prompt": samples})
            sampled = engine.sample([prompts[index] for index in answered], seeds, rollout)
            for index, trajectories in zip(answered, sampled, strict=True):
                drawn[index] += trajectories
        return [
            self._reply(family, side, example, prompts[index], drawn[index], has_answer=index in answered)
            for index, example in enumerate(batch)
        ]

    def _reply(
        self,
        family: Family,
        side: Side,
        example: Example,
        prompt: Prompt,
        trajectories: Sequence[Trajectory],
        has_answer: bool,
    ) -> Reply:
        """Read and grade one example's trajectories, of which the first is the greedy one."""
        with blame(example.origin):
            question = question_in(example)
        replies = read_replies(family, getattr(example, side), prompt, trajectories)
        grades = self.grader.grade(example, replies, 0, check=has_answer, rewards=False)
        return Reply(
            id=example.id,
            source=example.source,
            text=replies.texts[0],
            correct=grades.correct[0] if has_answer else None,
            samples_correct=grades.correct[1:],
            score=grades.scores[0] if has_answer else None,
            samples_scores=grades.scores[1:],
            question=question,
            at_cap=len(trajectories[0].ids) >= self.config.eval_rollout.max_new_tokens,
            ids=trajectories[0].ids,
        )


def greedy(rollout: RolloutSettings) -> RolloutSettings:
    return rollout.model_copy(update={"samples_per_prompt": 1, "temperature": 0})


def scores_of(replies: Iterable[Reply]) -> list[float]:
    """List the scores of the replies whose examples have answers."""
    return [reply.score for reply in replies if reply.score is not None]


def sample_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    """The mean score of the k sampled replies, and the share of examples for which any of them is right."""
    sampled = [reply for reply in replies if reply.samples_correct]
    if not sampled:
        return {}
    k = len(sampled[0].samples_correct)
    mean = fmean(score for reply in sampled for score in reply.samples_scores)
    return {f"mean@{k}": mean, f"pass@{k}": pass_at(k, [reply.samples_correct for reply in sampled])}


def pass_at(k: int, groups: Sequence[Sequence[bool]]) -> float:
    """The chance that k of a group's samples hold a right one (Chen et al. 2021), averaged over the groups."""
    return fmean(1 - math.comb(len(group) - sum(group), k) / math.comb(len(group), k) for group in groups)
