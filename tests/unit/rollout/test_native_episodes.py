"""The native engine keeps an episode's cache between its turns, and that changes no turn."""

import weakref
from concurrent.futures import ALL_COMPLETED, Future
from dataclasses import replace

import pytest
import torch

from opsd.errors import UserError
from opsd.models import GatheredAttention, PackedBackbone
from opsd.rollout.native import engine as native_engine
from opsd.rollout.native import pending_calls
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from opsd.types import FinishReason
from tests.support.checks.models.decoding_checks import watch, with_runner
from tests.support.checks.models.episode_checks import (
    Player,
    ScriptedEpisode,
    answered,
    assert_episodes_equal_the_naive_ones,
    turns_of,
)
from tests.support.graphs import counting_runner


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    """Tests share it, so none may leave it changed."""
    return Player("Llama", tmp_path_factory.mktemp("player"))


@pytest.fixture(scope="module")
def expected(player):
    return turns_of(player.play_naively())


def test_turns_of_text_equal_the_naive_ones_whatever_is_preempted(player, expected, monkeypatch):
    assert assert_episodes_equal_the_naive_ones(player, monkeypatch, rounds=3) == {"decoding", "paused", "answered"}
    reasons = {turn.finish_reason for turns in expected for turn in turns}
    assert reasons == {FinishReason.STOP_ID, FinishReason.STOP_STRING, FinishReason.LENGTH}


@pytest.mark.parametrize("name", ["Qwen3-VL", "Qwen3.5"])
def test_turns_after_images_equal_the_naive_ones(name, tmp_path, monkeypatch):
    assert assert_episodes_equal_the_naive_ones(Player(name, tmp_path), monkeypatch, rounds=1, min_new_tokens=3)


def test_episodes_take_turns_at_fewer_rows_and_in_the_least_cache(player, expected, monkeypatch):
    assert turns_of(player.play(max_cache_tokens=1)) == expected
    monkeypatch.setattr(native_engine, "MAX_DECODE_BATCH_SIZE", 2)
    steps = watch(monkeypatch, ModelRunner, "step")
    assert turns_of(player.play()) == expected
    assert max(len(ids) for ids, _ in steps) == 2


def test_no_token_is_read_twice_and_a_given_prefill_keeps_its_graph(player, expected):
    backbone = player.engine.backbone
    prefill = backbone.prefill(player.prompts)
    keys = prefill.states[0][0].detach().clone()
    with pytest.MonkeyPatch.context() as patch:
        prefills = watch(patch, PackedBackbone, "prefill")
        steps = watch(patch, ModelRunner, "step")
        embedded = []
        embedding = backbone.decoder.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, ids, __: embedded.append(ids[0].numel())):
            episodes = player.play(prefill=prefill)

    assert turns_of(episodes) == expected
    assert not prefills
    assert sum(embedded) == sum(len(episode.transcript) - 1 for episode in episodes)
    observations = sum(len(turns) - 1 for turns in expected)
    assert len(embedded) - len(steps) <= observations / 2  # they share passes
    assert torch.equal(prefill.states[0][0], keys)
    (gradient,) = torch.autograd.grad(prefill.hidden.square().sum(), embedding.weight)
    assert gradient.any()


def test_a_pass_keeps_to_the_budget_and_copies_a_prompt_once(player, monkeypatch):
    prompt = player.prompts[0]
    observation = player.observation(1)
    monkeypatch.setattr(player, "observation", lambda _: observation)
    monkeypatch.setattr(ScriptedEpisode, "turn_cap", 1)
    fed = 1 + len(observation)
    prefill = player.engine.backbone.prefill([prompt])

    def passes(budget):
        """Return the queries and the keys of each pass over five episodes' only observations."""
        episodes = [ScriptedEpisode(player, prompt, 3 * number, lambda _: answered()) for number in range(5)]
        with pytest.MonkeyPatch.context() as patch:
            attended = watch(patch, GatheredAttention, "__call__")
            replace(player.engine, prefill_tokens=budget).play(episodes, player.settings, prefill)
        return [(query.shape[2], keys[0].shape[2]) for query, keys, *_ in attended[::2]]  # it has two layers

    assert passes(len(prompt) + 5 * fed) == [(5 * fed, len(prompt) + 5 * fed)]
    assert passes(len(prompt) + 3 * fed) == [(count * fed, len(prompt) + count * fed) for count in (3, 2)]


