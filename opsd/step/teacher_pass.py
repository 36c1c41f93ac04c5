"""A teacher's pass for the plug-ins that read its log-probabilities of whole samples."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from opsd.config import Config
from opsd.distributed import Engine, World
from opsd.objectives import TeacherOutput, loss_ids, teacher_logprobs, token_logprobs
from opsd.step.loaded_models import Models
from opsd.step.meter import StepMeter
from opsd.step.samples import Logprobs
from opsd.step.student_pass import StudentPass, StudentRequest, by_sample, micro_batches_of, sampling_temperatures
from opsd.teacher import score_each
from opsd.types import Group, MicroBatch, Target, TopK, filter_targets, targets_of


@dataclass(frozen=True)
class TeacherPass:
    """Every rank must enter it. It gives the log-probabilities that the loss will find in the teacher's target."""

    student_pass: StudentPass
    models: Models
    engine: Engine
    config: Config
    world: World
    meter: StepMeter

    @torch.no_grad()
    def run(self, groups: Sequence[Group], role: str) -> Logprobs:
        """Return the log-probabilities of the samples that `role` has a prompt for."""
        # A target over other ids, or with a stop class, is completed from the student's distribution.
        needs_student = not all(bridge.is_direct for bridge in self.models.bridges.values())
        student = self.models.student_at_own_pace(self.engine, gathered=False) if needs_student else nullcontext()
        teachers = self.models.all_teachers
        batches = micro_batches_of(groups, self.config)
        passes = score_each(teachers, batches, lambda *_: [role], partial(self.meter.phase, "teacher"))
        logprobs: Logprobs = {}
        with self.meter.phase("teacher"), student, self.world.sampling():
            for batch, states in zip(batches, passes, strict=True):
                for teacher_role, teacher in teachers.items():  # where rows choose a teacher, several answer
                    scored = filter_targets(batch, partial(states.has, teacher_role))
                    if not scored:
                        continue
                    output = states.of(teacher_role, targets_of(scored))
                    if teacher.bridge.is_direct:
                        logprobs |= self._direct_logprobs(scored, teacher_role, output)
                    else:
                        logprobs |= self._bridged_logprobs(scored, teacher_role, output)
        return self._completed_by_student(groups, role, logprobs)

    def _direct_logprobs(self, batch: MicroBatch, role: str, output: TeacherOutput) -> Logprobs:
        targets = _as_read_by(role, targets_of(batch))
        if isinstance(output, TopK):
            return by_sample(targets, output.logprobs[:, 0])
        temperatures = sampling_temperatures(targets, self.config)
        chunk_tokens = self.config.loss.chunk_size
        ids = loss_ids(targets)
        logprobs = token_logprobs(output.hidden, output.head, ids, temperatures, self.models.width, chunk_tokens)
        return by_sample(targets, logprobs)

    def _bridged_logprobs(self, batch: MicroBatch, role: str, output: TeacherOutput) -> Logprobs:
        """Run the student too, and read the log-probabilities off the target that the two give together."""
        parts = [
            target.trajectory.without_images.at_loss_ids(hidden)[target.teacher_span(role)]
            for target, hidden in self.student_pass.hidden_states(batch).items()
        ]
        head = self.models.student.network.head
        targets = _as_read_by(role, targets_of(batch))
        temperatures = sampling_temperatures(targets, self.config)
        chunk_tokens = self.config.loss.chunk_size
        ids = loss_ids(targets)
        logprobs = teacher_logprobs(torch.cat(parts), head, output, ids, temperatures, self.models.width, chunk_tokens)
        return by_sample(targets, logprobs)

    def _completed_by_student(self, groups: Sequence[Group], role: str, logprobs: Logprobs) -> Logprobs:
        """Give the tokens outside a teacher's span the student's own log-probabilities, which teach nothing."""
        if not any(settings.span for settings in self.config.all_teachers.values()):
            return logprobs
        targets = [target for target in targets_of(groups) if target.sample.index in logprobs]
        spans = {target.sample.index: target.spans[role] for target in targets if role in target.spans}
        request = StudentRequest(policy_logprobs=spans.keys())
        completed = self.student_pass.run(groups, request, is_interruptible=True).policy_logprobs
        for index, span in spans.items():
            completed[index][span] = logprobs[index]
        return logprobs | completed


def _as_read_by(role: str, targets: Sequence[Target]) -> list[Target]:
    """Cut each target's sample to the ids that a teacher reads of it."""
    return [
        replace(target, sample=replace(target.sample, ids=target.sample.ids[target.teacher_span(role)]))
        for target in targets
    ]
