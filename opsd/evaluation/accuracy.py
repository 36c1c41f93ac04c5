"""Greedy accuracy on held-out examples, each scored by exactly one rank."""

from collections.abc import Callable
from typing import Literal

from opsd.config.schema import Config
from opsd.data.rows import blame
from opsd.evaluation.matching import is_correct
from opsd.models.encoding import encode
from opsd.rollout.sampler import Sampler
from opsd.runtime.world import World
from opsd.types import Example

_BATCH = 32  # bounds the pixels held at once


def score_replies(
    sampler: Sampler,
    side: Literal["student", "teacher"],
    example_at: Callable[[int], Example],
    count: int,
    config: Config,
    world: World,
) -> list[bool]:
    """Whether each example is answered rightly. Each side is shown its own view."""
    greedy = config.rollout.model_copy(update={"samples_per_prompt": 1, "temperature": 0, "min_new_tokens": 0})
    family = sampler.network.family
    share = world.share_of(range(count))
    correct = []
    with world.disposable_work():
        for start in range(0, len(share), _BATCH):
            batch, prompts = list(map(example_at, share[start : start + _BATCH])), []
            for example in batch:
                with blame(example.origin):
                    prompts.append(encode(family, getattr(example, side)))
            for example, (completion,) in zip(batch, sampler.sample(prompts, [[0]] * len(batch), greedy), strict=True):
                reply = family.tokenizer.decode(completion, skip_special_tokens=True)
                correct.append(is_correct(reply, example.answers, config.data.answer_match))
            sampler.network.release_images()
    return [each for ranks_share in world.gather(correct) for each in ranks_share]
