"""The decoding step, with the weights where they lie or merged into copies."""

import weakref

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from opsd.distributed import WeightStore
from opsd.holders import open_student
from opsd.models import LeanDecoding, merged_weights_bytes
from opsd.models.halves import operations
from opsd.models.layers import cpu_matmul
from opsd.models.layers.delta_net import empty_state
from opsd.setup import load_models
from tests.support import checkpoints
from tests.support.checks.models.decoding_checks import sample, with_runner
from tests.support.checks.models.halves import LORA, SOME_LORA, assert_decoding_matches_float64, models_and_oracle
from tests.support.compiling import count_compilations
from tests.support.files import write_rows_for
from tests.support.graphs import Tape, counting_runner
from tests.support.oracle import load_plain
from tests.support.parts import CPU, make_config, make_groups, make_models

MERGED = {"rollout.merge_weights": True}
IN_PLACE = {"rollout.merge_weights": False}


@pytest.fixture
def text_rows(tmp_path):
    return write_rows_for((), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2", MERGED | SOME_LORA),
        ("qwen3", IN_PLACE | SOME_LORA),
        ("qwen3_5_text", MERGED | LORA),
        ("qwen3_5_moe_text", IN_PLACE),
    ],
)
def test_a_step_matches_float64(tmp_path, text_rows, monkeypatch, model_type, settings):
    monkeypatch.setattr(cpu_matmul, "_FEWEST_WEIGHTS", 1500)  # so the MLP's weights count as large, and no others
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    assert_decoding_matches_float64(checkpoint, text_rows, settings, monkeypatch)


@pytest.mark.parametrize("rope_type", ["yarn", "dynamic"])
def test_a_scaled_rotary_embedding_matches_float64(tmp_path, text_rows, monkeypatch, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    checkpoint = checkpoints.text_model(tmp_path / "model", rope_parameters=rope)
    assert_decoding_matches_float64(checkpoint, text_rows, {}, monkeypatch)


def test_a_compiled_step_serves_any_rows_and_rollouts(tmp_path, text_rows, monkeypatch):
    graphs = count_compilations(monkeypatch)
    monkeypatch.setattr("opsd.models.backbones.packed.choose_halves", lambda *_: None)
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type="qwen3_5_text")
    models = assert_decoding_matches_float64(checkpoint, text_rows, MERGED | {"train.compile": True}, monkeypatch)
    groups = make_groups(models, text_rows)
    for samples in (1, 3, 8):
        sample(models.rollout_engine, groups[:1], samples, max_new_tokens=3)
    assert len(graphs) == 5  # the halves of both kinds of layer, and the recurrence


def test_graphs_find_merged_weights_again_after_an_update(tmp_path, text_rows):
    models, weights, _ = models_and_oracle(checkpoints.text_model(tmp_path / "model"), MERGED | LORA)
    groups = make_groups(models, text_rows)[:1]
    runner = counting_runner(models.student.network)
    recorded = with_runner(models.rollout_engine, runner)
    first = sample(recorded, groups, max_new_tokens=8)
    for name, weight in weights.items():
        if "lora_B" in name:
            weight.data.neg_()
    second = sample(recorded, groups, max_new_tokens=8)
    assert first != second == sample(models.rollout_engine, groups, max_new_tokens=8)
    assert runner.graphs.recordings == 1


def test_copies_have_the_planned_size_and_outlive_a_step_only_for_graphs(tmp_path):
    models = make_models(checkpoints.text_model(tmp_path), SOME_LORA | {"student.dtype": "bfloat16"})
    backbone = models.student.network
    planned = merged_weights_bytes(backbone.family, models.exported.get_base_model())
    assert planned == 2 * 2 * 32 * (32 + 16 + 16 + 3 * 64)  # all but o_proj, of two layers in bfloat16
    assert backbone.merges_weights and not models.teachers["teacher"].backbone.merges_weights

    decoding = LeanDecoding(backbone.decoder, None, merges_weights=True)
    for keeps_addresses in (True, False):
        copy = weakref.ref(decoding.step(keeps_addresses)._layers[0]._layer.mlp.down.weight)
        assert (copy() is not None) == keeps_addresses


