"""A local teacher, which scores the student's completions with a forward pass in this process."""

import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opsd.alignment import SAME_IDS, Bridge, LocalScores
from opsd.batching import pack
from opsd.models import Backbone, Head, HostCache, PackedBackbone
from opsd.teacher.prefix_cache import cached_prefixes
from opsd.types import Alignment, Completion, Prompt, Transcript


@dataclass(frozen=True)
class TeacherInput:
    """A teacher's prompt, and the completions that the teacher scores after it."""

    prompt: Prompt
    completions: Sequence[Completion | Transcript]
    student_top_k: Sequence[Tensor] | None = None  # [tokens, k] for each completion: ids for a served teacher to score

    @property
    def tokens(self) -> int:
        """The total length of the prompt and its completions."""
        return len(self.prompt) + sum(len(completion) for completion in self.completions)


def align_top_k_to_teacher(top_ids: Tensor, student: Transcript, teacher: Transcript) -> Tensor:
    """Rearrange the student's top-k ids so that their rows line up with the teacher's transcript of the same sample.

    The transcripts can differ in the lengths of their observations, or because the teacher scores only a span. Only the
    rows of sampled ids are ever used, so all other rows are filled with a copy of the first.

    Args:
        top_ids: [student's transcript, k].
        student: The student's transcript, whose loss mask marks the ids that the teacher scores.
        teacher: The teacher's transcript.

    Returns:
        [teacher's transcript, k].
    """
    if student.loss_mask == teacher.loss_mask:
        return top_ids
    aligned_ids = top_ids[:1].repeat(len(teacher), 1)
    aligned_ids[teacher.loss_positions] = student.at_loss_ids(top_ids)
    return aligned_ids


@dataclass(frozen=True)
class Teacher:
    """A teacher that runs in this process. It returns last hidden states, from which the loss computes its logits.

    Attributes:
        backbone: The model without its LM head.
        head: The LM head. It is on the student's device, so that only hidden states cross devices, and never logits.
        prefixes: The KV cache of image prefixes in host memory, if the teacher has one.
        token_budget: The most tokens in one forward pass. It is set for a teacher whose prompts were not yet known when
            the micro-batches were planned.
        lock: Guards the weights, which other teachers may share.
        bridge: The mapping from the student's token ids to this teacher's.
    """

    backbone: Backbone
    head: Head
    prefixes: HostCache | None = None
    token_budget: int | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    bridge: Bridge = SAME_IDS

    def score(self, inputs: Sequence[TeacherInput]) -> Tensor:
        """Return the hidden states that predict each completion token, as [tokens, hidden] on the student's device."""
        return self._compute_hidden_states(inputs).to(self.head.weight.device)

    def score_batches(self, batches: Sequence[Sequence[TeacherInput]]) -> Generator[Tensor | None, None, None]:
        """Yield the result of `score` for each batch of inputs, or None for an empty batch.

        A teacher on a separate device scores the next batch in a background thread while the caller trains on this one.
        """
        if not self.works_ahead:
            for inputs in batches:
                yield self.score(inputs) if inputs else None
            return

        with ThreadPoolExecutor(1) as pool:
            # This generator is lazy: each `next` submits one more batch.
            futures = (pool.submit(self._compute_hidden_states, inputs) if inputs else None for inputs in batches)
            future = next(futures, None)
            for _ in batches:
                # The copy is queued before the next batch starts, or it would wait for that batch's kernels.
                hidden = future.result().to(self.head.weight.device) if future else None
                future = next(futures, None)
                yield hidden

    def join_scores(self, parts: Sequence[Any], transcripts: Sequence[Transcript]) -> LocalScores:
        """Concatenate several completions' hidden states into the `LocalScores` that the loss uses.

        Args:
            parts: [loss ids, hidden] for each completion.
            transcripts: This teacher's transcript of each completion.
        """
        alignments = [transcript.alignment for transcript in transcripts if transcript.alignment is not None]
        alignment = Alignment.joined(alignments) if alignments else None
        return LocalScores(torch.cat(list(parts)), self.head, self.bridge, alignment)

    def loss_width(self, student_width: int) -> int:
        """Return how many of the student's `student_width` logits have a target under this teacher."""
        return self.bridge.width(student_width, len(self.head.weight))

    @property
    def works_ahead(self) -> bool:
        """Whether the teacher can run at the same time as the student, because it is on another device.

        It cannot under sequence parallelism, where all ranks must order the two models' collective calls alike.
        """
        is_on_other_device = self.backbone.device != self.head.weight.device
        return is_on_other_device and self.backbone.sequence_group.size == 1

    @torch.no_grad()
    def _compute_hidden_states(self, inputs: Sequence[TeacherInput]) -> Tensor:
        """Return [completion tokens, hidden] on the teacher's device, in as many forward passes as its budget needs."""
        with self.lock:
            return torch.cat([self._run_forward_pass(batch) for batch in self._split_by_token_budget(inputs)])

    def _split_by_token_budget(self, inputs: Sequence[TeacherInput]) -> Iterator[list[TeacherInput]]:
        """Yield consecutive batches of the inputs that each fit `token_budget`. An oversized input is yielded alone."""
        batch: list[TeacherInput] = []
        batch_tokens = 0
        for teacher_input in inputs:
            if batch and self.token_budget and batch_tokens + teacher_input.tokens > self.token_budget:
                yield batch
                batch = []
                batch_tokens = 0
            batch.append(teacher_input)
            batch_tokens += teacher_input.tokens
        yield batch

    def _run_forward_pass(self, inputs: Sequence[TeacherInput]) -> Tensor:
        """Run one forward pass over the packed inputs, starting from cached image prefixes if there are any."""
        prefix_cache = None
        if self.prefixes and isinstance(self.backbone, PackedBackbone):
            prompts = [teacher_input.prompt for teacher_input in inputs]
            prefix_cache = cached_prefixes(prompts, self.backbone, self.prefixes)
        entries = [(teacher_input.prompt, teacher_input.completions) for teacher_input in inputs]
        return self.backbone(packed=pack(entries, prefix_cache))  # [completion tokens, hidden]