@pytest.mark.parametrize("cache_tokens", [None, 1])
def test_the_others_play_to_their_ends_while_a_tool_runs(player, expected, monkeypatch, cache_tokens):
    """The first episode's first call is answered only when the engine blocks on it alone."""
    slow_call = Future()
    episodes = player.episodes(lambda episode: answered() if episode.seed or slow_call.done() else slow_call)
    wait = pending_calls.wait
    timed_waits = []
    ended_meanwhile = []

    def watched_wait(futures, timeout=None, **options):
        if timeout is not None:
            timed_waits.append(slow_call in futures)
            return wait(futures, 0)
        if not any(future.done() for future in futures):
            ended_meanwhile.append([episode.has_ended for episode in episodes])
            slow_call.set_result(None)
        return wait(futures, **options)

    monkeypatch.setattr(pending_calls, "wait", watched_wait)
    player.engine.play(episodes, player.settings.model_copy(update={"max_cache_tokens": cache_tokens}))
    assert ended_meanwhile == [[False] + [True] * 8]
    assert timed_waits == [True]  # once a call has overrun, no other is waited for
    assert turns_of(episodes) == expected


def test_the_batches_do_not_depend_on_when_prompt_tools_answer(player, monkeypatch):
    """A late call is answered only when the engine waits for it."""
    wait = pending_calls.wait

    def answering_wait(futures, timeout=None, return_when=ALL_COMPLETED):
        late = [future for future in futures if not future.done()]
        for future in late if return_when == ALL_COMPLETED else late[-1:]:
            future.set_result(None)
        return wait(futures, timeout, return_when)

    def batches(is_late, **changes):
        fed = []
        embedding = player.engine.backbone.decoder.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, ids, __: fed.append(ids[0].tolist())):
            engine = replace(player.engine, **changes)
            player.play(engine, lambda episode: Future() if is_late(episode.seed) else answered())
        return fed

    monkeypatch.setattr(pending_calls, "wait", answering_wait)
    at_once = batches(lambda seed: False)
    assert batches(lambda seed: True) == at_once
    assert batches(lambda seed: seed % 2) == at_once
    assert batches(lambda seed: True, grace=None) == at_once


def test_waiting_is_limited_in_all_and_not_for_each_call(monkeypatch):
    clock = [0.0]
    limits = []
    wait = pending_calls.wait

    def slow_wait(futures, timeout):
        limits.append(timeout)
        clock[0] += min(timeout, 0.25)
        return wait(futures if timeout >= 0.25 else [Future()], 0)

    monkeypatch.setattr(pending_calls, "monotonic", lambda: clock[0])
    monkeypatch.setattr(pending_calls, "wait", slow_wait)
    calls = pending_calls.PendingCalls(grace=0.5)
    for sample in range(5):
        calls.add(sample, answered())
        assert calls.join(is_idle=False) == [sample]
    assert limits == pytest.approx([0.5, 0.275, 0.05])


def test_an_error_from_an_environment_frees_the_cache(player, expected, monkeypatch):
    pools = []
    load = TorchPagedAttention.load

    def watched_load(attention, pool, *arguments):
        pools.append(weakref.ref(pool))
        load(attention, pool, *arguments)

    def broken():
        raise UserError("The game is broken.")

    monkeypatch.setattr(TorchPagedAttention, "load", watched_load)
    episodes = player.episodes()
    episodes[3].observe = broken
    with pytest.raises(UserError, match="broken") as raised:
        player.engine.play(episodes, player.settings)
    assert raised.traceback
    assert {pool() for pool in pools} == {None}
    assert turns_of(player.play()) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", ["Llama", "Qwen3-VL", "Qwen3.5"])
def test_turns_under_graphs_equal_the_naive_ones_and_repeat_in_bfloat16(name, tmp_path, device):
    devices = {"device": device, "teacher_device": device}
    player = Player(name, tmp_path, {"student.dtype": "float32"}, **devices)
    runner = counting_runner(player.engine.backbone)
    assert turns_of(player.play(with_runner(player.engine, runner))) == turns_of(player.play_naively())
    assert runner.graphs.replays
    assert not runner.graphs.have_failed

    player = Player(name, tmp_path, {"student.dtype": "bfloat16"}, **devices)
    assert turns_of(player.play()) == turns_of(player.play())


def test_a_run_can_choose_to_wait_for_slow_tools(player, tmp_path):
    assert player.engine.grace == pending_calls.GRACE_SECONDS
    assert Player("Llama", tmp_path, {"rollout.wait_for_slow_tools": True}).engine.grace is None
