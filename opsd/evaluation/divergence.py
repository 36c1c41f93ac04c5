"""Measurement of the divergence between the student and a teacher over given replies."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsd.alignment import NO_TOKENS
from opsd.batching import pack
from opsd.config import LossSettings, TeacherSettings
from opsd.distributed import World
from opsd.episodes import encode_trajectory, with_opening
from opsd.errors import UserError, blame
from opsd.evaluation.accuracy import EVAL_BATCH_SIZE, GradedReply
from opsd.models import Backbone, Family, encode_views, server_would_encode_differently
from opsd.objectives import likeliest_ids, token_divergences, token_logprobs
from opsd.teacher import (
    ServedTeacher,
    SpanFinder,
    Teacher,
    TeacherInput,
    align_top_k_to_teacher,
    cut_to_span,
    masked_to_span,
)
from opsd.types import Completion, Example, FinishReason, Prompt, TopK, Trajectory, Transcript

log = logging.getLogger(__name__)


class _EncodedReply(NamedTuple):
    """One reply, encoded for both the student and its teacher, with each model's prompt."""

    number: int  # of its example
    student: Prompt
    teacher: Prompt
    student_transcript: Transcript
    teacher_transcript: Transcript

    @property
    def tokens(self) -> int:
        """The length of prompt and reply together, for whichever model has the longer sequence."""
        student_length = len(self.student) + len(self.student_transcript)
        teacher_length = len(self.teacher) + len(self.teacher_transcript)
        return max(student_length, teacher_length)


