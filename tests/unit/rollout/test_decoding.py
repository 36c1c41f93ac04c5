"""However samples are scheduled, paged and recorded, each is what a lone forward would draw from its seed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from opsd.errors import UserError
from opsd.models import PackedBackbone
from opsd.rollout.native import engine as native_engine
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from tests.support.checks.models.decoding_checks import (
    assert_a_recorded_step_samples_the_same,
    assert_pages_bursts_and_preemption_change_no_sample,
    sample,
    watch,
    with_runner,
)
from tests.support.graphs import counting_runner
from tests.support.parts import make_groups, make_models


@pytest.fixture(scope="module")
def models(student):
    """Tests share these, so none may leave them changed."""
    return make_models(student)


@pytest.fixture(scope="module")
def groups(models, rows):
    return make_groups(models, rows)


@pytest.fixture(scope="module")
def expected(models, groups):
    """The samples of the engine as it comes."""
    return sample(models.rollout_engine, groups)


def lengths_of(samples):
    return [len(ids) for group in samples for ids in group]


def test_the_decoder_is_fed_only_samples_that_go_on(models, groups, monkeypatch):
    steps = watch(monkeypatch, ModelRunner, "step")
    lengths = lengths_of(sample(models.rollout_engine, groups))
    fed = [len(ids) for ids, _ in steps]
    assert fed == [sum(length > step for length in lengths) for step in range(1, max(lengths))] and fed[-1] < 3


def test_a_waiting_sample_takes_the_place_of_one_that_has_ended(models, groups, expected, monkeypatch):
    steps = watch(monkeypatch, ModelRunner, "step")
    monkeypatch.setattr(native_engine, "MAX_DECODE_BATCH_SIZE", 4)
    assert sample(models.rollout_engine, groups) == expected
    fed = [len(ids) for ids, _ in steps]
    assert fed == sorted(fed, reverse=True) and fed[0] == 4 and sum(fed) == sum(lengths_of(expected)) - 21


@pytest.mark.parametrize("samples", [1, 8, 64])
def test_a_group_reads_its_prompts_pages_once_and_each_sample_only_its_own(models, groups, monkeypatch, samples):
    plans = watch(monkeypatch, ModelRunner, "load")
    sample(with_runner(models.rollout_engine, page_size=4), groups[:1], samples, min_new_tokens=9, max_new_tokens=9)
    read = [int(tokens) for layout, _ in plans for tokens in layout.filled.sum(1)]
    assert read == [len(groups[0].student) + samples * step for step in range(1, 9)]


def test_pages_bursts_and_preemption_change_no_sample(tmp_path, monkeypatch):
    """Qwen3.5 has both kinds of cache, and positions that do not count its tokens."""
    assert_pages_bursts_and_preemption_change_no_sample("Qwen3.5", tmp_path, monkeypatch)


def test_the_cache_stays_within_its_budget_and_is_let_go_of(models, groups, expected, monkeypatch):
    loads = watch(monkeypatch, TorchPagedAttention, "load")
    engine = with_runner(models.rollout_engine, page_size=8)
    assert sample(engine, groups, max_cache_tokens=400) == expected
    assert {pool.shape[2] * pool.shape[4] for pool, _, _ in loads} == {400}
    assert not engine.runner.attention._layers and not hasattr(engine.runner, "_cache")


def test_a_prompt_is_read_only_when_its_samples_are_due(models, groups, monkeypatch):
    events = []
    for owner, name in ((PackedBackbone, "prefill"), (ModelRunner, "load")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, own=original: events.append(own.__name__) or own(*given))
    sample(replace(models.rollout_engine, prefill_tokens=1), groups, max_cache_tokens=1)
    assert events.count("prefill") == 7 and events[:2] == ["prefill", "load"]


def test_logits_that_break_within_a_burst_are_reported(models, groups):
    calls = []

    def breaking(_, __, states):
        calls.append(None)
        return states * (torch.nan if len(calls) > 2 else 1)

    embedding = models.student.network.decoder.get_input_embeddings()
    with embedding.register_forward_hook(breaking), pytest.raises(UserError, match="logits are not finite"):
        sample(replace(models.rollout_engine, burst=8), groups, top_p=0.9)


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3-MoE with LoRA"])
def test_a_recorded_step_samples_the_same(tmp_path, name):
    assert_a_recorded_step_samples_the_same(name, tmp_path)


def test_sampling_goes_on_when_a_graph_cannot_be_recorded(models, groups, expected, caplog):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    runner = counting_runner(models.student.network)
    runner.graphs.record = refuse
    assert sample(with_runner(models.rollout_engine, runner), groups) == expected
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize(("dtype", "merges"), [("float32", True), ("bfloat16", False)])
def test_graphs_last_until_the_weights_move(student, rows, device, dtype, merges):
    models = make_models(student, {"student.dtype": dtype, "rollout.merge_weights": merges}, device, device)
    groups, runner = make_groups(models, rows), counting_runner(models.student.network)
    recorded, plain = with_runner(models.rollout_engine, runner, burst=8), with_runner(models.rollout_engine)
    weight, counts = models.student.network.decoder.layers[0].mlp.up_proj.weight, []
    for change in (lambda: None, lambda: weight.data.neg_(), lambda: setattr(weight, "data", -weight.data)):
        change()
        same = np.equal(*([hash(ids) for group in sample(each, groups) for ids in group] for each in (recorded, plain)))
        # Other kernels round bfloat16 otherwise, which can turn a close draw.
        assert same.sum() >= (21 if dtype == "float32" else 12)
        counts.append(runner.graphs.recordings - len(runner.graphs._replays))  # those that were thrown away
    assert 0 == counts[0] == counts[1] < counts[2] and runner.graphs.replays >= 24 and not runner.graphs.have_failed
