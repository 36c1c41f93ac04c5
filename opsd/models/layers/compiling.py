"""`torch.compile` for a run that must go on without it: compile, try against plain torch, warn once and fall back."""

import logging
from collections.abc import Callable, Mapping, Sequence
from subprocess import CalledProcessError
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from opsd.errors import first_line, is_out_of_memory

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Results = Mapping[str, Tensor]

_INDUCTOR_OPTIONS = {
    # No reduction is chosen by timing it, so a resumed run rounds as the first job did.
    "deterministic": True,
    # This fusion holds for a range of lengths only, and would compile again for a sequence outside it.
    "triton.mix_order_reduction": False,
}


class Compiler:
    """Compiles the functions of one feature. After a failure it warns once, and the feature goes on in plain torch."""

    def __init__(self, warning: str) -> None:
        """`warning` is the start of the message, such as "The loss goes on unfused (loss.compile)"."""
        self._warning = warning
        self.has_failed = False

    def compile(self, function: Function) -> Function:
        """Return a compiled form of `function`, which compiles at its first call.

        Every size is fixed, except those that the caller marks with `vary_rows`. Each form has Dynamo's limit of eight
        variants to itself. Where a variant cannot be compiled, the call runs `function` as it is.
        """
        entry = _with_own_code(function)
        compiling = torch.compile(entry, backend=_inductor, fullgraph=True, dynamic=False)
        # Activation checkpointing must repeat a call in the form that it first took, so what has compiled stays in use.
        compiled_so_far = torch._dynamo.run(entry)

        def call(*arguments: Any) -> Any:
            if not self.has_failed:
                try:
                    return _call_beside_other_threads(compiling, arguments)
                except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                    self._fail_with(error)
            return _call_beside_other_threads(compiled_so_far, arguments)

        return cast(Function, call)

    def passes(self, trial: Callable[[], Results], expected: Results, tolerance: float) -> bool:
        """Return whether `trial`, which calls compiled functions, gives what plain torch gave.

        If not, the user has been warned, and the caller must not use those functions.
        """
        if self.has_failed:
            return False
        try:
            found = trial()
        except _kernel_errors() as error:
            self._fail_with(error)
            return False
        if name := first_mismatch(found, expected, tolerance):
            self.fail(f"in a trial, the compiled {name} is not plain torch's")
        return not self.has_failed

    def fail(self, reason: str) -> None:
        """Compile nothing more, and tell the user why unless they have been told."""
        if not self.has_failed:
            log.warning(f"{self._warning}: {reason}")
        self.has_failed = True

    def _fail_with(self, error: Exception) -> None:
        if is_out_of_memory(error):
            raise error
        self.fail(first_line(getattr(error, "inner_exception", error)))


def vary_rows(*tensors: Tensor) -> None:
    """Mark the first axis of each tensor as one whose length varies, so that one compilation serves all lengths.

    Dynamo still compiles apart for a length of 0 or 1, and Inductor tunes its kernels for the first length it sees.
    """
    for tensor in tensors:
        if len(tensor) > 1:
            torch._dynamo.mark_dynamic(tensor, 0)


def for_any_rows(compiler: Compiler, function: Function) -> Function:
    """Compile a function that takes weights, and then tensors or None whose first axis is of one varying length."""
    compiled = compiler.compile(function)

    def call(weights: Any, *arguments: Tensor | None) -> Any:
        tensors = [argument for argument in arguments if argument is not None]
        if len(tensors[0]) < 2:  # too rare to be worth a compilation of its own
            return function(weights, *arguments)
        vary_rows(*tensors)
        return compiled(weights, *arguments)

    return cast(Function, call)


def first_mismatch(found: Results, expected: Results, tolerance: float) -> str:
    """Return the name of the first result whose error exceeds `tolerance` times its norm, or nothing."""
    for name, reference in expected.items():
        reference = reference.detach().float()
        error = found[name].detach().float() - reference
        if not error.norm() <= tolerance * reference.norm():  # NaN fails too
            return name
    return ""


def _call_beside_other_threads(compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a compiled function, and wait for another thread's compilation if that stands in the way.

    torch 2.11 refuses the call while any thread traces, as the student's does for the loss while a teacher reads ahead.
    """
    try:
        return compiled(*arguments)
    except RuntimeError as error:
        if "symbolically trace a dynamo-optimized function" not in str(error):
            raise
    with torch._dynamo.convert_frame.compile_lock:
        return compiled(*arguments)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph together with its backward pass, which would otherwise first fail in the middle of a step."""
    from torch._functorch import config  # these two are slow to import
    from torch._inductor.compile_fx import compile_fx

    with config.patch(force_non_lazy_backward_lowering=True):
        return cast(Callable[..., Any], compile_fx(graph, inputs, config_patches=_INDUCTOR_OPTIONS))


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function in a new code object, which is where Dynamo keeps its variants and counts them."""

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    return FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)


def _kernel_errors() -> tuple[type[Exception], ...]:
    """Return what a kernel can raise as it is first loaded and launched."""
    try:
        from triton.errors import TritonError  # torch brings Triton only on some platforms
    except ImportError:
        return RuntimeError, AssertionError, OSError, CalledProcessError
    return RuntimeError, AssertionError, OSError, CalledProcessError, TritonError
