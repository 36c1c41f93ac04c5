"""The loss and its gradient, computed from hidden states without ever holding all tokens' logits.

For one chunk of tokens at a time, it applies the LM heads, calls the objectives, and backpropagates through the
student's head by hand. No logits are kept for the backward pass, so memory does not grow with the number of tokens.
`sizes.py` explains the chunks, and the blocks and pieces that they are divided into.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opsd.models import Head
from opsd.objectives.logits import LogitsMaker, as_operand, linear_float32
from opsd.objectives.loss import BlockGradients, Loss, StudentBlock
from opsd.objectives.sizes import chunk_tokens, slices
from opsd.objectives.targets import LossSpan
from opsd.objectives.teacher_logits import TeacherLogits
from opsd.objectives.token_stats import TokenStats
from opsd.plugins import STUDENT, TEACHER


def token_loss(hidden: Tensor, head: Head, spans: Sequence[LossSpan], loss: Loss) -> tuple[Tensor, TokenStats]:
    """Compute a micro-batch's weighted loss from the student's hidden states, a chunk of tokens at a time.

    The gradients with respect to `hidden` and the head are computed here too. `backward` only hands them to autograd.

    Args:
        hidden: [tokens, hidden], the student's last hidden states for the tokens of all `spans`, in order.
        head: The student's LM head.
        spans: The tokens, in runs that have the same objectives and teachers.
        loss: The objectives and their settings.

    Returns:
        The scalar loss, and each token's losses and metrics.
    """
    stats = TokenStats.zeros(len(hidden), loss.terms, hidden.device, explained=loss.explained_groups > 0)
    with torch.no_grad():
        hidden_gradient = torch.empty_like(hidden)
        head_gradient = _HeadGradient(head, loss.width)
        _process_chunks(hidden, head, spans, loss, stats, hidden_gradient, head_gradient)
        gradients = [hidden_gradient, *head_gradient.in_head_dtype()]
    stats.checks.settle()
    total_loss = _PrecomputedGradients.apply(hidden, head.weight, head.bias, stats, gradients)
    return total_loss, stats


class _HeadGradient:
    """A float32 accumulator for the gradients of an LM head's weight and bias, if they are trainable."""

    def __init__(self, head: Head, width: int) -> None:
        self._head = head
        self._width = width
        self._weight_gradient: Tensor | None = None  # allocated by the first `add`
        self._bias_gradient = None
        if head.bias is not None and head.bias.requires_grad:
            self._bias_gradient = torch.zeros_like(head.bias, dtype=torch.float32)

    def add(self, logits_gradient: Tensor, hidden: Tensor) -> None:
        """Add one chunk's contribution to the gradients of the head's weight and bias.

        Args:
            logits_gradient: [tokens, padded vocab], the loss's gradient with respect to `hidden @ weight.T`.
            hidden: [tokens, hidden], the head's input.
        """
        if self._bias_gradient is not None:
            self._bias_gradient[: self._width] += logits_gradient[:, : self._width].sum(0, dtype=torch.float32)
        if not self._head.weight.requires_grad:
            return

        padded_width = logits_gradient.shape[1]
        is_first_chunk = self._weight_gradient is None
        if self._weight_gradient is None:
            row_count = max(len(self._head.weight), padded_width)
            self._weight_gradient = hidden.new_empty(row_count, hidden.shape[1], dtype=torch.float32)
            self._weight_gradient[padded_width:].zero_()

        total = self._weight_gradient[:padded_width]  # [padded vocab, hidden]
        # With a beta of 0, `addmm` overwrites the uninitialized memory, which saves clearing it.
        beta = 0 if is_first_chunk else 1
        if logits_gradient.dtype == torch.float32:
            total.addmm_(logits_gradient.T, hidden, beta=beta)
        else:
            torch.addmm(total, logits_gradient.T, hidden, out_dtype=torch.float32, beta=beta, out=total)

    def in_head_dtype(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the weight and the bias, cast to the head's dtype. A frozen one's is None."""
        weight = self._head.weight
        weight_gradient = None
        if self._weight_gradient is not None:
            weight_gradient = self._weight_gradient[: len(weight)].to(weight.dtype)
        elif weight.requires_grad:  # a rank without tokens must still take part in the gradient's reduction
            weight_gradient = torch.zeros_like(weight)
        bias_gradient = None if self._bias_gradient is None else self._bias_gradient.to(weight.dtype)
        return weight_gradient, bias_gradient


def _process_chunks(
    hidden: Tensor,
    head: Head,
    spans: Sequence[LossSpan],
    loss: Loss,
    stats: TokenStats,
    hidden_gradient: Tensor,
    head_gradient: _HeadGradient,
) -> None:
    """Evaluate the loss on each chunk of tokens, and fill in `stats`, `hidden_gradient` and `head_gradient`.

    All logits are freed when this returns, which makes room for casting the head's gradient.
    """
    longest_span = max((len(span) for span in spans), default=0)
    requested_size = min(loss.config.loss.chunk_size, longest_span)
    if not requested_size:
        return
    maker = LogitsMaker(loss.width, requested_size, hidden.device)
    teachers = TeacherLogits(maker)
    chunk_size = chunk_tokens(requested_size, maker.padded_width)

    # One [chunk size, padded vocab] buffer takes every chunk's gradient with respect to the logits.
    if hidden.is_cpu and chunk_size == maker.block_size:
        # Each piece's gradient overwrites its logits, while they are still in the CPU's cache.
        gradient_buffer = maker.cpu_buffer(STUDENT)
    else:
        gradient_buffer = maker.padded_weight(head).new_empty(chunk_size, maker.padded_width)

    device_spans = [span.to(hidden.device) for span in spans]
    for chunk, span in _split_into_chunks(device_spans, chunk_size):
        chunk_hidden = as_operand(hidden[chunk])
        chunk_stats = stats[chunk]
        logits_gradient = gradient_buffer[: len(span)]

        block_results = []
        for block in slices(0, len(span), maker.block_size):
            student = StudentBlock(chunk_hidden[block], maker.logits(STUDENT, chunk_hidden[block], head))
            result = _process_block(
                student, head, span[block], loss, teachers, chunk_stats[block], logits_gradient[block]
            )
            block_results.append((block, result))

        hidden_gradient[chunk] = _backpropagate_chunk(
            chunk_hidden, logits_gradient, block_results, maker, head, head_gradient
        )


def _split_into_chunks(spans: Sequence[LossSpan], chunk_size: int) -> Iterator[tuple[slice, LossSpan]]:
    """Cut each span into chunks, and yield each chunk's slice of all the spans' tokens with its part of the span."""
    span_start = 0
    for span in spans:
        for tokens in slices(0, len(span), chunk_size):
            yield slice(span_start + tokens.start, span_start + tokens.stop), span[tokens]
        span_start += len(span)


def _process_block(
    student: StudentBlock,
    head: Head,
    span: LossSpan,
    loss: Loss,
    teachers: TeacherLogits,
    stats: TokenStats,
    gradient: Tensor,
) -> BlockGradients:
    """Evaluate the objectives on one block of tokens, and fill in its `stats` and its `gradient`.

    `gradient` is [tokens, padded vocab], and gets the loss's gradient with respect to the head's matrix product, before
    any scaling or soft-capping of the logits. A teacher's logits are computed only if something asks for them.
    """
    # This comes first, since the gradient may overwrite the logits.
    logit_slopes = head.slopes(student.logits)

    @cache
    def teacher_logits(role: str) -> Tensor:
        teacher_block = teachers.compute(role, span.teacher(role), student.logits, span.ids)
        if role == TEACHER and span.scored:
            for name, values in teacher_block.metrics.items():
                stats.add_to_mean(name, values)
        return teacher_block.logits

    gradient = gradient[:, : loss.width]
    block_gradients = loss.write_gradient(student, teacher_logits, span, stats, gradient)
    if logit_slopes is not None:
        gradient.mul_(logit_slopes)
    return block_gradients


def _backpropagate_chunk(
    hidden: Tensor,
    logits_gradient: Tensor,
    block_results: Sequence[tuple[slice, BlockGradients]],
    maker: LogitsMaker,
    head: Head,
    head_gradient: _HeadGradient,
) -> Tensor:
    """Backpropagate one chunk's gradient through the LM head, and add the head's own part to `head_gradient`.

    Args:
        hidden: [tokens, hidden], the head's input.
        logits_gradient: [tokens, padded vocab], the gradient with respect to `hidden @ weight.T`.
        block_results: Each block's slice of the chunk, with the gradients of any objectives that use `hidden` directly.
        maker: Provides the head's padded weight.
        head: The student's LM head.
        head_gradient: The accumulator of the head's gradient.

    Returns:
        [tokens, hidden] in float32, the loss's gradient with respect to `hidden`.
    """
    # If the objectives use only the hidden states, both of the head's backward products can be skipped.
    if any(result.has_logits_gradient for _, result in block_results):
        logits_gradient[:, maker.width :].zero_()  # the padding
        hidden_gradient = linear_float32(logits_gradient, maker.padded_weight(head).T)
        head_gradient.add(logits_gradient, hidden)
    else:
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)

    for block, result in block_results:
        for tokens, direct_gradient in result.hidden_gradients:
            hidden_gradient[block][tokens] += direct_gradient
    return hidden_gradient


class _PrecomputedGradients(torch.autograd.Function):
    """An autograd node that connects the loss to the hidden states and the LM head, using precomputed gradients."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, stats: TokenStats, gradients: list[Tensor | None]
    ) -> Tensor:
        """Return the sum of the weighted token losses, and keep the `gradients` of `hidden`, `weight` and `bias`."""
        ctx.gradients = gradients
        token_losses = torch.stack(list(stats.losses.values()))  # [objectives, tokens]
        return token_losses.sum().float()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the precomputed gradients, multiplied by the incoming gradient of the loss."""
        # The head's gradient is the largest tensor of a step, so it is scaled in place and `ctx` lets go of it.
        gradients = ctx.gradients
        del ctx.gradients
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(output_gradients[0])
        return (*gradients, None, None)