@dataclass(frozen=True)
class DivergenceMeter:
    """A meter for the student's divergence from its teachers on given replies, without gradient.

    Every rank must make the same calls, but the ranks may run different numbers of forward passes within one.
    """

    student: Backbone
    family: Family  # that writes the student's prompts
    teachers: Mapping[str, Teacher | ServedTeacher]  # by role
    width: int  # the number of logits compared, which is that of the narrowest LM head
    settings: LossSettings  # which define the divergence
    token_budget: int  # of one forward pass
    world: World
    teacher_settings: Mapping[str, TeacherSettings] = field(default_factory=dict)  # by role, for their spans

    def with_divergences(
        self, replies: Sequence[GradedReply], example_at: Callable[[int], Example]
    ) -> list[GradedReply]:
        """Return the student's replies with `divergence` filled in, for each one that its teacher can score."""
        means = self.measure(example_at, [reply.episode or reply.ids for reply in replies])
        if not means and all(reply.score is None for reply in replies):
            raise UserError("No teacher could score any held-out reply, and no row has an answer.")
        return [replace(reply, divergence=means.get(number)) for number, reply in enumerate(replies)]

    @torch.no_grad()
    def measure(
        self, example_at: Callable[[int], Example], replies: Sequence[Completion | Trajectory]
    ) -> dict[int, float]:
        """Return each reply's mean divergence per token between its example's teacher and the student, by index.

        The ranks divide the work, and all get the whole result. A reply is left out if its teacher is not among
        `teachers`, or, with a warning, if that teacher cannot score it.
        """
        numbers = self.world.shard(range(len(replies)))
        means: dict[int, float] = {}
        unscored_origins = []
        with self.world.sampling():
            for start in range(0, len(numbers), EVAL_BATCH_SIZE):
                examples = {number: example_at(number) for number in numbers[start : start + EVAL_BATCH_SIZE]}
                for role, teacher in self.teachers.items():
                    encoded_replies = []
                    for number, example in examples.items():
                        if example.teacher_role != role:
                            continue
                        encoded = self._encode_reply(teacher, number, example, replies[number])
                        if encoded is None:
                            unscored_origins.append(example.origin)
                        else:
                            encoded_replies.append(encoded)
                    for batch in _split_into_batches(encoded_replies, self.token_budget):
                        means |= self._measure_batch(teacher, batch)
                    if isinstance(teacher, Teacher):
                        teacher.backbone.release_images()
                self.student.release_images()
        origins_by_rank = self.world.all_gather_dp(unscored_origins)
        _warn_of_unscored([origin for origins in origins_by_rank for origin in origins])
        return self.world.merge_dp(means)

    def _encode_reply(
        self, teacher: Teacher | ServedTeacher, number: int, example: Example, reply: Completion | Trajectory
    ) -> _EncodedReply | None:
        """Encode a reply and its prompts for both models, or return None if the teacher cannot score it.

        That is so if the teacher's server cannot take the media, if the reply lacks the span that the teacher is
        limited to, or if it does not fit the teacher's context.
        """
        if not isinstance(reply, Trajectory):
            reply = Trajectory.unmasked(reply, FinishReason.STOP_ID)
        example = with_opening(example, reply.opening)
        if isinstance(teacher, ServedTeacher):
            family = teacher.family
            context_length = teacher.context_length
            if server_would_encode_differently(family, example.teacher):
                return None
        else:
            family = teacher.backbone.family
            context_length = family.context_length

        with blame(example.origin):
            student_prompt, teacher_prompt = encode_views([(self.family, example.student), (family, example.teacher)])
            role = str(example.teacher_role)
            spans = SpanFinder(self.teacher_settings, self.family).find([role], student_prompt, reply.loss_ids)
            span = spans.get(role)
            if span == NO_TOKENS:
                return None
            student_transcript = masked_to_span(encode_trajectory(self.family, example.student, reply), span)
            teacher_transcript = encode_trajectory(family, example.teacher, cut_to_span(reply, span), teacher.bridge)
        if isinstance(teacher, ServedTeacher) and not teacher.can_score(teacher_transcript):
            return None

        student_prompt = replace(student_prompt, origin=example.origin)
        teacher_prompt = replace(teacher_prompt, origin=example.origin)
        if len(teacher_prompt) + len(teacher_transcript) > context_length:
            return None
        return _EncodedReply(number, student_prompt, teacher_prompt, student_transcript, teacher_transcript)

    def _measure_batch(self, teacher: Teacher | ServedTeacher, batch: Sequence[_EncodedReply]) -> dict[int, float]:
        """Run both models on a batch of replies, and return each reply's mean divergence by its example's number."""
        head = self.student.head
        joined = _concatenate([reply.student_transcript for reply in batch])
        # [tokens, hidden], where the tokens include an episode's observations
        all_hidden = self.student(packed=pack([(reply.student, [reply.student_transcript]) for reply in batch]))
        hidden = joined.at_loss_ids(all_hidden)  # [sampled tokens, hidden]
        ids = joined.at_loss_ids(torch.tensor(joined.ids))  # [sampled tokens]

        inputs = [TeacherInput(reply.teacher, [reply.teacher_transcript]) for reply in batch]
        outputs: Tensor | TopK
        if isinstance(teacher, ServedTeacher):
            outputs = teacher.score(self._with_student_top_k(inputs, all_hidden, batch))
        else:
            # Held-out images would push those of training out of the teacher's prefix cache.
            outputs = replace(teacher, prefixes=None).score(inputs)
        transcripts = [reply.teacher_transcript for reply in batch]
        parts: Sequence[Any] = outputs.split([len(transcript) for transcript in transcripts])
        sampled_outputs = [transcript.at_loss_ids(part) for transcript, part in zip(transcripts, parts, strict=True)]

        if isinstance(teacher, ServedTeacher) and teacher.bridge.translation:
            student_logprobs = self._student_logprobs(hidden, ids, teacher.bridge.stop_class)
            divergences = teacher.score_aligned_spans(sampled_outputs, transcripts).divergences(student_logprobs)
        else:
            scores = teacher.join_scores(sampled_outputs, transcripts)
            divergences = token_divergences(hidden, head, scores, ids, self.width, self.settings)  # [sampled tokens]

        lengths = [sum(reply.student_transcript.loss_mask) for reply in batch]
        means = {}
        for reply, reply_divergences in zip(batch, divergences.split(lengths), strict=True):
            mean = reply_divergences.mean().item()
            if not math.isfinite(mean):
                raise UserError(
                    f"{reply.student.origin}: the models' divergence on this prompt is not finite. Check their "
                    "weights, or lower train.learning_rate and start again in another output_dir."
                )
            means[reply.number] = mean
        return means

    def _student_logprobs(self, hidden: Tensor, ids: Tensor, stop_class: Sequence[int]) -> Tensor:
        """Return the student's logprob [tokens] of each of `ids` [tokens], given its `hidden` states [tokens, hidden].

        The stop tokens in `stop_class` count as one token, so each of them gets the log of their summed probability.
        """

        def logprobs_of(states: Tensor, target_ids: Tensor) -> Tensor:
            """Return the logprobs [n] of `target_ids` [n] at temperature 1, given `states` [n, hidden]."""
            temperatures = torch.ones(len(target_ids))
            chunk_size = self.settings.chunk_size
            return token_logprobs(states, self.student.head, target_ids, temperatures, self.width, chunk_size)

        logprobs = logprobs_of(hidden, ids)
        stop_ids = torch.tensor([token for token in stop_class if token < self.width], dtype=torch.long)
        stop_positions = torch.isin(ids, stop_ids).nonzero()[:, 0].tolist()
        if stop_positions:
            count = len(stop_positions)
            states = hidden[stop_positions].repeat_interleave(len(stop_ids), dim=0)  # [count * stop ids, hidden]
            stop_logprobs = logprobs_of(states, stop_ids.repeat(count)).view(count, -1)  # [count, stop ids]
            logprobs[stop_positions] = stop_logprobs.logsumexp(-1)
        return logprobs

    def _with_student_top_k(
        self, inputs: list[TeacherInput], hidden: Tensor, batch: Sequence[_EncodedReply]
    ) -> list[TeacherInput]:
        """Add the student's top-k ids to a served teacher's inputs, if the divergence is taken over those ids.

        `hidden` [tokens, hidden] has the student's hidden states for all of the batch's replies, end to end.
        """
        settings = self.settings
        if not settings.top_k or settings.top_k_by != "student":
            return inputs
        top_ids = likeliest_ids(hidden, self.student.head, settings.top_k, self.width, settings.chunk_size)
        top_ids_by_reply = top_ids.split([len(reply.student_transcript) for reply in batch])  # each [tokens, k]
        completed_inputs = []
        for teacher_input, reply, ids in zip(inputs, batch, top_ids_by_reply, strict=True):
            aligned_ids = align_top_k_to_teacher(ids, reply.student_transcript, reply.teacher_transcript)
            completed_inputs.append(replace(teacher_input, student_top_k=[aligned_ids]))
        return completed_inputs


