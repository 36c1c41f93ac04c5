from contextlib import nullcontext

import torch

from opsd.teacher.micro_batches import TeacherOutputs, _ScoringJob
from opsd.teacher.served import ServedTeacher
from opsd.types import FinishReason, Target, TopK, Trajectory, Transcript


def test_a_served_teachers_rows_are_kept_only_where_the_mask_gives_a_loss():
    masked = Target(Trajectory((3, 4, 5), (False, True, True), FinishReason.LENGTH), sample=None)
    whole = Target(Trajectory.unmasked((6, 7), FinishReason.LENGTH), sample=None)
    ids = torch.tensor([[3], [4], [5], [6], [7]])
    states = TeacherOutputs({"teacher": ServedTeacher([], None, 8, None)}, [], nullcontext)
    transcripts = [Transcript(target.trajectory.ids, target.trajectory.loss_mask) for target in (masked, whole)]
    states.add("teacher", _ScoringJob([], [masked, whole], transcripts), TopK(ids, logprobs=-ids.float(), support=ids))

    kept = states.of("teacher", [whole, masked])
    assert kept.ids.flatten().tolist() == kept.support.flatten().tolist() == [6, 7, 4, 5]
    assert kept.logprobs.flatten().tolist() == [-6, -7, -4, -5]
