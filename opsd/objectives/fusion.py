"""The divergences compiled by `torch.compile`, which fuses some thirty element-wise sweeps over the logits into a few.

Before a compiled function is used, it is compared with the plain one on random logits that have the same memory layout
as the real ones. If it fails or differs, the run warns and continues with the plain functions.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Compiler, mark_rows_dynamic
from opsd.objectives.divergence import divergence
from opsd.objectives.sizes import divergence_piece_tokens, piece_tokens, slices
from opsd.objectives.variants import Variant, variant_divergence

KernelOutputs = dict[str, Tensor]  # [tokens] for `loss`, and for each of the divergence's metrics
Kernel = Callable[..., KernelOutputs]

# Inductor tunes for the first length that it sees. With fewer than two rows for each multiprocessor of a GPU, it would
# split every sum over the vocabulary into two kernels.
_TRIAL_TOKENS = 320
_TOLERANCE = 4e-3  # the rounding error of a bfloat16 gradient


class DivergenceKernels:
    """A run's cache of compiled divergences. Each is compiled on first use, once for any number of tokens."""

    def __init__(self) -> None:
        self._compiler = Compiler("The loss goes on unfused (loss.compile)")
        self._kernels: dict[Hashable, Kernel] = {}  # by the settings and tensor layouts that they were compiled for

    @property
    def is_in_use(self) -> bool:
        """Whether at least one function has been compiled, and none has failed its trial."""
        return bool(self._kernels) and not self._compiler.has_failed

    @torch.no_grad()
    def divergence(
        self,
        student: Tensor,
        teacher: Tensor,
        beta: float,
        temperature: float,
        settings: LossSettings,
        weights: Tensor | None = None,
        gradient: Tensor | None = None,
    ) -> KernelOutputs:
        """Compute each token's generalized Jensen-Shannon divergence and metrics, with a compiled kernel if possible.

        Args:
            student: [tokens, vocab], the student's logits.
            teacher: [tokens, vocab], the teacher's logits.
            beta: 0 for the forward KL, 1 for the reverse KL, or the teacher's weight in the mixture between them.
            temperature: Divides both models' logits.
            settings: The loss's settings, which decide whether to compile.
            weights: [tokens], each token's weight in the loss, or None if no gradient is wanted.
            gradient: [tokens, vocab], overwritten with the weighted loss's gradient with respect to `student`. It may
                be the same memory as `student`.

        Returns:
            [tokens] for `loss`, and for each name in `DIVERGENCE_METRICS`.
        """
        function = partial(_weighted_divergence, beta=beta, temperature=temperature)
        plain_kernel = partial(_run_in_pieces, function)
        if not self._should_compile(student, settings):
            return plain_kernel(student, teacher, weights, gradient)

        if gradient is not None and gradient.data_ptr() == student.data_ptr():
            student = student.clone()  # the inputs of a compiled function must not overlap
        # Without `detach`, Dynamo would guard on the length of the tensor that a view was sliced from.
        inputs = [None if tensor is None else tensor.detach() for tensor in (student, teacher, weights, gradient)]

        layouts = [_layout_key(tensor) for tensor in inputs]
        key = (beta, temperature, *layouts)
        if key not in self._kernels:
            self._kernels[key] = self._compiler.compile(function)
            self._verify_divergence(self._kernels[key], plain_kernel, inputs, _trial_tokens(settings))
        if self._compiler.has_failed:
            return plain_kernel(student, teacher, weights, gradient)
        return _call_with_dynamic_length(self._kernels[key], *inputs)

    def variant(self, student: Tensor, teacher: Tensor, support: Tensor | None, settings: LossSettings) -> Tensor:
        """Compute each token's clipped or top-k divergence, with a compiled kernel if possible.

        Args:
            student: [tokens, vocab], the student's logits.
            teacher: [tokens, vocab], the teacher's logits.
            support: [tokens, candidates], the ids to take the top k from, or None for the whole vocabulary.
            settings: The loss's settings.

        Returns:
            [tokens], which autograd can differentiate with respect to `student`.
        """
        variant = Variant.of(settings)
        function = partial(_variant_kernel, variant=variant)
        if not self._should_compile(student, settings):
            return function(student, teacher, support)["loss"]

        needs_gradient = student.requires_grad and torch.is_grad_enabled()
        inputs = [student if needs_gradient else student.detach(), teacher.detach()]
        if support is not None:
            inputs.append(support.detach())

        layouts = [_layout_key(tensor) for tensor in inputs]
        key = (variant, needs_gradient, *layouts)
        if key not in self._kernels:
            self._kernels[key] = self._compiler.compile(function)
            # The plain function is meant for one piece at a time, and a dynamic length needs at least two tokens.
            piece_size = max(2, piece_tokens(student.shape[1], student.device))
            self._verify_variant(self._kernels[key], function, inputs, min(_trial_tokens(settings), piece_size))
        if self._compiler.has_failed:
            return function(*inputs)["loss"]
        return _call_with_dynamic_length(self._kernels[key], *inputs)["loss"]

    def _should_compile(self, logits: Tensor, settings: LossSettings) -> bool:
        """Return whether to use a compiled kernel for these logits.

        Under `loss.compile: auto` only a GPU does. A CPU gains little, since it works on pieces that stay in its cache.
        """
        is_enabled = logits.is_cuda if settings.compile == "auto" else settings.compile
        # Dynamo would compile again for a single token.
        return is_enabled and len(logits) > 1 and not self._compiler.has_failed

    def _verify_divergence(self, compiled: Kernel, plain: Kernel, inputs: list[Tensor | None], tokens: int) -> None:
        """Compare a compiled divergence with the plain one on `tokens` random rows that are laid out like `inputs`.

        A mismatch sets the compiler's `has_failed`.
        """
        real_student, real_teacher, real_weights, real_gradient = inputs
        assert real_student is not None and real_teacher is not None
        student, teacher = _random_logits(real_student, real_teacher, tokens)

        def run(kernel: Kernel) -> KernelOutputs:
            if real_weights is None or real_gradient is None:
                return kernel(student, teacher, None, None)
            weights = torch.linspace(0.5, 2, tokens, dtype=real_weights.dtype, device=student.device)
            gradient = _empty_with_same_layout(real_gradient, tokens).zero_()
            outputs = kernel(student, teacher, weights, gradient)
            return outputs | {"gradient": gradient}

        expected = run(plain)
        compiled_kernel = partial(_call_with_dynamic_length, compiled)
        self._compiler.passes(partial(run, compiled_kernel), expected, _TOLERANCE)

    def _verify_variant(self, compiled: Kernel, plain: Kernel, inputs: list[Tensor], tokens: int) -> None:
        """Compare a compiled variant and its gradient with the plain one on random rows laid out like `inputs`.

        A mismatch sets the compiler's `has_failed`.
        """
        real_student, real_teacher, *real_support = inputs  # `real_support` has one tensor or none
        student, teacher = _random_logits(real_student, real_teacher, tokens)
        support = [teacher.topk(ids.shape[1]).indices for ids in real_support]
        student.requires_grad_(real_student.requires_grad)

        def run(kernel: Kernel) -> KernelOutputs:
            outputs = kernel(student, teacher, *support)
            if student.requires_grad:
                weights = torch.linspace(0.5, 2, tokens, device=student.device)
                outputs["gradient"] = torch.autograd.grad(outputs["loss"], student, weights)[0]
            return outputs

        expected = run(plain)
        compiled_kernel = partial(_call_with_dynamic_length, compiled)
        self._compiler.passes(partial(run, compiled_kernel), expected, _TOLERANCE)