def _concatenate(transcripts: Sequence[Transcript]) -> Transcript:
    """Join the ids and loss masks of several transcripts, so that one call can select all of their sampled tokens."""
    ids = tuple(chain.from_iterable(transcript.ids for transcript in transcripts))
    loss_mask = tuple(chain.from_iterable(transcript.loss_mask for transcript in transcripts))
    return Transcript(ids, loss_mask)


def _split_into_batches(replies: Sequence[_EncodedReply], budget: int) -> Iterator[list[_EncodedReply]]:
    """Yield consecutive replies in batches of at most `budget` tokens. A reply that is over the budget goes alone.

    The order is kept, since neighbours often share an image.
    """
    batch: list[_EncodedReply] = []
    for reply in replies:
        if batch and sum(member.tokens for member in batch) + reply.tokens > budget:
            yield batch
            batch = []
        batch.append(reply)
    if batch:
        yield batch


def _warn_of_unscored(origins: Sequence[str]) -> None:
    """Warn that the divergence leaves out the examples at `origins` (file and line), if there are any."""
    if origins:
        log.warning(
            f"The divergence leaves out {len(origins)} held-out example(s), first {origins[0]}. Their teacher's server "
            "cannot take their media, or their replies lack its span, or are past its context length or its "
            "--max-model-len."
        )
