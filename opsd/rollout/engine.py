"""The `RolloutEngine` protocol, and the choice of a local engine for a backbone."""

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
    """A generator of completions and multi-turn episodes from one model."""

    @property
    def backbone(self) -> Backbone:
        """The model that is sampled from, without its LM head."""

    def sample(
        self,
        prompts: Sequence[Prompt],
        seeds: Sequence[Sequence[int]],
        settings: RolloutSettings,
        prefill: Prefill | None = None,
    ) -> list[tuple[Trajectory, ...]]:
        """Sample a group of completions for each prompt.

        Args:
            prompts: The prompts to complete.
            seeds: For each prompt, one seed per completion.
            settings: The sampling settings, such as the temperature and the length limits.
            prefill: A forward pass that has already run on some of the prompts. An engine may start from its keys and
                values instead of prefilling those prompts again.

        Returns:
            For each prompt, its trajectories in the order of its seeds.
        """

    def play(self, episodes: Sequence[Episode], settings: RolloutSettings, prefill: Prefill | None = None) -> None:
        """Sample the turns of every episode until it ends. The episodes record the results themselves.

        While one episode waits for its tools, the others go on. `prefill` is as in `sample`.
        """


def build_rollout_engine(backbone: Backbone, head: Head, vocabulary: Vocabulary, config: Config) -> RolloutEngine:
    """Build the in-process engine for a model: `PlainEngine` for a plain backbone, `NativeEngine` for a packed one."""
    sampler = Sampler(head, vocabulary, backbone.family.tokenizer)
    if isinstance(backbone, PlainBackbone):
        return PlainEngine(backbone, sampler)

    assert isinstance(backbone, PackedBackbone)
    # Copying tokens to the host waits for the GPU, so a GPU runs several decode steps between two copies.
    burst = 8 if backbone.device.type == "cuda" else 1
    grace = None if config.rollout.wait_for_slow_tools else GRACE_SECONDS
    return NativeEngine(backbone, sampler, config.train.token_budget, config.rollout.cuda_graphs, burst, grace=grace)
