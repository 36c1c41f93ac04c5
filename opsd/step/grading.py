"""The stage that grades a step's trajectories, and routes each to its objectives."""

from dataclasses import dataclass

from opsd.config import Config
from opsd.distributed import World
from opsd.method import Method
from opsd.models import Family, demonstration_ids
from opsd.objectives import route
from opsd.plugins import STUDENT
from opsd.rewards import Grader
from opsd.step.prompt_loader import PromptBatch
from opsd.step.rollout_metrics import hint_citations
from opsd.step.sampling import Sampled
from opsd.types import FinishReason, Grades, Replies, Rollout, Routed, Trajectory


@dataclass(frozen=True)
class Grading:
    grader: Grader
    family: Family  # the student's
    method: Method
    config: Config
    world: World

    def grade(self, batch: PromptBatch, sampled: Sampled) -> list[Rollout]:
        """Grade and route this rank's samples, and return those of all ranks in the batch's order."""
        # The ranks of a sequence group must train on the same tokens, so only the first of them grades.
        slots = list(batch.encoded) if self.world.sequence_group.rank == 0 else []
        with self.world.interruptible():
            local_rollouts = {slot: self._rollout(batch, slot, sampled) for slot in slots}
        rollouts = self.world.merge_dp(local_rollouts)
        return [rollouts[slot] for slot in range(len(batch.examples))]

    def _rollout(self, batch: PromptBatch, slot: int, sampled: Sampled) -> Rollout:
        example = batch.encoded[slot].example
        trajectories = sampled.trajectories.get(slot, ())
        first_opening = trajectories[0].opening if trajectories else None
        encoded = sampled.opened.get((slot, first_opening), batch.encoded[slot])
        method = self.method
        replies = sampled.replies.get(slot, Replies([], []))
        grades = Grades([], {}, [])
        if trajectories:
            grades = self.grader.grade(example, replies, batch.step, method.needs_correct, method.needs_rewards)

        routing = self.config.routing_at(batch.step)
        if slot in batch.off_policy:
            routed = Routed(samples=[], demonstration=routing.off_policy_route, outcomes=[], advantages=[])
        else:
            routed = route(len(trajectories), grades, routing, method.terms)
        demonstration = None
        if routed.demonstration:
            demonstration = Trajectory.unmasked(demonstration_ids(self.family, example), FinishReason.STOP_ID)

        return Rollout(
            id=example.id,
            source=example.source,
            prompt_tokens=len(encoded.student),
            teacher_tokens=len(encoded.prompts[example.teacher_role or STUDENT]),
            trajectories=trajectories,
            demonstration=demonstration,
            texts=list(replies.texts),
            cites_hint=hint_citations(example.student, replies),
            grades=grades,
            routed=routed,
        )
