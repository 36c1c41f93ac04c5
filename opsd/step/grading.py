"""The stage that grades a step's samples, and routes each of them to the objectives that train on it."""

from dataclasses import dataclass

from opsd.config import Config
from opsd.distributed import World
from opsd.method import Method
from opsd.models import Family, demonstration_ids
from opsd.objectives import route_samples
from opsd.plugins import STUDENT
from opsd.rewards import Grader
from opsd.step.prompt_loader import PromptBatch
from opsd.step.rollout_metrics import hint_citations
from opsd.step.sampling import Sampled
from opsd.types import FinishReason, Grades, Replies, Rollout, Routed, Trajectory


@dataclass(frozen=True)
class Grading:
    """The grading stage of one step."""

    grader: Grader
    family: Family  # the student's
    method: Method
    config: Config
    world: World

    def grade(self, batch: PromptBatch, sampled: Sampled) -> list[Rollout]:
        """Grade and route this rank's samples, and return the rollouts of all ranks in the batch's order.

        Every rank must call this.
        """
        # The ranks of a sequence-parallel group must train on the same tokens, so only the first of them grades.
        example_indices = list(batch.encoded) if self.world.sequence_group.rank == 0 else []
        with self.world.interruptible():
            local_rollouts = {index: self._grade_example(batch, index, sampled) for index in example_indices}
        rollouts = self.world.merge_dp(local_rollouts)
        return [rollouts[index] for index in range(len(batch.examples))]

    def _grade_example(self, batch: PromptBatch, example_index: int, sampled: Sampled) -> Rollout:
        """Grade one example's samples, choose their objectives, and add its demonstration if any objective needs it."""
        method = self.method
        example = batch.encoded[example_index].example
        trajectories = sampled.trajectories.get(example_index, ())
        replies = sampled.replies.get(example_index, Replies(texts=[], ids=[]))
        if trajectories:
            grades = self.grader.grade(example, replies, batch.step, method.needs_correct, method.needs_rewards)
        else:
            grades = Grades(correct=[], rewards={}, totals=[])

        routing = self.config.routing_at(batch.step)
        if example_index in batch.off_policy:
            routed = Routed(samples=[], demonstration=routing.off_policy_route, outcomes=[], advantages=[])
        else:
            routed = route_samples(len(trajectories), grades, routing, method.terms)
        demonstration = None
        if routed.demonstration:
            demonstration = Trajectory.unmasked(demonstration_ids(self.family, example), FinishReason.STOP_ID)

        # Episodes can start from different prompts. The logged lengths are those of the first episode's.
        first_opening = trajectories[0].opening if trajectories else None
        encoded = sampled.opened.get((example_index, first_opening), batch.encoded[example_index])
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
