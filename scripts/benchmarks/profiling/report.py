"""Says where a step's time goes, and what each of opsd's gains saves.

All times are taken before anything is traced, since a profiler that has been attached can slow later launches.
"""

from collections.abc import Iterator
from typing import Any

from opsd.models import PackedBackbone
from opsd.step import Pipeline, StepOutput
from scripts.benchmarks.profiling import replays
from scripts.benchmarks.profiling.costs import Shapes, decoding_bytes, training_flops
from scripts.benchmarks.profiling.peaks import device_peaks
from scripts.benchmarks.profiling.replays import DECODING_STEPS, Recording
from scripts.benchmarks.profiling.study import Study, free_memory
from scripts.benchmarks.profiling.switches import DECODING_SWITCHES, FIXED_CACHE_TOKENS, PASS_SWITCHES
from scripts.benchmarks.workloads import Targets, aim

# The passes are compared on about this many of a step's tokens, which take an H100 a second with a 2B model.
_COMPARED_TOKENS = 36_000


def profile(
    pipeline: Pipeline, step: int, output: StepOutput, targets: Targets, with_switches: bool = True
) -> Iterator[str]:
    """Yield the profile of a pipeline that has just taken `step`."""
    if not isinstance(pipeline.models.student.network, PackedBackbone) or pipeline.weight_sync:
        yield "The profile needs the packed path and opsd's own sampling."
        return
    whole = Recording.of(pipeline, step, output)
    yield _settings(pipeline)
    yield from _shares_of_peaks(pipeline, whole, output, targets)
    cache_line = _without_planned_cache(pipeline, whole, output) if with_switches else ""

    part = whole.within(_COMPARED_TOKENS)
    passes = Study(pipeline, part, replays.train, PASS_SWITCHES if with_switches else ())
    decoding = Study(pipeline, whole, replays.decode, DECODING_SWITCHES if with_switches else ())
    passes.measure_times()
    decoding.measure_times()
    yield f"{DECODING_STEPS} steps of decoding, near the completions' start:"
    yield from decoding.lines()
    if with_switches:
        yield f"  Without the planner's cache: {cache_line}"
    del decoding  # its engines hold memory that the passes may need
    free_memory()
    yield f"The passes over {len(part.samples)} of the {len(whole.samples)} prompt(s), with {part.tokens:,} tokens:"
    yield from passes.lines()


def _settings(pipeline: Pipeline) -> str:
    config = pipeline.config
    checkpointing = "on" if config.train.activation_checkpointing else "off"
    return (
        f"Micro-batches of {config.train.token_budget:,} tokens, a cache of {config.rollout.cache_tokens:,}, "
        f"chunks of {config.loss.chunk_size:,}, and checkpointing {checkpointing}."
    )


def _shares_of_peaks(pipeline: Pipeline, whole: Recording, output: StepOutput, targets: Targets) -> Iterator[str]:
    """Yield the whole step's shares of the device's peaks."""
    student = pipeline.models.student.network
    assert isinstance(student, PackedBackbone)
    shapes = Shapes.of(student)
    if not shapes.layer_weights:
        yield "There are no shares of the peaks under ZeRO-3, which hides the weights' shapes."
        return
    flops = []

    def count(_: Any, __: Any, arguments: dict[str, Any]) -> None:
        flops.append(training_flops(shapes, arguments["packed"]))

    with student.register_forward_pre_hook(count, with_kwargs=True):
        seconds = replays.train(pipeline, whole)["student"]
    peaks = device_peaks(student.dtype)
    rate = sum(flops) / seconds
    yield (
        f"The student's pass: {rate / 1e9:,.0f} GFLOPS for {seconds:.2f} s, which is {rate / peaks.flops:.0%} of the "
        f"{peaks.source} peak of {peaks.flops / 1e9:,.0f}. Recomputation is not counted."
        + aim(targets.flops_share, "{:.0%}")
    )
    if pipeline.environments:  # reading observations is arithmetic, which a share of the bandwidth would hide
        return
    seconds = output.metrics["time/sample"]
    rate = decoding_bytes(shapes, whole.lengths) / seconds
    yield (
        f"Sampling, with its prefill: {rate / 1e9:,.1f} GB/s for {seconds:.2f} s, which is "
        f"{rate / peaks.bytes_read:.0%} of the {peaks.source} bandwidth of {peaks.bytes_read / 1e9:,.0f}."
        + aim(targets.bandwidth_share, "{:.0%}")
    )


def _without_planned_cache(pipeline: Pipeline, whole: Recording, output: StepOutput) -> str:
    """Time a whole rollout in a cache of fixed size, since the cache only fills once the completions are long."""
    planned = pipeline.config.rollout.cache_tokens
    if pipeline.environments:
        return "is not timed for episodes."
    if planned == FIXED_CACHE_TOKENS:
        return f"does not apply, since the cache has {FIXED_CACHE_TOKENS:,} tokens anyway."
    if planned < FIXED_CACHE_TOKENS or whole.tokens <= FIXED_CACHE_TOKENS:
        return f"does not apply, since a cache of {FIXED_CACHE_TOKENS:,} tokens would hold back no more samples."
    fixed = replays.with_settings(pipeline, {"rollout.max_cache_tokens": FIXED_CACHE_TOKENS})
    ratio = replays.sample(fixed, whole) / output.metrics["time/sample"]
    return f"a whole rollout takes {ratio:.2f} times as long in {FIXED_CACHE_TOKENS:,} tokens."
