"""Each of opsd's gains, and how to switch it off in a pipeline that is already built."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from opsd.batching import prefixes
from opsd.models import PackedBackbone
from opsd.models.layers import gathered_attention
from opsd.step import Pipeline
from scripts.benchmarks.profiling.host_noise import HostNoise
from scripts.benchmarks.profiling.looping_attention import OneAtATime
from scripts.benchmarks.profiling.replays import Recording, native_engine, with_settings

Patch = Callable[[Pipeline], AbstractContextManager[Any]]

# The fixed values that the planner's are compared with.
FIXED_BUDGET_TOKENS = 16384
FIXED_CACHE_TOKENS = 131072
SMALL_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class Switch:
    name: str
    obstacle: Callable[[Pipeline, Recording], str]  # why the gain is not in use, or nothing if it is
    change: Callable[[Pipeline], Pipeline] = replace  # makes a copy of the pipeline that lacks the gain
    patch: Patch = nullcontext  # takes the gain out of what the copies share, for as long as it is entered
    takes_memory: bool = False  # whether a micro-batch is sure to need more of it without the gain


def _attention_obstacle(pipeline: Pipeline, _: Recording) -> str:
    if pipeline.world.device.type == "cpu":
        return "a CPU's backend loops over the sequences within its one call"
    return ""


def _looping_attention(_: Pipeline) -> AbstractContextManager[Any]:
    backend_for = gathered_attention.backend_for

    def looping_backend_for(query: Tensor) -> OneAtATime:
        return OneAtATime(backend_for(query))

    return patch.object(gathered_attention, "backend_for", looping_backend_for)


def _halves_obstacle(pipeline: Pipeline, _: Recording) -> str:
    student = native_engine(pipeline).backbone
    if student.compiler is None:
        return "this run compiles no layers (train.compile)"
    if student.halves is None or student.compiler.has_failed:
        return "the layers have fallen back to their unfused form"
    return ""


@contextmanager
def _unfused_layers(pipeline: Pipeline) -> Iterator[None]:
    with ExitStack() as patches:
        for backbone in pipeline.models.backbones:
            if isinstance(backbone, PackedBackbone):
                patches.enter_context(patch.object(backbone, "halves", None))
        yield


def _prefix_obstacle(_: Pipeline, recording: Recording) -> str:
    texts = [example.student for example in recording.batch.encoded.values() if not example.student.images]
    if any(prefix.length for prefix in prefixes.shared_prefixes(texts, cached=())):
        return ""
    return f"no two prompts of text begin with the same {prefixes.SHORTEST_TEXT_PREFIX} tokens"


def _unshared_text(_: Pipeline) -> AbstractContextManager[Any]:
    return patch.object(prefixes, "SHORTEST_TEXT_PREFIX", sys.maxsize)


def _chunk_obstacle(pipeline: Pipeline, recording: Recording) -> str:
    chunk = pipeline.config.loss.chunk_size
    if chunk <= SMALL_CHUNK_TOKENS:
        return f"chunks have only {chunk} tokens"
    if sum(sum(samples) for _, samples in recording.lengths) <= SMALL_CHUNK_TOKENS:
        return f"the samples fit one chunk of {SMALL_CHUNK_TOKENS} tokens"
    return ""


def _budget_obstacle(pipeline: Pipeline, _: Recording) -> str:
    settings = pipeline.config.train
    if settings.token_budget == FIXED_BUDGET_TOKENS and not settings.activation_checkpointing:
        return f"micro-batches have {FIXED_BUDGET_TOKENS:,} tokens and no checkpointing anyway"
    return ""


@contextmanager
def _without_checkpointing(pipeline: Pipeline) -> Iterator[None]:
    with ExitStack() as patches:
        for module in pipeline.models.student.modules():
            if getattr(module, "gradient_checkpointing", False):
                patches.enter_context(patch.object(module, "gradient_checkpointing", False))
        yield


def _compiled_step_obstacle(pipeline: Pipeline, _: Recording) -> str:
    engine = native_engine(pipeline)
    if engine.backbone.compiler is None:
        return "this run compiles no layers (train.compile)"
    if not engine.runner.decoding.is_compiled or engine.backbone.compiler.has_failed:
        return "the step has fallen back to its unfused form"
    return ""


def _merging_obstacle(pipeline: Pipeline, _: Recording) -> str:
    return "" if native_engine(pipeline).backbone.merges_weights else "this run merges none (rollout.merge_weights)"


def _noise_obstacle(pipeline: Pipeline, _: Recording) -> str:
    return "" if pipeline.config.rollout.temperature else "greedy sampling needs no noise"


def _host_noise(pipeline: Pipeline) -> AbstractContextManager[Any]:
    # The sampler is frozen, and keeps its choice of kernels as a cached property.
    return patch.dict(vars(native_engine(pipeline).sampler), draws=HostNoise())


def _graph_obstacle(pipeline: Pipeline, _: Recording) -> str:
    graphs = native_engine(pipeline).runner.graphs
    if graphs is None:
        return "this run has none"
    return "they could not be recorded" if graphs.have_failed else ""


def _with_new_engine(pipeline: Pipeline, **changes: Any) -> Pipeline:
    """Give the pipeline an engine that has not sampled yet, and so has yet to choose how it decodes."""
    engine = replace(native_engine(pipeline), **changes)
    return replace(pipeline, models=replace(pipeline.models, rollout_engine=engine))


def _student_with(pipeline: Pipeline, **attributes: Any) -> AbstractContextManager[Any]:
    return patch.multiple(native_engine(pipeline).backbone, **attributes)


PASS_SWITCHES = (
    Switch("one attention call", _attention_obstacle, patch=_looping_attention),
    Switch("compiled layers", _halves_obstacle, patch=_unfused_layers, takes_memory=True),
    Switch("shared text prefixes", _prefix_obstacle, patch=_unshared_text),
    Switch(
        "the loss's large chunk",
        _chunk_obstacle,
        partial(with_settings, settings={"loss.chunk_tokens": SMALL_CHUNK_TOKENS}),
    ),
    Switch(
        "the planner's micro-batches",
        _budget_obstacle,
        partial(with_settings, settings={"train.max_tokens_per_micro_batch": FIXED_BUDGET_TOKENS}),
        _without_checkpointing,
    ),
)

DECODING_SWITCHES = (
    Switch("the compiled step", _compiled_step_obstacle, _with_new_engine, partial(_student_with, compiler=None)),
    Switch(
        "joined and merged weights", _merging_obstacle, _with_new_engine, partial(_student_with, merges_weights=False)
    ),
    Switch("noise on the device", _noise_obstacle, patch=_host_noise),
    Switch("CUDA graphs", _graph_obstacle, partial(_with_new_engine, cuda_graphs=False)),
)
