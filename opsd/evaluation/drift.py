"""Measurement of forgetting: the KL from the initial student to the current one, on prompts from outside the task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from opsd.config import Config, LossSettings
from opsd.distributed import World
from opsd.errors import blame
from opsd.evaluation.accuracy import EVAL_BATCH_SIZE, greedy
from opsd.evaluation.divergence import DivergenceMeter
from opsd.evaluation.metrics import by_source, token_mean
from opsd.models import Backbone, PretrainedModel, encode
from opsd.plugins import REFERENCE
from opsd.rollout import Vocabulary, build_rollout_engine
from opsd.scores import DRIFT
from opsd.teacher import Teacher
from opsd.types import Completion, Example


@dataclass(frozen=True)
class _InitialReply:
    """The initial student's greedy reply to one prompt."""

    source: str
    ids: Completion


@dataclass(frozen=True)
class DriftMeter:
    """A meter for `eval/drift`, over the initial student's greedy replies to the prompts of `eval.retain`.

    Nothing here depends on the run's teachers or loss, so that any two runs from one student can be compared. Every
    rank must make the same calls.
    """

    student: Backbone
    initial: Teacher
    pretrained: PretrainedModel  # the initial student's
    example_at: Callable[[int], Example]
    count: int  # of the prompts
    config: Config
    world: World

    def metrics(self) -> dict[str, float]:
        """Return the mean over all tokens of KL(initial student || student), for all prompts and for each source."""
        replies = self._initial_replies
        meter = DivergenceMeter(
            student=self.student,
            family=self.student.family,
            teachers={REFERENCE: self.initial},
            width=min(len(self.initial.head.weight), len(self.student.head.weight)),
            settings=LossSettings(beta=0, chunk_tokens=self.config.loss.chunk_size),
            token_budget=self.config.train.token_budget,
            world=self.world,
        )
        means = meter.measure(self._with_reference_as_teacher, [reply.ids for reply in replies])
        means_and_lengths = [(means[number], len(reply.ids)) for number, reply in enumerate(replies)]
        sources = [reply.source for reply in replies]
        has_several_sources = len(self.config.eval.retain) > 1
        return by_source(means_and_lengths, sources, lambda part: {DRIFT: token_mean(part)}, has_several_sources)

    def _with_reference_as_teacher(self, number: int) -> Example:
        """Return an example whose teacher is the initial student, with the same prompt as the student."""
        example = self.example_at(number)
        return replace(example, teacher=example.student, teacher_role=REFERENCE)

    @cached_property
    def _initial_replies(self) -> list[_InitialReply]:
        """The initial student's greedy reply to each prompt. That model never changes, so a job generates them once."""
        backbone = self.initial.backbone
        vocabulary = Vocabulary.of(self.pretrained, self.pretrained.skeleton(backbone.dtype))
        engine = build_rollout_engine(backbone, self.initial.head, vocabulary, self.config)
        # The stop strings belong to the task, and these prompts are from outside it.
        settings = greedy(self.config.eval_rollout).model_copy(update={"stop": ()})

        numbers = self.world.shard(range(self.count))
        local_replies = []
        with self.world.sampling():
            for start in range(0, len(numbers), EVAL_BATCH_SIZE):
                examples = [self.example_at(number) for number in numbers[start : start + EVAL_BATCH_SIZE]]
                prompts = []
                for example in examples:
                    with blame(example.origin):
                        prompts.append(encode(backbone.family, example.student))
                seeds = [[0]] * len(prompts)  # one reply each; greedy decoding ignores the seed
                groups = engine.sample(prompts, seeds, settings)
                for example, (trajectory,) in zip(examples, groups, strict=True):
                    local_replies.append(_InitialReply(example.source, trajectory.ids))
                backbone.release_images()
        return [reply for rank_replies in self.world.all_gather_dp(local_replies) for reply in rank_replies]
