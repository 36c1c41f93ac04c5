"""Answers held-out examples, each on exactly one rank or sequence group."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from opsd.config import Config
from opsd.data import Question, question_in
from opsd.distributed import World
from opsd.errors import blame
from opsd.models import encode, read_replies
from opsd.rewards import Grader
from opsd.rollout import RolloutEngine, sample_seed
from opsd.types import Example

EVALUATED_AT_ONCE = 32  # bounds the pixels held at once

Side = Literal["student", "teacher"]


@dataclass(frozen=True)
class Reply:
    id: str | int
    source: str
    text: str  # of the greedy reply
    correct: bool
    samples_correct: list[bool]  # for each further reply, which is sampled
    score: float  # of the greedy reply, from 0 to 1. Accuracy is its mean.
    samples_scores: list[float]
    question: Question
    at_cap: bool  # whether the greedy reply took all the tokens that it may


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
        family, prompts, questions = engine.backbone.family, [], []
        if side == "student":
            family = family.with_template_kwargs(self.config.eval.chat_template_kwargs)
        for example in batch:
            with blame(example.origin):
                prompts.append(encode(family, getattr(example, side)))
                questions.append(question_in(example))
        rollout = self.config.eval_rollout
        greedy = rollout.model_copy(update={"samples_per_prompt": 1, "temperature": 0})
        drawn = engine.sample(prompts, [[0]] * len(batch), greedy)
        if samples:
            seeds = [[sample_seed(self.config.seed, 0, each.id, 0, n) for n in range(samples)] for each in batch]
            more = engine.sample(prompts, seeds, rollout.model_copy(update={"samples_per_prompt": samples}))
            drawn = [first + rest for first, rest in zip(drawn, more, strict=True)]
        replies = []
        for example, prompt, question, trajectories in zip(batch, prompts, questions, drawn, strict=True):
            answered = read_replies(family, getattr(example, side), prompt, trajectories)
            grades = self.grader.grade(example, answered, 0, check=True, rewards=False)
            reply = Reply(
                id=example.id,
                source=example.source,
                text=answered.texts[0],
                correct=grades.correct[0],
                samples_correct=grades.correct[1:],
                score=grades.scores[0],
                samples_scores=grades.scores[1:],
                question=question,
                at_cap=len(trajectories[0].ids) >= rollout.max_new_tokens,
            )
            replies.append(reply)
        return replies


def sample_metrics(replies: Sequence[Reply]) -> dict[str, float]:
    """The mean score of the k sampled replies, and the share of examples for which any of them is right."""
    if not (k := len(replies[0].samples_correct)):
        return {}
    mean = fmean(score for reply in replies for score in reply.samples_scores)
    return {f"mean@{k}": mean, f"pass@{k}": pass_at(k, [reply.samples_correct for reply in replies])}


def pass_at(k: int, groups: Sequence[Sequence[bool]]) -> float:
    """The chance that k of a group's samples hold a right one (Chen et al. 2021), averaged over the groups."""
    return fmean(1 - math.comb(len(group) - sum(group), k) / math.comb(len(group), k) for group in groups)
