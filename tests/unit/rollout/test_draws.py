import pytest
import torch

from opsd.config import RolloutSettings
from opsd.rollout.draw_backends import select_draws, try_triton_draws
from opsd.rollout.draws import TorchDraws
from tests.support.draws import (
    DRAW_SETTINGS,
    assert_broken_rows_are_marked,
    assert_draws_as_the_naive_race_does,
    assert_triton_finds_the_nucleus,
    draw,
)
from tests.support.parts import CPU

DTYPES = [torch.float32, torch.bfloat16]
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def draws_of_a_run(device, dtype, width):
    """Return the draws that opsd chooses, which on a GPU must be Triton's."""
    draws = select_draws(device, dtype, width)
    assert (draws is TorchDraws) == (device.type == "cpu")
    return draws


@ON_EACH_DEVICE
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_draws_are_those_of_the_naive_race(device, dtype):
    for width in (256, 1025):
        draws = draws_of_a_run(device, dtype, width)
        for settings in DRAW_SETTINGS:
            assert_draws_as_the_naive_race_does(draws, device, dtype, width, settings)
    assert_broken_rows_are_marked(draws, device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_draws_are_those_of_the_naive_race_at_a_real_vocabulary(device, dtype):
    draws = draws_of_a_run(device, dtype, 151_936)
    for settings in DRAW_SETTINGS:
        assert_draws_as_the_naive_race_does(draws, device, dtype, 151_936, settings)
    if device.type == "cuda":  # Triton's interpreter has a test of its own
        assert_triton_finds_the_nucleus(device, dtype, 151_936)


@ON_EACH_DEVICE
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_softmax(device, varied):
    """Of the four blocks, one is barred and the last is short."""
    count = 40_000
    logits = torch.full([52], -torch.inf)
    logits[[0, 2, 15, 32, 34, 51]] = torch.tensor([2.0, 0.0, -1.0, 1.0, 0.5, -2.0])
    inputs = {"seeds": [0] * count, "positions": [0] * count} | {varied: range(count)}
    tokens = draw(draws_of_a_run(device, torch.float32, 52), logits.to(device).expand(count, -1), **inputs).cpu()

    def assert_shares(outcomes, expected):
        shares = outcomes.bincount(minlength=len(expected)) / len(outcomes)
        assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / len(outcomes)).sqrt()).all()

    expected = logits.softmax(0)
    assert_shares(tokens, expected)
    assert_shares(52 * tokens[::2] + tokens[1::2], expected.outer(expected).flatten())  # neighbours are independent


def test_a_step_draws_the_same_however_far_ahead_its_noise_was_drawn(monkeypatch):
    monkeypatch.setattr("opsd.rollout.draws._NOISE_CHUNK_SIZE", 200)  # three steps' worth
    logits = torch.zeros(3, 40)
    draws = TorchDraws(torch.arange(3), torch.tensor([0, 4, 9]), 8, RolloutSettings())
    for step in range(8):
        expected = draw(TorchDraws, logits, range(3), [step, 4 + step, 9 + step])
        assert torch.equal(draws(logits.clone(), step), expected)


def ignoring_top_p(keys, positions, steps, settings):
    return TorchDraws(keys, positions, steps, RolloutSettings(temperature=settings.temperature))


def with_other_noise(keys, positions, steps, settings):
    return TorchDraws(keys, positions + 1, steps, settings)


def without_a_compiler(keys, positions, steps, settings):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [(ignoring_top_p, "draw with top_p is not"), (with_other_noise, "draw is not"), (without_a_compiler, "C compiler")],
)
def test_kernels_that_fail_their_trial_are_not_used(monkeypatch, caplog, kernels, reason):
    monkeypatch.setattr("opsd.rollout.triton_draws.TritonDraws", kernels)
    assert try_triton_draws(CPU, torch.bfloat16, 3000) is TorchDraws
    assert caplog.text.count("without Triton's kernels") == 1
    assert reason in caplog.text


def test_kernels_that_pass_their_trial_are_used(monkeypatch, caplog):
    class SoundDraws(TorchDraws):
        pass

    monkeypatch.setattr("opsd.rollout.triton_draws.TritonDraws", SoundDraws)
    assert try_triton_draws(CPU, torch.bfloat16, 3000) is SoundDraws
    assert not caplog.text
