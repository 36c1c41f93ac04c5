"""However samples are scheduled, paged and recorded, each is what a lone forward would draw from its seed."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from opsd.config.methods import RolloutSettings
from opsd.errors import UserError
from opsd.models import PackedBackbone
from opsd.rollout.native import engine as native_engine
from opsd.rollout.native.paged_attention import TorchPagedAttention
from opsd.rollout.native.runner import ModelRunner
from opsd.rollout.native.scheduler import Scheduler
from tests.support import checkpoints
from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.files import write_rows_for
from tests.support.graphs import Tape, counting_runner
from tests.support.parts import make_groups, make_models

FAMILIES = pytest.mark.parametrize(
    ("build", "takes", "settings"),
    [
        (checkpoints.llava_onevision, ("image",), {"student.lora": {"r": 2}}),
        (checkpoints.qwen_vl, ("image", "frames"), {}),
        (checkpoints.text_model, (), {}),
        (partial(checkpoints.qwen3_vl, model_type="qwen3_5"), ("image", "frames"), {}),
        (partial(checkpoints.text_model, model_type="qwen3_moe"), (), {"student.lora": {"r": 2}}),
    ],
    ids=["LLaVA-OV with LoRA", "Qwen2-VL", "Llama", "Qwen3.5", "Qwen3-MoE with LoRA"],
)


def sample(engine, groups, samples=3, **settings):
    seeds = [[samples * number + n for n in range(samples)] for number in range(len(groups))]
    settings = RolloutSettings(**{"max_new_tokens": 30, "samples_per_prompt": samples} | settings)
    return engine.sample([group.student for group in groups], seeds, settings)


def with_runner(engine, runner=None, page_size=64, **changes):
    other = replace(engine, **changes)
    vars(other)["runner"] = runner or ModelRunner(engine.backbone, TorchPagedAttention(page_size))
    return other


def watch(monkeypatch, owner, name):
    """A list that gains each call's arguments, without the object."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda own, *given: calls.append(given) or original(own, *given))
    return calls


def lengths_of(samples):
    return [len(ids) for group in samples for ids in group]


def test_the_decoder_is_fed_only_samples_that_go_on(student, rows, monkeypatch):
    models, steps = make_models(student), watch(monkeypatch, ModelRunner, "step")
    lengths = lengths_of(sample(models.rollout_engine, make_groups(models, rows)))
    fed = [len(ids) for ids, _ in steps]
    assert fed == [sum(length > step for length in lengths) for step in range(1, max(lengths))] and fed[-1] < 3


def test_a_waiting_sample_takes_the_place_of_one_that_has_ended(student, rows, monkeypatch):
    models = make_models(student)
    groups = make_groups(models, rows)
    expected, steps = sample(models.rollout_engine, groups), watch(monkeypatch, ModelRunner, "step")
    monkeypatch.setattr(native_engine, "MOST_ROWS", 4)
    assert sample(models.rollout_engine, groups) == expected
    fed = [len(ids) for ids, _ in steps]
    assert fed == sorted(fed, reverse=True) and fed[0] == 4 and sum(fed) == sum(lengths_of(expected)) - 21


@pytest.mark.parametrize("samples", [1, 8, 64])
def test_a_group_reads_its_prompts_pages_once_and_each_sample_only_its_own(student, rows, monkeypatch, samples):
    models, plans = make_models(student), watch(monkeypatch, ModelRunner, "load")
    group = make_groups(models, rows)[0]
    sample(with_runner(models.rollout_engine, page_size=4), [group], samples, min_new_tokens=9, max_new_tokens=9)
    read = [int(tokens) for layout, _ in plans for tokens in layout.filled.sum(1)]
    assert read == [len(group.student) + samples * step for step in range(1, 9)]


@FAMILIES
def test_pages_bursts_and_preemption_change_no_sample(tmp_path, monkeypatch, build, takes, settings):
    models = make_models(build(tmp_path / "model", stop_ids=MANY_STOP_IDS[:12]), settings)
    groups, draw = make_groups(models, write_rows_for(takes, tmp_path))[:4], random.Random(0)
    options = {"min_new_tokens": 3, "max_new_tokens": 24, "stop": ["e"]}
    expected, preempted = sample(models.rollout_engine, groups, **options), watch(monkeypatch, Scheduler, "_preempt")
    longest, state = max(len(group.student) for group in groups), models.student.network.family.recurrent_state_tokens
    for budget in (1, longest + 30 + 6 * state, longest + 50 + 6 * state):
        size, burst = draw.choice([2, 5]), draw.choice([1, 3, 8])
        engine = with_runner(models.rollout_engine, page_size=size, burst=burst, headroom=1)
        assert sample(engine, groups, max_cache_tokens=budget, **options) == expected
    assert preempted


