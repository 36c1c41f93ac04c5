"""Generation and grading of replies to held-out examples. Each example goes to exactly one rank or sequence group."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from opsd.config import Config, RolloutSettings
from opsd.data import Question, describe_question
from opsd.distributed import World
from opsd.episodes import Environments, begin_episodes, finish_episodes, replies_of, view_with_opening
from opsd.errors import blame
from opsd.models import Family, decode_replies, encode
from opsd.rewards import Grader
from opsd.rollout import RolloutEngine, sample_seed
from opsd.types import Completion, Example, FinishReason, Observation, Prompt, Replies, Trajectory

EVAL_BATCH_SIZE = 32  # examples in a batch, which bounds the images in memory

PromptSide = Literal["student", "teacher"]  # which of an example's two prompts a model is shown


@dataclass(frozen=True)
class GradedReply:
    """A model's graded greedy reply to one held-out example, with the grades of any further sampled replies."""

    id: str | int
    source: str  # the name of the example's data source
    text: str  # of the greedy reply
    correct: bool | None  # None where the example has no answer, as is `score`
    samples_correct: list[bool]  # for each further reply, which is sampled
    score: float | None  # of the greedy reply, from 0 to 1. Accuracy is its mean.
    samples_scores: list[float]
    question: Question
    at_cap: bool  # whether the greedy reply ran to the token limit
    ids: Completion = ()  # of the greedy reply, without an episode's observations
    divergence: float | None = None  # from its teacher, as a mean over `ids`, if that was measured
    episode: Trajectory | None = None  # the greedy one, in a run with episodes


@dataclass(frozen=True)
class Evaluator:
    """The generation and grading of held-out replies, with the examples divided among the ranks."""

    grader: Grader
    config: Config
    world: World
    environments: Environments | None = None

    def replies(
        self,
        engine: RolloutEngine,
        side: PromptSide,
        example_at: Callable[[int], Example],
        count: int,
        samples: int = 0,
    ) -> list[GradedReply]:
        """Generate and grade a greedy reply to each example. Every rank must call it, and gets all replies in order.

        Args:
            engine: The rollout engine of the model that answers.
            side: Whether the model is shown the student's prompt or the teacher's.
            example_at: A function that returns the example with a given index.
            count: The number of examples.
            samples: The number of further replies to sample for each example that has a gold answer.
        """
        indices = self.world.shard(range(count))
        if self.environments and self.world.sequence_group.rank > 0:
            indices = []  # tools have side effects, so only one rank of a sequence group plays an episode
        local_replies = []
        with self.world.sampling():
            for start in range(0, len(indices), EVAL_BATCH_SIZE):
                batch_indices = indices[start : start + EVAL_BATCH_SIZE]
                local_replies += self._answer_batch(
                    engine, side, [example_at(index) for index in batch_indices], samples
                )
                engine.backbone.release_images()
        return [reply for rank_replies in self.world.all_gather_dp(local_replies) for reply in rank_replies]

    def teachers_replies(
        self,
        engines: Mapping[str, RolloutEngine],
        side: PromptSide,
        example_at: Callable[[int], Example],
        roles: Sequence[str | None],
    ) -> list[GradedReply]:
        """Have each example answered by its teacher, and return the graded replies in the examples' order.

        `roles` has each example's teacher. An example is left out if that role is not in `engines`. Every rank must
        call it.
        """
        replies_by_index: dict[int, GradedReply] = {}
        for role, engine in engines.items():
            indices = [index for index, example_role in enumerate(roles) if example_role == role]
            replies = self.replies(engine, side, _restricted_to(indices, example_at), len(indices))
            replies_by_index.update(zip(indices, replies, strict=True))
        return [replies_by_index[index] for index in sorted(replies_by_index)]

    def _answer_batch(
        self, engine: RolloutEngine, side: PromptSide, batch: list[Example], samples: int
    ) -> list[GradedReply]:
        """Generate and grade the replies to one batch of examples, on this rank."""
        family = engine.backbone.family
        if side == "student":
            family = family.with_template_kwargs(self.config.eval.chat_template_kwargs)

        has_answers = []
        seeds = []  # for each example: the greedy reply's seed, and then its samples' if it can be graded
        for example in batch:
            with blame(example.origin):
                has_answer = not self.grader.missing_answer(example)
            sample_count = samples if has_answer else 0
            sample_seeds = [sample_seed(self.config.seed, 0, example.id, 0, index) for index in range(sample_count)]
            has_answers.append(has_answer)
            seeds.append([0, *sample_seeds])

        if self.environments:
            generated = self._play(engine, self.environments, family, side, batch, seeds)
        else:
            generated = self._complete(engine, family, side, batch, seeds)

        graded = []
        for example, (greedy_reply, replies), has_answer in zip(batch, generated, has_answers, strict=True):
            graded.append(self._grade(_with_prefill_of(side, example), greedy_reply, replies, has_answer))
        return graded

    def _complete(
        self, engine: RolloutEngine, family: Family, side: PromptSide, batch: list[Example], seeds: list[list[int]]
    ) -> list[tuple[Trajectory, Replies]]:
        """Generate one completion for each seed: greedily for an example's first seed, and by sampling for the rest.

        Returns:
            For each example, the greedy completion, and all completions decoded for the grader.
        """
        rollout = self.config.eval_rollout
        prompts = [_encode_prompt(family, side, example) for example in batch]
        greedy_seeds = [group_seeds[:1] for group_seeds in seeds]
        groups = engine.sample(prompts, greedy_seeds, greedy(rollout))

        sampled_indices = [index for index, group_seeds in enumerate(seeds) if len(group_seeds) > 1]
        if sampled_indices:
            sample_prompts = [prompts[index] for index in sampled_indices]
            sample_seeds = [seeds[index][1:] for index in sampled_indices]
            sampled_groups = engine.sample(sample_prompts, sample_seeds, rollout)
            for index, trajectories in zip(sampled_indices, sampled_groups, strict=True):
                groups[index] += trajectories

        generated = []
        for example, prompt, group in zip(batch, prompts, groups, strict=True):
            replies = decode_replies(family, getattr(example, side), prompt, group)
            generated.append((group[0], replies))
        return generated

    def _play(
        self,
        engine: RolloutEngine,
        environments: Environments,
        family: Family,
        side: PromptSide,
        batch: list[Example],
        seeds: list[list[int]],
    ) -> list[tuple[Trajectory, Replies]]:
        """Play one episode for each seed: greedily for an example's first seed, and by sampling for the rest.

        Returns:
            For each example, the greedy episode, and all episodes decoded for the grader.
        """

        def prompt_for(index: int, opening: Observation | None) -> Prompt:
            return _encode_prompt(family, side, batch[index], opening)

        rollout = self.config.eval_rollout
        groups = begin_episodes(environments, family, batch, seeds, prompt_for, rollout)
        with engine.backbone.without_sequence_parallelism():
            greedy_episodes = [group[0] for group in groups]
            sampled_episodes = [episode for group in groups for episode in group[1:]]
            engine.play(greedy_episodes, greedy(rollout))
            engine.play(sampled_episodes, rollout)
        return [
            (trajectories[0], replies_of(episodes, trajectories))
            for episodes, trajectories in zip(groups, finish_episodes(groups), strict=True)
        ]

    def _grade(self, example: Example, greedy_reply: Trajectory, replies: Replies, has_answer: bool) -> GradedReply:
        """Grade one example's replies, of which the first is the greedy one."""
        with blame(example.origin):
            question = describe_question(example)
        grades = self.grader.grade(example, replies, 0, check=has_answer, rewards=False)
        fills_cap = len(greedy_reply.ids) >= self.config.eval_rollout.max_new_tokens
        return GradedReply(
            id=example.id,
            source=example.source,
            text=replies.texts[0],
            correct=grades.correct[0] if has_answer else None,
            samples_correct=grades.correct[1:],
            score=grades.scores[0] if has_answer else None,
            samples_scores=grades.scores[1:],
            question=question,
            at_cap=fills_cap or greedy_reply.finish_reason is FinishReason.LENGTH,
            ids=greedy_reply.loss_ids,
            episode=greedy_reply if greedy_reply.episode else None,
        )


