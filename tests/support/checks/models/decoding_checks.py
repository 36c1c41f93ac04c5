"""Checks that scheduling, paging and recording change no sample of the native engine."""

import random
from dataclasses import replace
from functools import partial

from opsd.config.methods import RolloutSettings
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.native.scheduler import Scheduler
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import write_rows_for
from tests.support.graphs import counting_runner
from tests.support.parts import make_groups, make_models, sampled_ids

_LORA = {"student.lora": {"r": 2}}
# By name: how to build the model, the media that its rows have, and the run's settings.
DECODERS = {
    "LLaVA-OV with LoRA": (checkpoints.llava_onevision, ("image",), _LORA),
    "Qwen2-VL": (checkpoints.qwen_vl, ("image", "frames"), {}),
    "Llama": (checkpoints.text_model, (), {}),
    "Qwen3.5": (partial(checkpoints.qwen3_vl, model_type="qwen3_5"), ("image", "frames"), {}),
    "Qwen3-MoE with LoRA": (partial(checkpoints.text_model, model_type="qwen3_moe"), (), _LORA),
}


def sample(engine, groups, samples=3, **settings):
    """Draw so many samples of each group, each from a seed of its own. `settings` are keys of `rollout`."""
    seeds = [[samples * number + n for n in range(samples)] for number in range(len(groups))]
    rollout = RolloutSettings(**{"max_new_tokens": 30, "samples_per_prompt": samples} | settings)
    return sampled_ids(engine, [group.student for group in groups], seeds, rollout)


def with_runner(engine, runner=None, page_size=64, **changes):
    """Copy the engine, with the given runner or with one that attends in plain torch."""
    copy = replace(engine, **changes)
    vars(copy)["runner"] = runner or ModelRunner(engine.backbone, TorchPagedAttention(page_size))
    return copy


def watch(monkeypatch, owner, name):
    """Return a list that gains the arguments of each call of a method, without the object."""
    calls = []
    original = getattr(owner, name)

    def watched(instance, *arguments):
        calls.append(arguments)
        return original(instance, *arguments)

    monkeypatch.setattr(owner, name, watched)
    return calls


def assert_pages_bursts_and_preemption_change_no_sample(name, folder, monkeypatch):
    models, groups = _models_and_groups(name, folder, MANY_STOP_IDS[:12])
    groups = groups[:4]
    options = {"min_new_tokens": 3, "max_new_tokens": 24, "stop": ["e"]}
    expected = sample(models.rollout_engine, groups, **options)

    preempted = watch(monkeypatch, Scheduler, "_preempt")
    longest_prompt = max(len(group.student) for group in groups)
    state_tokens = models.student.network.family.recurrent_state_tokens
    rng = random.Random(0)
    for budget in (1, longest_prompt + 30 + 6 * state_tokens, longest_prompt + 50 + 6 * state_tokens):
        page_size = rng.choice([2, 5])
        burst = rng.choice([1, 3, 8])
        engine = with_runner(models.rollout_engine, page_size=page_size, burst=burst, headroom=1)
        assert sample(engine, groups, max_cache_tokens=budget, **options) == expected
    assert preempted


def assert_a_recorded_step_samples_the_same(name, folder):
    models, groups = _models_and_groups(name, folder, MANY_STOP_IDS)
    runner = counting_runner(models.student.network)
    # With this length, some samples end in the first burst, and others go on in a smaller batch.
    expected = sample(models.rollout_engine, groups, min_new_tokens=6)
    assert sample(with_runner(models.rollout_engine, runner, burst=8), groups, min_new_tokens=6) == expected
    assert 2 <= runner.graphs.recordings <= 3
    assert runner.graphs.replays >= 8


def _models_and_groups(name, folder, stop_ids):
    build, media, settings = DECODERS[name]
    models = make_models(build(folder / "model", stop_ids=stop_ids), settings)
    return models, make_groups(models, write_rows_for(media, folder))
