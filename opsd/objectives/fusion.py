"""Runs a divergence's element-wise work, where it can as one compiled function: some thirty passes become a few.

Each compiled form is first tried against the plain one, on made-up logits that are laid out as the real ones are.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from opsd.config import LossSettings
from opsd.models import Compiler, vary_rows
from opsd.objectives.divergence import divergence
from opsd.objectives.sizes import divergence_piece_tokens, piece_tokens, slices
from opsd.objectives.variants import Variant, variant_divergence

Figures = dict[str, Tensor]  # [tokens] for `loss`, and for each of the divergence's metrics
Kernel = Callable[..., Figures]

# Inductor tunes for the first length that it sees. Below two rows for each multiprocessor of a GPU, it would split
# every sum over the vocabulary into two kernels.
_TRIAL_TOKENS = 320
_TOLERANCE = 4e-3  # the rounding of a bfloat16 gradient


class Fusion:
    """A run's compiled divergences. Each compiles once, for any number of tokens."""

    def __init__(self) -> None:
        self._compiler = Compiler("The loss goes on unfused (loss.compile)")
        self._kernels: dict[Hashable, Kernel] = {}

    @property
    def is_in_use(self) -> bool:
        """Whether anything has been compiled, and all of it has passed its trial."""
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
    ) -> Figures:
        """Return the plain divergence's figures.

        With `weights`, also write the gradient of the weighted sum to `gradient`, which may be `student` itself.
        """
        function = partial(_weighted_divergence, beta=beta, temperature=temperature)
        plain = partial(_in_pieces, function)
        if not self._fuses(student, settings):
            return plain(student, teacher, weights, gradient)
        if gradient is not None and gradient.data_ptr() == student.data_ptr():
            student = student.clone()  # the inputs of a compiled function must not overlap
        # Dynamo would guard on the length of the tensor that a view was cut from.
        inputs = [None if tensor is None else tensor.detach() for tensor in (student, teacher, weights, gradient)]

        form = (beta, temperature, *map(_layout, inputs))
        if form not in self._kernels:
            self._kernels[form] = self._compiler.compile(function)
            self._try_divergence(self._kernels[form], plain, inputs, _trial_tokens(settings))
        if self._compiler.has_failed:
            return plain(student, teacher, weights, gradient)
        return _for_any_length(self._kernels[form], *inputs)

    def variant(self, student: Tensor, teacher: Tensor, support: Tensor | None, settings: LossSettings) -> Tensor:
        """Return each token's clipped or top-k divergence, for autograd. `support` has ids that were chosen ahead."""
        function = partial(_variant, variant=Variant.of(settings))
        if not self._fuses(student, settings):
            return function(student, teacher, support)["loss"]
        needs_gradient = student.requires_grad and torch.is_grad_enabled()
        inputs = [student if needs_gradient else student.detach(), teacher.detach()]
        inputs += [] if support is None else [support.detach()]

        form = (Variant.of(settings), needs_gradient, *map(_layout, inputs))
        if form not in self._kernels:
            self._kernels[form] = self._compiler.compile(function)
            tokens = min(_trial_tokens(settings), max(2, piece_tokens(student.shape[1], student.device)))
            self._try_variant(self._kernels[form], function, inputs, tokens)
        if self._compiler.has_failed:
            return function(*inputs)["loss"]
        return _for_any_length(self._kernels[form], *inputs)["loss"]

    def _fuses(self, logits: Tensor, settings: LossSettings) -> bool:
        """Return whether to take the compiled form. A GPU needs it, while a CPU's pieces stay in its cache."""
        is_wanted = logits.is_cuda if settings.compile == "auto" else settings.compile
        # Dynamo would compile anew for a single token.
        return is_wanted and len(logits) > 1 and not self._compiler.has_failed

    def _try_divergence(self, compiled: Kernel, plain: Kernel, inputs: list[Tensor | None], tokens: int) -> None:
        real_student, real_teacher, real_weights, real_gradient = inputs
        assert real_student is not None and real_teacher is not None
        student, teacher = _made_up_logits(real_student, real_teacher, tokens)

        def results(kernel: Kernel) -> Figures:
            if real_weights is None or real_gradient is None:
                return kernel(student, teacher, None, None)
            weights = torch.linspace(0.5, 2, tokens, dtype=real_weights.dtype, device=student.device)
            gradient = _like(real_gradient, tokens).zero_()
            return kernel(student, teacher, weights, gradient) | {"gradient": gradient}

        self._compiler.passes(partial(results, partial(_for_any_length, compiled)), results(plain), _TOLERANCE)

    def _try_variant(self, compiled: Kernel, plain: Kernel, inputs: list[Tensor], tokens: int) -> None:
        real_student, real_teacher, *real_support = inputs
        student, teacher = _made_up_logits(real_student, real_teacher, tokens)
        support = [teacher.topk(ids.shape[1]).indices for ids in real_support]
        student.requires_grad_(real_student.requires_grad)

        def results(kernel: Kernel) -> Figures:
            figures = kernel(student, teacher, *support)
            if student.requires_grad:
                weights = torch.linspace(0.5, 2, tokens, device=student.device)
                (figures["gradient"],) = torch.autograd.grad(figures["loss"], student, weights)
            return figures

        self._compiler.passes(partial(results, partial(_for_any_length, compiled)), results(plain), _TOLERANCE)


def _weighted_divergence(
    student: Tensor, teacher: Tensor, weights: Tensor | None, gradient: Tensor | None, beta: float, temperature: float
) -> Figures:
    """Return the figures, and write the gradient. Compiled, one pass computes, weighs and rounds the gradient."""
    if temperature != 1:
        student = student / temperature
        teacher = teacher / temperature
    result = divergence(student, teacher, beta)
    if weights is not None and gradient is not None:
        gradient.copy_(result.gradient.mul_(weights[:, None] / temperature))
    return {"loss": result.loss, **result.metrics}


def _variant(student: Tensor, teacher: Tensor, support: Tensor | None = None, *, variant: Variant) -> Figures:
    return {"loss": variant_divergence(student, teacher, variant, support)}


def _in_pieces(function: Kernel, student: Tensor, *others: Tensor | None) -> Figures:
    figures: Figures = {}
    for piece in slices(0, len(student), divergence_piece_tokens(student.shape[1], student.device)):
        inputs = [None if tensor is None else tensor[piece] for tensor in (student, *others)]
        for name, values in function(*inputs).items():
            if name not in figures:
                figures[name] = values.new_empty(len(student))
            figures[name][piece] = values
    return figures


def _for_any_length(compiled: Kernel, *inputs: Tensor | None) -> Figures:
    vary_rows(*(tensor for tensor in inputs if tensor is not None))
    return compiled(*inputs)


def _layout(tensor: Tensor | None) -> Hashable:
    """Return all of a tensor that a compiled form depends on."""
    return None if tensor is None else (tensor.device, tensor.dtype, tensor.shape[1:], tensor.stride())


def _trial_tokens(settings: LossSettings) -> int:
    return min(_TRIAL_TOKENS, settings.chunk_size)


def _made_up_logits(student: Tensor, teacher: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Draw logits of two models that differ. The real ones may be equal, and would then hide most faults."""
    generator = torch.Generator(student.device).manual_seed(0)
    made_up_student = _like(student, tokens).normal_(std=3, generator=generator)
    made_up_teacher = _like(teacher, tokens).normal_(generator=generator).add_(made_up_student)
    return made_up_student, made_up_teacher


def _like(tensor: Tensor, tokens: int) -> Tensor:
    return tensor.new_empty_strided((tokens, *tensor.shape[1:]), tensor.stride())
