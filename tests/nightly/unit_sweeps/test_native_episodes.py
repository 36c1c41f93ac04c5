"""Episodes on the native engine, for every kind of decoder and in more caches than the unit tests try."""

import pytest

from tests.support.checks.models.episode_checks import PLAYERS, Player, assert_episodes_equal_the_naive_ones


@pytest.mark.parametrize("name", sorted(PLAYERS))
def test_turns_equal_the_naive_ones_whatever_is_preempted(name, tmp_path, monkeypatch):
    assert assert_episodes_equal_the_naive_ones(Player(name, tmp_path), monkeypatch, rounds=6)
