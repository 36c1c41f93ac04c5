"""What a step asks of a rollout engine, and which one a backbone gets."""

from collections.abc import Sequence
from typing import Protocol

from opsd.config import Config, RolloutSettings
from opsd.models import Backbone, Head, PackedBackbone, PlainBackbone
from opsd.rollout.episode import Episode
from opsd.rollout.native.engine import NativeEngine
from opsd.rollout.native.pending_calls import GRACE_SECONDS
from opsd.rollout.plain_engine import PlainEngine
from opsd.rollout.sampler import Sampler
from opsd.rollout.vocabulary import Vocabulary
from opsd.types import Prefill, Prompt, Trajectory


class RolloutEngine(Protocol):
    @property
    def backbone(self) -> Backbone: ...

    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        """Sample a group of trajectories for each prompt, one for each of that prompt's `seeds`.

        Prompts in `prefill` are not read again.
        """

    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        """Sample each episode's turns until it ends. While one waits for its tools, the others go on."""


def build_rollout_engine(backbone: Backbone, head: Head, vocabulary: Vocabulary, config: Config) -> RolloutEngine:
    sampler = Sampler(head, vocabulary, backbone.family.tokenizer)
    if isinstance(backbone, PlainBackbone):
        return PlainEngine(backbone, sampler)
    assert isinstance(backbone, PackedBackbone)
    burst = 8 if backbone.device.type == "cuda" else 1  # reading a token makes the host wait for a GPU
    grace = None if config.rollout.wait_for_slow_tools else GRACE_SECONDS
    return NativeEngine(backbone, sampler, config.train.token_budget, config.rollout.cuda_graphs, burst, grace=grace)
