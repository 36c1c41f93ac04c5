"""Makes the decoding step of each rollout, in the fastest form that has passed its trial."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from opsd.models.families.base import Family
from opsd.models.families.packed import PackedFamily
from opsd.models.halves.decoding import LeanStep, Rotary, StepFunctions
from opsd.models.halves.reading import MergingReader, Reader, SamplingReader
from opsd.models.halves.trials import StepTrial, one_of_each_kind
from opsd.models.layers.compiling import Compiler, first_mismatch

log = logging.getLogger(__name__)


class LeanDecoding:
    """Lasts as long as its engine, so that the step compiles once and the merged weights can keep their addresses."""

    def __init__(self, decoder: Any, compiler: Compiler | None, merges_weights: bool) -> None:
        self._decoder = decoder
        self._compiler = compiler
        self._functions = StepFunctions()
        self._copies: list[Tensor] = []
        self._is_right: bool | None = None  # until the trial
        self.merges_weights = merges_weights
        self.is_compiled = False

    @torch.no_grad()
    def step(self, keeps_addresses: bool) -> LeanStep | None:
        """Return a step for the weights as they are now, or None if this decoder must use its own layers.

        With `keeps_addresses`, merged weights are written over those of the last such step, for CUDA graphs to find
        them. Otherwise they are freed with the step.
        """
        if not keeps_addresses:
            self._copies = []
        if self._is_right is None:
            self._is_right = self._run_trials(keeps_addresses)
        if not self._is_right:
            return None
        reader = self._reader(is_eager=not keeps_addresses and not self.is_compiled)
        step = LeanStep(self._decoder, self._rotary, reader, self._functions)
        if keeps_addresses and isinstance(reader, MergingReader):
            self._copies = reader.copies
        return step

    @cached_property
    def _rotary(self) -> Rotary:
        """Made once, since a CUDA graph reads its frequencies."""
        return Rotary(self._decoder)

    def _reader(self, is_eager: bool) -> Reader:
        """A CPU's own operations can be neither compiled nor recorded."""
        weight = self._decoder.norm.weight
        for_cpu = is_eager and weight.is_cpu and weight.dtype == torch.float32
        if self.merges_weights:
            return MergingReader(for_cpu, self._copies)
        return SamplingReader(for_cpu)

    def _run_trials(self, keeps_addresses: bool) -> bool:
        """Return whether the step gives what the decoder's own layers give, and compile it if that does too."""
        trials = [StepTrial(self._decoder, module) for module in one_of_each_kind(self._decoder)]
        for trial in trials:
            found = trial.results(self._reader(is_eager=not keeps_addresses), self._functions)
            if name := first_mismatch(found, trial.expected, trial.tolerance):
                log.warning(f"Sampling goes on with transformers' layers, which is slower: opsd's give another {name}.")
                return False
        if self._compiler is not None:
            self._compile(self._compiler, trials)
        return True

    def _compile(self, compiler: Compiler, trials: Sequence[StepTrial]) -> None:
        functions = StepFunctions.compiled(compiler)
        for trial in trials:
            results = partial(trial.results, self._reader(is_eager=False), functions)
            if not compiler.passes(results, trial.expected, trial.tolerance):
                return
        self._functions = functions
        self.is_compiled = True


@torch.no_grad()
def merged_bytes(family: Family, model: Any) -> int:
    """Return the size on a GPU of the copies for `rollout.merge_weights`. `model` may be on the meta device."""
    if not (isinstance(family, PackedFamily) and family.capabilities.packs_samples and family.has_llama_layers):
        return 0
    reader = MergingReader(for_cpu=False)
    for module in family.parts(model).decoder.layers:
        reader.layer(module)
    return sum(copy.nbytes for copy in reader.copies)
