"""Answers held-out examples, each on exactly one rank or sequence group."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from opsd.config import Config, RolloutSettings
from opsd.distributed import World
from opsd.errors import blame
from opsd.models import encode, read_replies
from opsd.rewards import Grader
from opsd.rollout import RolloutEngine, sample_seed
from opsd.types import Example

_BATCH = 32  # bounds the pixels held at once

Side = Literal["student", "teacher"]


@dataclass(frozen=True)
class Reply:
    id: str | int
    source: str
    text: str  # of the greedy reply
    correct: bool
    samples_correct: list[bool]  # for each further reply, which is sampled
    score: float  # of the greedy reply, from 0 to 1. Accuracy is its mean.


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
            for start in range(0, len(share), _BATCH):
                own += self._answer(engine, side, list(map(example_at, share[start : start + _BATCH])), samples)
                engine.backbone.release_images()
        return [reply for ranks_share in self.world.all_gather_dp(own) for reply in ranks_share]

    def _answer(self, engine: RolloutEngine, side: Side, batch: list[Example], samples: int) -> list[Reply]:
        family, prompts = engine.backbone.family, []
        if side == "student":
            family = family.with_template_kwargs(self.config.eval.chat_template_kwargs)
        for example in batch:
            with blame(example.origin):
                prompts.append(encode(family, getattr(example, side)))
        drawn = engine.sample(prompts, [[0]] * len(batch), self._rollout(1, temperature=0))
        if samples:
            seeds = [[sample_seed(self.config.seed, 0, each.id, 0, n) for n in range(samples)] for each in batch]
            more = engine.sample(prompts, seeds, self._rollout(samples, self.config.rollout.temperature))
            drawn = [first + rest for first, rest in zip(drawn, more, strict=True)]
        replies = []
        for example, prompt, completions in zip(batch, prompts, drawn, strict=True):
            given = read_replies(family, getattr(example, side), prompt, completions)
            grades = self.grader.grade(example, given, 0, check=True, rewards=False)
            correct, *others = grades.correct
            replies.append(Reply(example.id, example.source, given.texts[0], correct, others, grades.scores[0]))
        return replies

    def _rollout(self, samples: int, temperature: float) -> RolloutSettings:
        changes = {"samples_per_prompt": samples, "temperature": temperature, "min_new_tokens": 0}
        return self.config.rollout.model_copy(update=changes | {"max_new_tokens": self.config.eval_new_tokens})
