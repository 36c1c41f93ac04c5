"""The workloads of episodes: their lengths, their sleeps, and a step of them with its profile on a tiny model."""

import re
from dataclasses import replace
from itertools import groupby
from unittest.mock import Mock

import pytest

from opsd.distributed import temporary_world
from scripts.benchmarks import agent
from scripts.benchmarks.catalogue import BENCHMARKS
from scripts.benchmarks.processes import MeasurementFailed
from scripts.benchmarks.profiling import replays
from scripts.benchmarks.slow_tools import describe_sleeps, sleeps_of
from scripts.benchmarks.trainers import Timing, open_pipeline, require_same_episodes, take_forced_steps
from tests.support import checkpoints
from tests.support.forced_turns import Played, qwen3_tokenizer


def test_a_step_has_the_stated_lengths_and_sleeps_and_its_replay_has_the_same_turns(tmp_path, monkeypatch):
    model = checkpoints.text_model(tmp_path / "model", model_type="qwen3", layers=1)
    qwen3_tokenizer().save_pretrained(model)
    workload = BENCHMARKS["episodes"].workload
    workload = replace(workload, student=model, teacher=model, prompts=1, samples=2, steps=1, tool=agent.SLOW_TOOL)
    slept = []
    monkeypatch.setattr(agent, "time", Mock(sleep=slept.append))
    with temporary_world() as world:
        pipeline = open_pipeline(workload.settings(tmp_path / "run", workload.write_rows(tmp_path)), world)
        timing, output = take_forced_steps(pipeline, workload)
        slept_in_the_step = sorted(slept)
        slept.clear()
        replays.train(pipeline, replays.Recording.of(pipeline, 2, output))

    (episodes,) = timing.episodes
    assert len(set(episodes)) == 2
    for episode in episodes:
        lengths = [len(list(tokens)) for _, tokens in groupby(episode.loss_mask)]
        assert len(episode.prompt_ids) == 1000
        assert lengths[1::2] == [200] * 3
        assert len(lengths[::2]) == 4
        assert all(56 <= length <= 72 for length in lengths[::2])
    assert slept_in_the_step == sorted(seconds for sleeps in sleeps_of(episodes) for seconds in sleeps)
    assert len(slept_in_the_step) == 6
    assert sorted(slept) == slept_in_the_step


def test_the_sleeps_are_added_up_by_episode_by_turn_and_in_all():
    quick = Timing([{"time/step": 4.0}], peak_gb=0)
    slow = Timing([{"time/step": 12.0, "time/sample": 9.0}], peak_gb=0)
    text = " ".join(describe_sleeps(quick, slow, [[[1, 5], [3, 1]]]))
    assert [float(number) for number in re.findall(r"\d+\.\d+", text)] == [12, 4, 6, 1.5, 2, 10, 8]


@pytest.mark.parametrize("other_steps", [[], [[Played((1,), (2, 3), (True, True))]]])
def test_times_are_not_compared_unless_the_episodes_are_the_same(other_steps):
    timing = Timing([], peak_gb=0, episodes=[[Played((1,), (2, 3), (True, False))]])
    assert "1 sampled and 1 observed" in require_same_episodes(timing, timing)
    with pytest.raises(MeasurementFailed, match="different episodes"):
        require_same_episodes(timing, replace(timing, episodes=other_steps))
