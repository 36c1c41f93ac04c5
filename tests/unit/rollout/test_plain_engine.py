"""Episodes on the plain path, against turns that are each sampled alone from the whole history."""

from concurrent.futures import Future
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.planning.pass_memory import useful_cache_tokens
from tests.support import architectures, checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.checks.models.plain_episodes import (
    SETTINGS,
    assert_plays_as_naively,
    assert_trains_on_pictures_as_the_processor_shows_them,
    make_episodes,
    plain_engine,
)
from tests.support.parts import count_calls
from tests.support.scripted_episodes import ScriptedEpisode, play_naively, prompt_of, turns_of


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its model's sliding window is shorter than an observation."""
    return plain_engine(architectures.text(tmp_path_factory.mktemp("gemma2"), "gemma2", stop_ids=MANY_STOP_IDS))


def test_the_others_go_on_while_one_waits_and_no_id_is_read_twice(engine):
    family = engine.backbone.family
    slow_tool = Future()

    def on_turn(episode):
        if episode is episodes[3] and len(episode.turns) == 4:
            slow_tool.set_result(None)
        return slow_tool if episode is episodes[0] else None

    episodes = make_episodes(family, on_turn)
    calls = count_calls(engine.backbone.transformers_forward.model)
    engine.play(episodes, SETTINGS)
    shapes = [keywords["input_ids"].shape for _, keywords in calls]
    prompt_ids = len(episodes[0].prompt) + len(episodes[3].prompt)
    assert sum(shape.numel() for shape in shapes) == prompt_ids + sum(len(one.transcript) - 1 for one in episodes)
    assert (3, 1) in shapes  # a first turn's samples, side by side

    expected = make_episodes(family)
    play_naively(engine, expected, SETTINGS)
    assert turns_of(episodes) == turns_of(expected)


@pytest.mark.parametrize(("cache_tokens", "most_at_once"), [(10, 1), (2100, 2)])
def test_no_more_episodes_are_under_way_than_fit_the_cache(engine, monkeypatch, cache_tokens, most_at_once):
    under_way = []

    def on_turn(_):
        under_way.append(sum(bool(episode.turns) and not episode.has_ended for episode in episodes))

    episodes = make_episodes(engine.backbone.family, on_turn)
    # As if no tool had answered yet, so that the engine begins all that it may.
    monkeypatch.setattr("opsd.rollout.plain_engine.SimpleQueue", _SeeminglyEmptyQueue)
    engine.play(episodes, SETTINGS.model_copy(update={"max_cache_tokens": cache_tokens}))
    assert all(episode.has_ended for episode in episodes)
    assert max(under_way) == most_at_once


class _SeeminglyEmptyQueue(SimpleQueue):
    def empty(self):
        return True


def test_a_cache_that_cannot_take_several_ids_is_filled_again(tmp_path):
    engine = plain_engine(architectures.text(tmp_path, "mamba", stop_ids=MANY_STOP_IDS, num_hidden_layers=1))
    assert not engine.backbone.family.cache_resumes
    assert_plays_as_naively(engine)


def test_pictures_are_played_and_trained_on_at_their_own_positions(tmp_path):
    checkpoint = checkpoints.qwen_vl(tmp_path, stop_ids=MANY_STOP_IDS)
    engine = plain_engine(checkpoint)
    assert engine.backbone.family.cache_resumes
    assert_plays_as_naively(engine)
    assert_trains_on_pictures_as_the_processor_shows_them(checkpoint, engine.backbone)


def test_a_picture_that_cross_attention_would_show_to_earlier_turns_is_refused(tmp_path):
    engine = plain_engine(architectures.VISION["mllama"](tmp_path))
    family = engine.backbone.family
    episode = ScriptedEpisode(family, prompt_of(family, "Guess."), 0, [[3, "Look."]])
    with pytest.raises(UserError, match="an observation has an image, which this model cannot be trained on"):
        engine.play([episode], SETTINGS)


@pytest.mark.parametrize(("environment", "samples"), [(None, 3), ("tests.support.games:Echo", 12)])
def test_a_plan_counts_the_caches_of_all_episodes_and_otherwise_those_of_one_prompt(engine, environment, samples):
    profile = SimpleNamespace(family=engine.backbone.family, recurrent_state_tokens=0)
    settings = RolloutSettings(environment=environment, samples_per_prompt=3, max_new_tokens=90)
    assert useful_cache_tokens(profile, settings, prompts=4, prompt_length=10) == samples * 100