@pytest.mark.parametrize(("model_type", "share"), [("qwen3", 0.4), ("qwen3_5_text", 0.75)])
def test_a_step_takes_a_fraction_of_the_operations_that_transformers_takes(tmp_path, model_type, share):
    checkpoint = checkpoints.text_model(tmp_path, model_type=model_type, layers=8)
    backbone = make_models(checkpoint, {"student.dtype": "bfloat16"}).student.network
    ids = torch.arange(5)

    def recurrence(layer, scan, inputs):
        return scan(inputs.transpose(0, 1), empty_state(backbone.decoder.layers[layer].linear_attn, 5))[0].transpose(
            0, 1
        )

    def operations_of(step):
        with torch.inference_mode(), Tape() as tape:
            step(ids, ids, attention=lambda layer, query, *_: query, recurrence=recurrence)
        return sum(not function.is_view for function, *_ in tape.operations)

    lean = LeanDecoding(backbone.decoder, None, merges_weights=True).step(keeps_addresses=False)
    assert operations_of(lean) <= share * operations_of(backbone.transformers_step)


def test_a_step_that_fails_its_trial_gives_way_to_transformers_layers(tmp_path, text_rows, monkeypatch, caplog):
    models, _, _ = models_and_oracle(checkpoints.text_model(tmp_path / "model"), MERGED | LORA)
    groups = make_groups(models, text_rows)[:1]
    expected = sample(with_runner(models.rollout_engine), groups, max_new_tokens=8)
    monkeypatch.setattr(operations.Linear, "merged_weight", lambda linear: linear.weight)
    for _ in range(2):
        assert sample(models.rollout_engine, groups, max_new_tokens=8) == expected
    assert caplog.text.count("Sampling goes on with transformers' layers") == 1


@pytest.mark.parametrize(
    ("adapter", "is_read"),
    [
        (LoraConfig(target_modules=["v_proj"], use_rslora=True), True),
        (LoraConfig(target_modules=["v_proj"], lora_bias=True), False),
        (IA3Config(target_modules=["v_proj"], feedforward_modules=[]), False),
    ],
    ids=["rsLoRA", "LoRA with a bias", "IA3"],
)
def test_only_plain_lora_is_read_out_of_its_modules(tmp_path, monkeypatch, adapter, is_read):
    # These adapters start without any effect, so a trial would pass them.
    monkeypatch.setattr("opsd.models.backbones.packed.choose_halves", lambda *_: "halves")
    checkpoint = checkpoints.text_model(tmp_path, model_type="qwen2")
    config = make_config({"student.model": checkpoint, "train.compile": True})
    # transformers itself applies an adapter that lies beside whole weights.
    get_peft_model(load_plain(checkpoint, torch.float32), adapter).save_pretrained(checkpoint)
    engine = load_models(config, open_student(config), {}, {"student": WeightStore(CPU)}, trains=False).rollout_engine
    with engine.runner.caches(pages=1, rows=1):
        assert (engine.runner._decode != engine.backbone.transformers_step) == is_read
    assert (engine.backbone.halves is not None) == is_read


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [("qwen3", "bfloat16", MERGED | LORA), ("qwen2", "float32", IN_PLACE), ("qwen3_5_text", "float32", MERGED)],
)
def test_inductors_step_matches_float64(tmp_path, text_rows, device, monkeypatch, model_type, dtype, settings):
    monkeypatch.setattr("opsd.models.backbones.packed.choose_halves", lambda *_: None)  # tested apart, and slow
    checkpoint = checkpoints.text_model(tmp_path / "model", model_type=model_type)
    settings = settings | {"student.dtype": dtype, "train.compile": True}
    models = assert_decoding_matches_float64(checkpoint, text_rows, settings, monkeypatch, device)
    graphs = models.rollout_engine.runner.graphs
    assert device.type == "cpu" or not graphs.have_failed
