"""What a tool that sleeps for a random time adds to a step of episodes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from scripts.benchmarks import agent
from scripts.benchmarks.trainers import Timing, measure_steps, require_same_episodes
from scripts.benchmarks.workloads import Job
from tests.support.forced_turns import Played, qwen3_tokenizer

Sleeps = list[list[float]]  # of one step, by episode and by turn


def compare_with_quick_tool(job: Job) -> Iterator[str]:
    """Time the same steps with a tool that returns at once, and with one that sleeps. Figures are means over steps."""
    workload = job.workload
    rows = workload.write_rows(job.folder)
    quick = job.apart(measure_steps, workload, job.folder / "quick", rows)
    yield f"With a tool that returns at once: {quick}"
    slow = job.apart(measure_steps, replace(workload, tool=agent.SLOW_TOOL), job.folder / "slow", rows)
    yield f"With one that sleeps: {slow}"
    yield require_same_episodes(quick, slow)
    yield from describe_sleeps(quick, slow, [sleeps_of(episodes) for episodes in slow.episodes])


def sleeps_of(episodes: Sequence[Played]) -> Sleeps:
    """Return the seconds that each call of each episode slept."""
    tokenizer = qwen3_tokenizer()
    texts = [tokenizer.decode(episode.completion_ids) for episode in episodes]
    return [[agent.sleep_for(key) for key in re.findall(r'"key": "(\w+)"', text)] for text in texts]


def describe_sleeps(quick: Timing, slow: Timing, steps: Sequence[Sleeps]) -> Iterator[str]:
    """Set the steps' times beside their sleeps."""
    slowest_episode = fmean(max(map(sum, sleeps)) for sleeps in steps)
    slowest_of_each_turn = fmean(sum(map(max, zip(*sleeps, strict=True))) for sleeps in steps)
    all_calls = fmean(sum(map(sum, sleeps)) for sleeps in steps)
    quick_step = quick.mean("time/step")
    slow_step = slow.mean("time/step")
    sampling = slow.mean("time/sample")
    yield f"A step takes {slow_step:.2f} s with the sleeps and {quick_step:.2f} s without."
    yield (
        f"Its slowest episode sleeps for {slowest_episode:.2f} s. Sampling takes {sampling / slowest_episode:.2f} "
        f"times that, and the whole step {slow_step / slowest_episode:.2f} times."
    )
    yield (
        f"TRL makes one call after another, and would sleep for {all_calls:.2f} s. Waiting for each turn's slowest "
        f"call would take {slowest_of_each_turn:.2f} s."
    )
