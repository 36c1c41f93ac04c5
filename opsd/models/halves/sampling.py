"""Building the decoding step for each rollout, in the fastest form that has passed its trial."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from opsd.models.families.base import Family
from opsd.models.families.packed import PackedFamily
from opsd.models.halves.decoding import LeanStep, Rotary, StepFunctions
from opsd.models.halves.reading import LayerReader, MergingReader, SamplingReader
from opsd.models.halves.trials import StepTrial, representative_layers
from opsd.models.layers.compiling import Compiler, first_mismatch

log = logging.getLogger(__name__)


class LeanDecoding:
    """A factory of lean decoding steps, which bypass transformers' modules, for one decoder.

    It lives as long as the rollout engine, so that the step compiles once and merged weights can keep their addresses.

    Attributes:
        merges_weights: Whether steps use fused copies of the weights, with LoRA merged in.
        is_compiled: Whether steps use compiled functions. It is decided by the first call of `step`.
    """

    def __init__(self, decoder: Any, compiler: Compiler | None, merges_weights: bool) -> None:
        self._decoder = decoder
        self._compiler = compiler
        self._functions = StepFunctions()
        self._merged_copies: list[Tensor] = []
        self._passed_trials: bool | None = None  # None until they have run
        self.merges_weights = merges_weights
        self.is_compiled = False

    @torch.no_grad()
    def step(self, keeps_addresses: bool) -> LeanStep | None:
        """Build a decoding step for the current weights, or return `None` if transformers' layers must be used.

        The first call tests the step against those layers, and compiles it if there is a compiler.

        Args:
            keeps_addresses: Whether merged weights overwrite those of the previous such step, so that captured CUDA
                graphs stay valid. Otherwise they are freed with the step.
        """
        if not keeps_addresses:
            self._merged_copies = []
        if self._passed_trials is None:
            self._passed_trials = self._run_trials(keeps_addresses)
        if not self._passed_trials:
            return None

        reader = self._new_reader(is_eager=not keeps_addresses and not self.is_compiled)
        step = LeanStep(self._decoder, self._rotary, reader, self._functions)
        if keeps_addresses and isinstance(reader, MergingReader):
            self._merged_copies = reader.copies
        return step

    @cached_property
    def _rotary(self) -> Rotary:
        """The rotary embedding, which is built once because a CUDA graph refers to its frequencies."""
        return Rotary(self._decoder)

    def _new_reader(self, is_eager: bool) -> LayerReader:
        """Create the reader that extracts a step's weights, with merged copies if `merges_weights` is set.

        `is_eager` means that the step is neither compiled nor captured, which the CPU-specific operations require.
        """
        weight = self._decoder.norm.weight
        for_cpu = is_eager and weight.is_cpu and weight.dtype == torch.float32
        if self.merges_weights:
            return MergingReader(for_cpu, self._merged_copies)
        return SamplingReader(for_cpu)

    def _run_trials(self, keeps_addresses: bool) -> bool:
        """Return whether the eager lean step matches transformers' layers, and if it does, also try to compile it."""
        trials = [StepTrial(self._decoder, module) for module in representative_layers(self._decoder)]
        for trial in trials:
            actual = trial.results(self._new_reader(is_eager=not keeps_addresses), self._functions)
            name = first_mismatch(actual, trial.expected, trial.tolerance)
            if name:
                log.warning(f"Sampling goes on with transformers' layers, which is slower: opsd's give another {name}.")
                return False
        if self._compiler is not None:
            self._try_to_compile(self._compiler, trials)
        return True

    def _try_to_compile(self, compiler: Compiler, trials: Sequence[StepTrial]) -> None:
        """Compile the step's functions, and switch to them only if they pass all `trials`."""
        functions = StepFunctions.compiled(compiler)
        for trial in trials:
            run_trial = partial(trial.results, self._new_reader(is_eager=False), functions)
            if not compiler.passes(run_trial, trial.expected, trial.tolerance):
                return
        self._functions = functions
        self.is_compiled = True


@torch.no_grad()
def merged_weights_bytes(family: Family, model: Any) -> int:
    """Return the GPU memory, in bytes, of the fused weight copies that `rollout.merge_weights` creates.

    `model` may be on the meta device. The result is 0 for a model that has no lean decoding step.
    """
    if not (isinstance(family, PackedFamily) and family.capabilities.packs_samples and family.has_llama_layers):
        return 0
    reader = MergingReader(for_cpu=False)
    for module in family.parts(model).decoder.layers:
        reader.layer(module)
    return sum(tensor.nbytes for tensor in reader.copies)
