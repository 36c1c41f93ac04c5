"""`torch.compile` with a fallback: compile, test against plain torch, and on any failure warn once and run eagerly."""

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
Results = Mapping[str, Tensor]  # the outputs of a trial, by the names that a warning would use

_INDUCTOR_OPTIONS = {
    # No reduction is chosen by timing it, so a resumed run rounds as the first job did.
    "deterministic": True,
    # This fusion is valid only for a range of lengths, and would recompile for a sequence outside it.
    "triton.mix_order_reduction": False,
}


class Compiler:
    """The compiler for one feature's functions. After its first failure, it warns once and compiles nothing more."""

    def __init__(self, warning: str) -> None:
        """Set the start of the warning for a failure, such as "The loss goes on unfused (loss.compile)"."""
        self._warning = warning
        self.has_failed = False

    def compile(self, function: Function) -> Function:
        """Wrap `function` so that it compiles at its first call, and runs eagerly if compilation fails.

        All sizes are static, except those that the caller marks with `mark_rows_dynamic`. Each wrapper has
        Dynamo's limit of eight variants to itself. It accepts only positional arguments.
        """
        entry = _with_fresh_code_object(function)
        compile_and_run = torch.compile(entry, backend=_inductor, fullgraph=True, dynamic=False)
        # After a failure, the variants that have compiled stay in use, since activation checkpointing must recompute a
        # call exactly as it first ran.
        run_without_compiling = torch._dynamo.run(entry)

        def call(*arguments: Any) -> Any:
            if not self.has_failed:
                try:
                    return _call_beside_other_threads(compile_and_run, arguments)
                except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                    self._fail_with(error)
            return _call_beside_other_threads(run_without_compiling, arguments)

        return cast(Function, call)

    def passes(self, trial: Callable[[], Results], expected: Results, tolerance: float) -> bool:
        """Run `trial`, which calls compiled functions, and return whether its results match those of plain torch.

        `tolerance` is the relative error that is allowed against `expected`. If the result is false, the user has been
        warned, and the caller must not use those functions.
        """
        if self.has_failed:
            return False
        try:
            actual = trial()
        except _kernel_errors() as error:
            self._fail_with(error)
            return False
        mismatch = first_mismatch(actual, expected, tolerance)
        if mismatch:
            self.fail(f"in a trial, the compiled {mismatch} is not plain torch's")
        return not self.has_failed

    def fail(self, reason: str) -> None:
        """Stop compiling, and log a warning with `reason` if this is the first failure."""
        if not self.has_failed:
            log.warning(f"{self._warning}: {reason}")
        self.has_failed = True

    def _fail_with(self, error: Exception) -> None:
        """Stop compiling because of `error`. An out-of-memory error is not the compiler's, so it is re-raised."""
        if is_out_of_memory(error):
            raise error
        cause = getattr(error, "inner_exception", error)
        self.fail(first_line(cause))


def mark_rows_dynamic(*tensors: Tensor) -> None:
    """Mark the first axis of each tensor as dynamic, so that one compilation serves all lengths.

    Dynamo still specializes on a length of 0 or 1, and Inductor tunes its kernels for the first length that it sees.
    """
    for tensor in tensors:
        if len(tensor) > 1:
            torch._dynamo.mark_dynamic(tensor, 0)


def compile_for_any_rows(compiler: Compiler, function: Function) -> Function:
    """Compile `function(weights, *tensors)` once for any number of rows.

    The arguments after `weights` must be `None`, or tensors of [rows, ...] that all have the same number of rows.
    """
    compiled = compiler.compile(function)

    def call(weights: Any, *arguments: Tensor | None) -> Any:
        tensors = [argument for argument in arguments if argument is not None]
        if len(tensors[0]) < 2:  # Dynamo would compile this case separately, and it is too rare to be worth that
            return function(weights, *arguments)
        mark_rows_dynamic(*tensors)
        return compiled(weights, *arguments)

    return cast(Function, call)


def first_mismatch(actual: Results, expected: Results, tolerance: float) -> str:
    """Return the name of the first result whose relative error in L2 norm exceeds `tolerance`, or "" if none does."""
    for name, target in expected.items():
        target = target.detach().float()
        error = actual[name].detach().float() - target
        if not error.norm() <= tolerance * target.norm():  # written so that NaN is a mismatch
            return name
    return ""


def _call_beside_other_threads(compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call a compiled function. If another thread's compilation prevents that, wait for it to end and call again.

    torch 2.11 rejects the call while any thread is tracing, as happens when the student's thread compiles the loss
    while a teacher scores ahead in another.
    """
    try:
        return compiled(*arguments)
    except RuntimeError as error:
        if "symbolically trace a dynamo-optimized function" not in str(error):
            raise
    with torch._dynamo.convert_frame.compile_lock:
        return compiled(*arguments)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compile a graph and its backward pass at once with Inductor, so that neither can first fail in mid-step."""
    from torch._functorch import config  # these two are slow to import
    from torch._inductor.compile_fx import compile_fx

    with config.patch(force_non_lazy_backward_lowering=True):
        return cast(Callable[..., Any], compile_fx(graph, inputs, config_patches=_INDUCTOR_OPTIONS))


def _with_fresh_code_object(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` in a function with a new code object, on which Dynamo caches and counts variants separately."""

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    return FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)


def _kernel_errors() -> tuple[type[Exception], ...]:
    """Return the exception types that a compiled kernel can raise when it is first loaded and launched."""
    try:
        from triton.errors import TritonError  # torch includes Triton only on some platforms
    except ImportError:
        return RuntimeError, AssertionError, OSError, CalledProcessError
    return RuntimeError, AssertionError, OSError, CalledProcessError, TritonError