def _weighted_divergence(
    student: Tensor, teacher: Tensor, weights: Tensor | None, gradient: Tensor | None, beta: float, temperature: float
) -> KernelOutputs:
    """Return each token's divergence and metrics, and write the weighted loss's gradient to `gradient` if it is given.

    The arguments are those of `DivergenceKernels.divergence`. Once compiled, one sweep over the logits computes the
    gradient, scales it by the weights and casts it.
    """
    if temperature != 1:
        student = student / temperature
        teacher = teacher / temperature
    result = divergence(student, teacher, beta)
    if weights is not None and gradient is not None:
        token_scales = weights[:, None] / temperature  # the division is the chain rule for the temperature
        gradient.copy_(result.gradient.mul_(token_scales))
    return {"loss": result.loss, **result.metrics}


def _variant_kernel(
    student: Tensor, teacher: Tensor, support: Tensor | None = None, *, variant: Variant
) -> KernelOutputs:
    """Call `variant_divergence`, and return its result in a dictionary as every kernel does."""
    return {"loss": variant_divergence(student, teacher, variant, support)}


def _run_in_pieces(function: Kernel, student: Tensor, *other_inputs: Tensor | None) -> KernelOutputs:
    """Call an uncompiled kernel on a few tokens at a time, so that its temporaries stay small, and join the results."""
    piece_size = divergence_piece_tokens(student.shape[1], student.device)
    outputs: KernelOutputs = {}
    for piece in slices(0, len(student), piece_size):
        inputs = [None if tensor is None else tensor[piece] for tensor in (student, *other_inputs)]
        for name, values in function(*inputs).items():
            if name not in outputs:
                outputs[name] = values.new_empty(len(student))
            outputs[name][piece] = values
    return outputs


def _call_with_dynamic_length(compiled: Kernel, *inputs: Tensor | None) -> KernelOutputs:
    """Call a compiled kernel with the inputs' token axis marked as dynamic, so that a new length does not recompile."""
    tensors = [tensor for tensor in inputs if tensor is not None]
    mark_rows_dynamic(*tensors)
    return compiled(*inputs)


def _layout_key(tensor: Tensor | None) -> Hashable:
    """Return the properties of a tensor that a compiled kernel is specialized to: all but its length and values."""
    if tensor is None:
        return None
    return tensor.device, tensor.dtype, tensor.shape[1:], tensor.stride()


def _trial_tokens(settings: LossSettings) -> int:
    """Return how many tokens to verify a compiled kernel on, which is never more than the loss's chunk size."""
    return min(_TRIAL_TOKENS, settings.chunk_size)


def _random_logits(student: Tensor, teacher: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Draw `tokens` rows of random logits for a student and a teacher, laid out like the given tensors.

    The real logits would not do for a trial, because the two models may be equal, which would hide most faults.
    """
    generator = torch.Generator(student.device).manual_seed(0)
    random_student = _empty_with_same_layout(student, tokens).normal_(std=3, generator=generator)
    random_teacher = _empty_with_same_layout(teacher, tokens).normal_(generator=generator).add_(random_student)
    return random_student, random_teacher


def _empty_with_same_layout(tensor: Tensor, tokens: int) -> Tensor:
    """Allocate `tokens` uninitialized rows with the same dtype, device, row shape and strides as `tensor`."""
    return tensor.new_empty_strided((tokens, *tensor.shape[1:]), tensor.stride())
