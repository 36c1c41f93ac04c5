"""The stage that samples completions from the student, or has it play episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.episodes import Environments, begin_episodes, finish_episodes, replies_of, with_opening
from opsd.models import decode_replies
from opsd.rollout import RolloutEngine, sample_seed
from opsd.step.loaded_models import Models
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch, encode_example
from opsd.step.weight_sync import WeightSync
from opsd.types import EncodedExample, Observation, Prompt, Replies, Trajectory

# Encoded prompts by example index and opening. An opening is the observation that an environment's `reset` added.
OpenedPrompts = dict[tuple[int, Observation | None], EncodedExample]


@dataclass(frozen=True)
class Sampled:
    """This rank's samples, by example index. An example that trains only on its demonstration has no entry."""

    trajectories: dict[int, tuple[Trajectory, ...]] = field(default_factory=dict)
    replies: dict[int, Replies] = field(default_factory=dict)  # the same samples, decoded for graders
    opened: OpenedPrompts = field(default_factory=dict)  # the prompts that episodes started from


@dataclass(frozen=True)
class Sampling:
    """The sampling stage of one step."""

    models: Models
    engine: Engine
    weight_sync: WeightSync | None
    environments: Environments | None
    config: Config
    world: World

    def sample(self, batch: PromptBatch, prefill_reuse: PrefillReuse) -> Sampled:
        """Sample a group of completions or episodes for each of this rank's on-policy examples.

        Every rank must call this. With vLLM, it first sends the student's current weights to the servers.
        """
        if not self.config.routing_at(batch.step).needs_samples:
            return Sampled()
        example_indices = [index for index in batch.encoded if index not in batch.off_policy]
        rollout_engine = self.models.rollout_engine
        if self.weight_sync:
            self.weight_sync.send_weights()
            rollout_engine = self.weight_sync.engine

        # With vLLM, the local student samples only the few prompts that a request cannot express, so it is not worth
        # gathering all of its weights at once.
        gathers_all_weights = not self.weight_sync
        with self.models.student_outside_lockstep(self.engine, gathered=gathers_all_weights), self.world.sampling():
            if self.environments is None:
                return self._sample_completions(rollout_engine, batch, example_indices, prefill_reuse)
            # Tools have side effects, so only the first rank of a sequence-parallel group plays each episode.
            if self.world.sequence_group.rank > 0:
                return Sampled()
            with rollout_engine.backbone.without_sequence_parallelism():
                return self._play_episodes(rollout_engine, self.environments, batch, example_indices, prefill_reuse)

    def _sample_completions(
        self, engine: RolloutEngine, batch: PromptBatch, example_indices: Sequence[int], prefill_reuse: PrefillReuse
    ) -> Sampled:
        """Sample a group of single-turn completions for each of these examples, and decode them for the graders."""
        encoded_examples = [batch.encoded[index] for index in example_indices]
        prompts = [encoded.student for encoded in encoded_examples]
        seeds = [self._sample_seeds(batch, index) for index in example_indices]
        prefill = prefill_reuse.start(encoded_examples)
        groups = engine.sample(prompts, seeds, self.config.rollout, prefill)

        family = engine.backbone.family
        sampled = Sampled()
        for index, encoded, trajectories in zip(example_indices, encoded_examples, groups, strict=True):
            sampled.trajectories[index] = trajectories
            sampled.replies[index] = decode_replies(family, encoded.example.student, encoded.student, trajectories)
        return sampled

    def _play_episodes(
        self,
        engine: RolloutEngine,
        environments: Environments,
        batch: PromptBatch,
        example_indices: Sequence[int],
        prefill_reuse: PrefillReuse,
    ) -> Sampled:
        """Play a group of multi-turn episodes for each of these examples, and record the prompts they started from."""
        sampled = Sampled()

        def prompt_for(position: int, opening: Observation | None) -> Prompt:
            """Return the student's prompt for the example at `example_indices[position]`, with its opening added."""
            index = example_indices[position]
            encoded = batch.encoded[index]
            if opening:
                encoded = encode_example(self.models.families, with_opening(encoded.example, opening))
            sampled.opened[index, opening] = encoded
            return encoded.student

        settings = self.config.rollout
        examples = [batch.encoded[index].example for index in example_indices]
        seeds = [self._sample_seeds(batch, index) for index in example_indices]
        groups = begin_episodes(environments, engine.backbone.family, examples, seeds, prompt_for, settings)

        prefill = prefill_reuse.start(list(sampled.opened.values()))
        all_episodes = [episode for group in groups for episode in group]
        engine.play(all_episodes, settings, prefill)

        for index, episodes, trajectories in zip(example_indices, groups, finish_episodes(groups), strict=True):
            sampled.trajectories[index] = trajectories
            sampled.replies[index] = replies_of(episodes, trajectories)
        return sampled

    def _sample_seeds(self, batch: PromptBatch, example_index: int) -> list[int]:
        """Return a seed for each of an example's samples. The seeds do not depend on which rank samples it."""
        example_id = batch.examples[example_index].id
        # A row can be drawn more than once in a step, and each occurrence needs different seeds.
        occurrence = sum(earlier.id == example_id for earlier in batch.examples[:example_index])
        sample_numbers = range(self.config.rollout.samples_per_prompt)
        return [sample_seed(self.config.seed, batch.step, example_id, occurrence, number) for number in sample_numbers]