def _restricted_to(indices: Sequence[int], example_at: Callable[[int], Example]) -> Callable[[int], Example]:
    """Return a function like `example_at` over the examples at `indices` only, numbered from 0."""
    return lambda position: example_at(indices[position])


def _with_prefill_of(side: PromptSide, example: Example) -> Example:
    """Return the example with the prefill of `side` in its student view, which is where graders look for it.

    A prefill is the text that a prompt has already put at the start of the reply.
    """
    prefill = getattr(example, side).prefill
    return replace(example, student=replace(example.student, prefill=prefill))


def _encode_prompt(family: Family, side: PromptSide, example: Example, opening: Observation | None = None) -> Prompt:
    """Encode the example's prompt for `side`, with any `opening` that an environment's `reset` has added."""
    with blame(example.origin):
        view = view_with_opening(getattr(example, side), example, opening)
        prompt = encode(family, view)
    return replace(prompt, origin=example.origin)


def greedy(rollout: RolloutSettings) -> RolloutSettings:
    """Return the rollout settings for greedy decoding: one sample, at temperature 0 and with no repetition penalty."""
    return rollout.model_copy(update={"samples_per_prompt": 1, "temperature": 0, "repetition_penalty": 1.0})


def scores_of(replies: Iterable[GradedReply]) -> list[float]:
    """List the scores of the replies whose examples have answers."""
    return [reply.score for reply in replies if reply.score is not None]


def sample_metrics(replies: Sequence[GradedReply]) -> dict[str, float]:
    """Return mean@k and pass@k over the k sampled replies of each example, or nothing if none were sampled."""
    sampled = [reply for reply in replies if reply.samples_correct]
    if not sampled:
        return {}
    k = len(sampled[0].samples_correct)
    mean = fmean(score for reply in sampled for score in reply.samples_scores)
    return {f"mean@{k}": mean, f"pass@{k}": pass_at(k, [reply.samples_correct for reply in sampled])}


def pass_at(k: int, groups: Sequence[Sequence[bool]]) -> float:
    """Return the unbiased estimate of pass@k (Chen et al. 2021), averaged over the groups.

    Each group says which of one example's samples are correct. Its estimate is the chance that at least one of k
    samples, drawn from the group without replacement, is correct.
    """
    chances = []
    for group in groups:
        wrong_count = len(group) - sum(group)
        chances.append(1 - math.comb(wrong_count, k) / math.comb(len(group), k))
    return fmean(chances)