def test_the_cache_stays_within_its_budget_and_is_let_go_of(student, rows, monkeypatch):
    models, loads = make_models(student), watch(monkeypatch, TorchPagedAttention, "load")
    sample(engine := with_runner(models.rollout_engine, page_size=8), make_groups(models, rows), max_cache_tokens=400)
    assert {pool.shape[2] * pool.shape[4] for pool, _, _ in loads} == {400}
    assert not engine.runner.attention._layers and not hasattr(engine.runner, "_cache")


def test_a_prompt_is_read_only_when_its_samples_are_due(student, rows, monkeypatch):
    models, events = make_models(student), []
    for owner, name in ((PackedBackbone, "prefill"), (ModelRunner, "load")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, own=original: events.append(own.__name__) or own(*given))
    sample(replace(models.rollout_engine, prefill_tokens=1), make_groups(models, rows), max_cache_tokens=1)
    assert events.count("prefill") == 7 and events[:2] == ["prefill", "load"]


def test_logits_that_break_within_a_burst_are_reported(student, rows):
    models, calls = make_models(student), []

    def breaking(_, __, states):
        calls.append(None)
        return states * (torch.nan if len(calls) > 2 else 1)

    models.student.network.decoder.norm.register_forward_hook(breaking)
    with pytest.raises(UserError, match="logits are not finite"):
        sample(replace(models.rollout_engine, burst=8), make_groups(models, rows), top_p=0.9)


def test_a_step_takes_at_most_half_of_the_operations_that_transformers_takes(tmp_path):
    backbone = make_models(
        checkpoints.text_model(tmp_path, model_type="qwen3", layers=8), {"student.dtype": "bfloat16"}
    ).student.network
    counts, ids = [], torch.arange(5)
    for step in (backbone.decoding_step(), backbone._stock_step):
        with torch.inference_mode(), Tape() as tape:
            step(ids, ids, attention=lambda layer, query, *_: query, recurrence=None)
        counts.append(sum(not function.is_view for function, *_ in tape.operations))
    assert 2 * counts[0] <= counts[1]


@pytest.mark.parametrize("fewest", [0, 10**9], ids=["weights in place", "joined weights"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_a_step_gives_transformers_hidden_states(tmp_path, monkeypatch, model_type, fewest):
    monkeypatch.setattr("opsd.models.layers.cpu_matmul._FEWEST_WEIGHTS", fewest)
    backbone, ids = (
        make_models(checkpoints.text_model(tmp_path, model_type=model_type)).student.network,
        torch.arange(5),
    )

    def attention(layer, query, key, value, scale):
        return query * scale + (key - value * layer).repeat_interleave(query.shape[1] // key.shape[1], dim=1)

    with torch.no_grad():
        for weight in backbone.parameters():  # biases start as zeros, and norms as ones
            weight += 0.1 * torch.randn_like(weight)
        steps = backbone.decoding_step(), backbone._stock_step
        torch.testing.assert_close(*(step(ids, ids * 7, attention=attention, recurrence=None) for step in steps))


@FAMILIES
def test_a_recorded_step_samples_the_same(tmp_path, build, takes, settings):
    models = make_models(build(tmp_path / "model", stop_ids=MANY_STOP_IDS), settings)
    groups, runner = make_groups(models, write_rows_for(takes, tmp_path)), counting_runner(models.student.network)
    assert sample(with_runner(models.rollout_engine, runner, burst=8), groups) == sample(models.rollout_engine, groups)
    assert 2 <= runner.graphs.recordings <= 3 and runner.graphs.replays >= 8


def test_sampling_goes_on_when_a_graph_cannot_be_recorded(student, rows, caplog):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    models = make_models(student)
    groups, runner = make_groups(models, rows), counting_runner(models.student.network)
    runner.graphs.record = refuse
    assert sample(with_runner(models.rollout_engine, runner), groups) == sample(models.rollout_engine, groups)
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_graphs_last_until_the_weights_move(student, rows, monkeypatch, device, dtype):
    monkeypatch.setattr("opsd.models.layers.cpu_matmul._FEWEST_WEIGHTS", 0)  # as on a GPU, no weight is copied
    models = make_models(student, {"student.dtype": dtype}, device, device)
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
