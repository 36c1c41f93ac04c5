"""Repeats the parts of a step that has been taken, so that two forms of opsd can be given the same work."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self
from unittest.mock import Mock, patch

from opsd.planning import override_settings
from opsd.rollout.episode import Episode
from opsd.rollout.native.engine import NativeEngine
from opsd.step import Pipeline, StepOutput, train_step
from opsd.step.meter import StepMeter
from opsd.step.prompt_loader import PromptBatch
from opsd.types import Trajectory
from scripts.benchmarks.measuring import now
from scripts.benchmarks.profiling.costs import Lengths
from scripts.benchmarks.profiling.events import mark

DECODING = "decoding"
DECODING_STEPS = 32
_LEAD_IN_STEPS = 8  # in which a rollout's graph may be recorded

Seconds = dict[str, float]  # by phase


@dataclass(frozen=True)
class Recording:
    """A step's prompts, and the samples that each of them got."""

    batch: PromptBatch
    samples: Sequence[tuple[Trajectory, ...]]

    @classmethod
    def of(cls, pipeline: Pipeline, step: int, output: StepOutput) -> Self:
        return cls(pipeline.loader.load(step), [rollout.trajectories for rollout in output.rollouts])

    @property
    def lengths(self) -> list[Lengths]:
        return [
            Lengths(len(self.batch.encoded[slot].student), [len(sample.ids) for sample in group])
            for slot, group in enumerate(self.samples)
        ]

    @property
    def tokens(self) -> int:
        return sum(prompt + sum(samples) for prompt, samples in self.lengths)

    def first(self, prompts: int) -> Self:
        """Return the recording of the first prompts alone."""
        batch = replace(
            self.batch,
            examples=self.batch.examples[:prompts],
            encoded={slot: self.batch.encoded[slot] for slot in range(prompts)},
            mini_batches=[range(prompts)],
        )
        return replace(self, batch=batch, samples=self.samples[:prompts])

    def within(self, tokens: int) -> Self:
        """Return the recording of as many prompts as have so many tokens with their samples, and of one at least."""
        fitting = 0
        for prompt, samples in self.lengths:
            tokens -= prompt + sum(samples)
            if tokens >= 0:
                fitting += 1
        return self.first(max(1, fitting))


Repeat = Callable[[Pipeline, Recording], Seconds]


def with_settings(pipeline: Pipeline, settings: dict[str, Any]) -> Pipeline:
    """Change settings that a step reads as it goes. Those that the models were built with stay as they are."""
    return replace(pipeline, config=override_settings(pipeline.config, settings))


def native_engine(pipeline: Pipeline) -> NativeEngine:
    engine = pipeline.models.rollout_engine
    assert isinstance(engine, NativeEngine)
    return engine


def train(pipeline: Pipeline, recording: Recording) -> Seconds:
    """Repeat the teacher's pass, the student's and the optimizer's step on the recorded samples.

    The student reads its prompts within its own pass, and not in sampling's prefill, so that the pass is whole.
    """
    loader = Mock(**{"load.return_value": recording.batch})
    sampler = Mock(backbone=pipeline.models.student.network)
    sampler.sample.return_value = recording.samples
    sampler.play.side_effect = lambda episodes, *_: _play_again(episodes, recording)
    replay = replace(pipeline, loader=loader, models=replace(pipeline.models, rollout_engine=sampler))
    replay = with_settings(replay, {"train.reuse_prompt_pass": False, "logging.explained_prompts": 0})
    with _marked_phases():
        metrics = train_step(replay, recording.batch.step).metrics
    return {phase: metrics[f"time/{phase}"] for phase in ("teacher", "student", "optimizer")}


def decode(pipeline: Pipeline, recording: Recording) -> Seconds:
    """Sample the start of every completion again, and time `DECODING_STEPS` steps of it, without the prefill."""
    runner = native_engine(pipeline).runner
    take_step = runner.step
    steps = count()
    times = []

    def watched_step(*arguments: Any) -> Any:
        step = next(steps)
        if step == _LEAD_IN_STEPS:
            times.append(now())
            window.enter_context(mark(DECODING))
        elif step == _LEAD_IN_STEPS + DECODING_STEPS:
            times.append(now())
            window.close()
        return take_step(*arguments)

    tokens = _LEAD_IN_STEPS + DECODING_STEPS + 2  # the prefill gives one, and a further step ends the window
    short = with_settings(pipeline, {"rollout.min_new_tokens": tokens, "rollout.max_new_tokens": tokens})
    with ExitStack() as window, patch.object(runner, "step", watched_step):
        sample(short, recording)
    start, end = times
    return {DECODING: end - start}


def sample(pipeline: Pipeline, recording: Recording) -> float:
    """Sample for the recorded prompts again, with the same seeds in every call, and return the seconds."""
    settings = pipeline.config.rollout
    size = settings.samples_per_prompt
    slots = range(len(recording.samples))
    prompts = [recording.batch.encoded[slot].student for slot in slots]
    seeds = [range(slot * size, (slot + 1) * size) for slot in slots]
    start = now()
    with pipeline.models.student_outside_lockstep(pipeline.engine, gathered=True):
        pipeline.models.rollout_engine.sample(prompts, seeds, settings)
    return now() - start


def _play_again(episodes: Sequence[Episode], recording: Recording) -> None:
    """Give each episode its recorded turns. Its tools run again."""
    trajectories = [trajectory for group in recording.samples for trajectory in group]
    for episode, trajectory in zip(episodes, trajectories, strict=True):
        assert trajectory.episode is not None
        for exchange in trajectory.episode.exchanges:
            episode.end_turn(Trajectory.unmasked(exchange.ids, exchange.finish_reason)).result()
            episode.observe()


@contextmanager
def _marked_phases() -> Iterator[None]:
    """Name a step's phases in the trace. The meter waits for the device at the end of each."""
    timed_phase = StepMeter.phase

    @contextmanager
    def marked_phase(meter: StepMeter, name: str) -> Iterator[None]:
        with mark(name), timed_phase(meter, name):
            yield

    with patch.object(StepMeter, "phase", marked_phase):
        yield
