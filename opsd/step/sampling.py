"""The stage that samples the student's trajectories."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.episodes import Environments, begin_episodes, finish_episodes, replies_of, with_opening
from opsd.models import read_replies
from opsd.rollout import RolloutEngine, sample_seed
from opsd.step.loaded_models import Models
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch, encode_example
from opsd.step.weight_sync import WeightSync
from opsd.types import EncodedExample, Observation, Prompt, Replies, Trajectory

Opened = dict[tuple[int, Observation | None], EncodedExample]  # by slot, and by what `reset` added to the prompts


@dataclass(frozen=True)
class Sampled:
    """This rank's samples, by the slot of their example. One that trains only on its demonstration has none."""

    trajectories: dict[int, tuple[Trajectory, ...]] = field(default_factory=dict)
    replies: dict[int, Replies] = field(default_factory=dict)  # the same, as graders read them
    opened: Opened = field(default_factory=dict)  # the prompts that episodes began with


@dataclass(frozen=True)
class Sampling:
    models: Models
    engine: Engine
    weight_sync: WeightSync | None
    environments: Environments | None
    config: Config
    world: World

    def sample(self, batch: PromptBatch, reuse: PrefillReuse) -> Sampled:
        """Sample a group for each of this rank's examples."""
        if not self.config.routing_at(batch.step).needs_samples:
            return Sampled()
        slots = [slot for slot in batch.encoded if slot not in batch.off_policy]
        rollout_engine = self.models.rollout_engine
        if self.weight_sync:
            self.weight_sync.send_weights()
            rollout_engine = self.weight_sync.engine
        # With vLLM, the student itself reads only the few prompts that a request cannot express.
        with self.models.student_at_own_pace(self.engine, gathered=not self.weight_sync), self.world.sampling():
            if self.environments is None:
                return self._complete(rollout_engine, batch, slots, reuse)
            if self.world.sequence_group.rank > 0:  # tools act on the world, so an episode is played only once
                return Sampled()
            with rollout_engine.backbone.undivided():
                return self._play(rollout_engine, self.environments, batch, slots, reuse)

    def _complete(
        self, engine: RolloutEngine, batch: PromptBatch, slots: Sequence[int], reuse: PrefillReuse
    ) -> Sampled:
        examples = [batch.encoded[slot] for slot in slots]
        prompts = [example.student for example in examples]
        seeds = [self._seeds(batch, slot) for slot in slots]
        groups = engine.sample(prompts, seeds, self.config.rollout, reuse.start(examples))
        sampled = Sampled()
        for slot, encoded, group in zip(slots, examples, groups, strict=True):
            sampled.trajectories[slot] = group
            sampled.replies[slot] = read_replies(
                engine.backbone.family, encoded.example.student, encoded.student, group
            )
        return sampled

    def _play(
        self,
        engine: RolloutEngine,
        environments: Environments,
        batch: PromptBatch,
        slots: Sequence[int],
        reuse: PrefillReuse,
    ) -> Sampled:
        sampled = Sampled()

        def prompt_for(index: int, opening: Observation | None) -> Prompt:
            encoded = batch.encoded[slots[index]]
            if opening:
                encoded = encode_example(self.models.families, with_opening(encoded.example, opening))
            sampled.opened[slots[index], opening] = encoded
            return encoded.student

        settings = self.config.rollout
        examples = [batch.encoded[slot].example for slot in slots]
        seeds = [self._seeds(batch, slot) for slot in slots]
        groups = begin_episodes(environments, engine.backbone.family, examples, seeds, prompt_for, settings)
        prefill = reuse.start(list(sampled.opened.values()))
        engine.play([episode for group in groups for episode in group], settings, prefill)
        for slot, episodes, trajectories in zip(slots, groups, finish_episodes(groups), strict=True):
            sampled.trajectories[slot] = trajectories
            sampled.replies[slot] = replies_of(episodes, trajectories)
        return sampled

    def _seeds(self, batch: PromptBatch, slot: int) -> list[int]:
        identifier = batch.examples[slot].id
        repeat = sum(earlier.id == identifier for earlier in batch.examples[:slot])
        indices = range(self.config.rollout.samples_per_prompt)
        return [sample_seed(self.config.seed, batch.step, identifier, repeat, index) for index in indices]
