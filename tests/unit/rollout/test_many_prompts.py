"""The host's work does not grow with the prompts and samples, and saving it changes no sample."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opsd.config import RolloutSettings
from opsd.rollout.native.engine import NativeEngine
from opsd.rollout.native.kv_cache import KVCache
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.requests import Request, SampleState
from opsd.types import Prompt
from tests.support import checkpoints
from tests.support.checks.models.decoding_checks import watch, with_runner
from tests.support.parts import make_models, sampled_ids

SETTINGS = RolloutSettings(max_new_tokens=20)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("model"), stop_ids=checkpoints.MANY_STOP_IDS[:12])


@pytest.fixture(scope="module")
def engine(checkpoint):
    return make_models(checkpoint).rollout_engine


class OperationCount(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += 1
        return function(*args, **(kwargs or {}))


def make_prompts(count, shared=0):
    """Make prompts that begin with the same `shared` tokens, and go on with 2 to 6 of their own."""
    prompts = []
    for number in range(count):
        ids = [*range(shared), *[100 + number] * (2 + number % 5)]
        prompts.append(Prompt(torch.tensor(ids), (), ()))
    return prompts


def seeds_for(prompts):
    return [[number] for number in range(len(prompts))]


def test_a_rollout_takes_as_many_operations_for_sixty_prompts_as_for_six(engine):
    settings = RolloutSettings(max_new_tokens=3, min_new_tokens=3)

    def operations(count):
        prompts = make_prompts(count)
        with torch.no_grad():
            prefill = engine.backbone.prefill(prompts)
        with OperationCount() as counter:
            engine.sample(prompts, seeds_for(prompts), settings, prefill)
        return counter.operations

    operations(2)  # the first rollout sets things up
    assert operations(60) == operations(6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_prompts_that_begin_alike_share_whole_pages_and_sample_as_they_do_alone(checkpoint, monkeypatch, device):
    """Their first page has more readers than one program takes."""
    engine = make_models(checkpoint, {"student.dtype": "float32"}, device, device).rollout_engine
    prompts = make_prompts(7, shared=70)
    seeds = [range(10 * number, 10 * number + 10) for number in range(7)]
    settings = RolloutSettings(max_new_tokens=6, min_new_tokens=2)
    plans = watch(monkeypatch, ModelRunner, "load")
    together = sampled_ids(engine, prompts, seeds, settings)

    layout, _ = plans[0]
    assert sorted(np.diff(layout.starts)) == [1] * 70 + [6] + [10] * 7 + [64]
    assert len(set(layout.pages)) == 70 + 7 + 1
    assert together == [sampled_ids(engine, [prompts[n]], [seeds[n]], settings)[0] for n in range(7)]


def test_a_shared_page_is_freed_with_its_last_prompt():
    cache = KVCache(torch.zeros(1, 2, 5, 1, 2, 4))
    requests = [Request(prompt, [SampleState(0)]) for prompt in make_prompts(2, shared=1)]
    cache.add_prompts(requests, [np.array([0, 1, 2]), np.array([0, 1, 3, 4])], torch.zeros(1, 2, 1, 5, 4))
    counts = [(cache.num_prompt_pages, cache.num_free_pages)]
    for request in requests:
        cache.drop_prompt(request)
        counts.append((cache.num_prompt_pages, cache.num_free_pages))
    assert counts == [(3, 2), (2, 3), (0, 5)]


def test_a_large_batch_goes_on_past_a_few_ended_samples_and_samples_the_same(engine, monkeypatch):
    prompts = make_prompts(100)
    plans = watch(monkeypatch, ModelRunner, "load")
    samples = sampled_ids(engine, prompts, seeds_for(prompts), SETTINGS)
    plans_with_idle_rows = len(plans)

    plans.clear()
    monkeypatch.setattr("opsd.rollout.native.engine._MAX_ENDED_FRACTION", 0)
    assert sampled_ids(engine, prompts, seeds_for(prompts), SETTINGS) == samples
    assert plans_with_idle_rows < len(plans)


@pytest.mark.parametrize("budget", [1, 70, 160])
def test_batches_of_prompts_start_within_a_small_cache(engine, monkeypatch, budget):
    prompts = make_prompts(12, shared=18)
    seeds = [range(number, number + number % 3) for number in range(12)]  # some prompts have no sample
    expected = sampled_ids(engine, prompts, seeds, SETTINGS)

    starts = watch(monkeypatch, NativeEngine, "_prefill")
    cramped = with_runner(replace(engine, headroom=1), page_size=4)
    assert sampled_ids(cramped, prompts, seeds, RolloutSettings(max_new_tokens=20, max_cache_tokens=budget)) == expected
    batch_sizes = [len(requests) for requests, *_ in starts]
    assert len(batch_sizes) > 1
    assert (max(batch_sizes) > 1) == (budget > 1)
