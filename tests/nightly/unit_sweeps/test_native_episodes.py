"""Episodes on the native engine, for every kind of decoder and in more caches than the unit tests try."""

import random
from concurrent.futures import Future, wait

import pytest

from opsd.rollout.native import engine as native_engine
from opsd.rollout.native import pending_calls
from tests.support.checks.models.decoding_checks import with_runner
from tests.support.checks.models.episode_checks import PLAYERS, Player, assert_episodes_equal_the_naive_ones, turns_of


@pytest.mark.parametrize("name", sorted(PLAYERS))
def test_turns_equal_the_naive_ones_whatever_is_preempted(name, tmp_path, monkeypatch):
    assert assert_episodes_equal_the_naive_ones(Player(name, tmp_path), monkeypatch, rounds=6)


@pytest.mark.parametrize("name", ["Llama", "Qwen3.5"])
def test_turns_equal_the_naive_ones_whenever_slow_tools_answer(name, tmp_path, monkeypatch):
    player = Player(name, tmp_path)
    expected = turns_of(player.play_naively())
    rng = random.Random(0)

    class SlowCall(Future):
        def done(self):
            if not super().done() and rng.random() < 0.3:
                self.set_result(None)
            return super().done()

    def answering_wait(futures, timeout=None, **options):
        if timeout is None and not any(future.done() for future in futures):
            rng.choice(list(futures)).set_result(None)
        return wait(futures, 0)

    monkeypatch.setattr(pending_calls, "wait", answering_wait)
    state_tokens = player.engine.backbone.family.recurrent_state_tokens
    for _ in range(10):
        monkeypatch.setattr(native_engine, "MAX_DECODE_BATCH_SIZE", rng.choice([1, 3, 512]))
        choices = {"page_size": [2, 5, 64], "burst": [1, 3, 8], "headroom": [1, 256], "prefill_tokens": [1, 500]}
        engine = with_runner(player.engine, **{key: rng.choice(values) for key, values in choices.items()})
        budget = rng.randrange(1, 1000 + 20 * state_tokens)
        assert turns_of(player.play(engine, lambda _: SlowCall(), max_cache_tokens=budget)) == expected
