"""The stage that samples the student's trajectories."""

from dataclasses import dataclass

from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.rollout import sample_seed
from opsd.step.loaded_models import Models
from opsd.step.prefill_reuse import PrefillReuse
from opsd.step.prompt_loader import PromptBatch
from opsd.step.weight_sync import WeightSync
from opsd.types import Trajectory

Trajectories = dict[int, tuple[Trajectory, ...]]  # for this rank's examples, by their slot in the batch


@dataclass(frozen=True)
class Sampling:
    models: Models
    engine: Engine
    weight_sync: WeightSync | None
    config: Config
    world: World

    def sample(self, batch: PromptBatch, reuse: PrefillReuse) -> Trajectories:
        """Sample a group for each of this rank's examples. One that trains only on its demonstration gets none."""
        trajectories: Trajectories = dict.fromkeys(batch.encoded, ())
        if not self.config.routing_at(batch.step).needs_samples:
            return trajectories
        slots = [slot for slot in batch.encoded if slot not in batch.off_policy]
        examples = [batch.encoded[slot] for slot in slots]
        prompts = [example.student for example in examples]
        seeds = [self._seeds(batch, slot) for slot in slots]

        rollout_engine = self.models.rollout_engine
        if self.weight_sync:
            self.weight_sync.send_weights()
            rollout_engine = self.weight_sync.engine
        # With vLLM, the student itself reads only the few prompts that a request cannot express.
        with self.models.student_at_own_pace(self.engine, gathered=not self.weight_sync), self.world.sampling():
            groups = rollout_engine.sample(prompts, seeds, self.config.rollout, reuse.start(examples))
        return trajectories | dict(zip(slots, groups, strict=True))

    def _seeds(self, batch: PromptBatch, slot: int) -> list[int]:
        identifier = batch.examples[slot].id
        repeat = sum(earlier.id == identifier for earlier in batch.examples[:slot])
        indices = range(self.config.rollout.samples_per_prompt)
        return [sample_seed(self.config.seed, batch.step, identifier, repeat, index) for index in indices]
