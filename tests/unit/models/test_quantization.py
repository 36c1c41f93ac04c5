"""Models that are held in 4 or 8 bits."""

import importlib
import json
import sys

import pytest
import torch

from opsd.batching import pack
from opsd.checkpoints import write_model
from opsd.distributed import OffloadedStore, WeightStore
from opsd.errors import UserError
from opsd.holders import open_student
from opsd.models import load_into, merged_weights_bytes, quantized_layers, stream_weights, streamed_units
from opsd.models.encoding import trial_prompt
from opsd.models.layers.quantized_weight import FORMATS, QuantizedWeight
from opsd.planning.profile import Profile
from tests.support import architectures, checkpoints
from tests.support.activations import kept_activations
from tests.support.checks.models.quantized_models import LORA, QLORA, check_student
from tests.support.files import copy_checkpoint, write_rows_for
from tests.support.oracle import completion_logits, load_plain
from tests.support.parts import CPU, completion_ids, make_config, make_groups, make_models, open_sides
from tests.support.quantized import (
    BITSANDBYTES,
    declare,
    dequantized,
    fp8,
    held_bytes,
    load_with_bitsandbytes,
    needs_bitsandbytes,
    saved_by_bitsandbytes,
)

pytestmark = needs_bitsandbytes

IDS = torch.arange(5, 25)[None]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("text"), model_type="qwen2")


@pytest.fixture(scope="module")
def text_rows(tmp_path_factory):
    return write_rows_for((), tmp_path_factory.mktemp("text_rows"))


def loaded(checkpoint, quantization=None, dtype=torch.float32, store=None):
    """Return a model and its fingerprint."""
    pretrained = open_student(make_config({"student.model": checkpoint, "student.quantization": quantization} | LORA))
    return load_into(store or WeightStore(CPU), pretrained, dtype)


def test_a_qlora_student_is_peft_over_the_dequantized_decoder(student, rows, tmp_path, monkeypatch):
    settings = QLORA | {"train.activation_checkpointing": True, "rollout.merge_weights": True}
    reference = dequantized(student, tmp_path / "reference")
    models = check_student(tmp_path, student, reference, rows, settings, monkeypatch)
    assert models.student.network.capabilities.packs_samples


def test_gpt2s_transposed_layers_are_quantized_on_the_plain_path(text_rows, tmp_path, monkeypatch):
    checkpoint = architectures.text(tmp_path / "base", "gpt2")
    check_student(tmp_path, checkpoint, dequantized(checkpoint, tmp_path / "reference"), text_rows, QLORA, monkeypatch)


def test_a_saved_checkpoint_trains_without_a_setting_and_is_written_whole(text, text_rows, tmp_path, monkeypatch):
    saved = saved_by_bitsandbytes(text, tmp_path / "saved", "double fp4")
    reference = dequantized(text, tmp_path / "reference", "double fp4")
    check_student(tmp_path, saved, reference, text_rows, LORA, monkeypatch)
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())


def test_layers_that_were_saved_whole_stay_whole_and_take_the_runs_dtype(text, tmp_path):
    saved = saved_by_bitsandbytes(text, tmp_path / "saved", "nf4", skipped=["lm_head", "model.layers.0"])
    model, _ = loaded(saved, dtype=torch.bfloat16)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16, torch.uint8}
    assert [len(quantized_layers(layer)) for layer in model.model.layers] == [0, 7]


@pytest.mark.parametrize("is_saved", [False, True], ids=["by setting", "saved"])
@torch.no_grad()
def test_int8_gives_the_logits_of_transformers_own_forward(text, text_rows, tmp_path, is_saved):
    settings = {"teacher.model": text, "teacher.quantization": "int8"}
    if is_saved:
        settings = {"teacher.model": saved_by_bitsandbytes(text, tmp_path / "saved", "int8")}
    models = make_models(text, settings)
    teacher = models.teachers["teacher"].backbone
    assert teacher.capabilities.packs_samples
    group = make_groups(models, text_rows)[0]
    found = teacher.head.logits(teacher(packed=pack([(group.student, group.completions)])))

    def error(model):
        inputs = {"input_ids": group.student.ids[None]}
        expected = torch.cat([completion_logits(model, inputs, completion) for completion in completion_ids(group)])
        return (found - expected).norm() / expected.norm()

    assert error(load_with_bitsandbytes(text, "int8")) < 1e-4
    assert error(load_plain(text)) > 1e-2


def test_in_int8_a_tokens_outliers_change_no_other_token():
    import bitsandbytes

    torch.manual_seed(0)
    matrix = torch.randn(24, 40)
    inputs = torch.randn(4, 40)
    inputs[0, 3] = 50
    inputs[1, 7] = -1e6  # beyond float16
    inputs[2] = 0
    layer = bitsandbytes.nn.Linear8bitLt(40, 24, bias=False, has_fp16_weights=False, threshold=6.0)
    layer.weight.data = matrix.clone()
    layer.to(CPU).eval()
    one_by_one = torch.cat([layer(row[None]) for row in inputs])
    found = QuantizedWeight.of(matrix, FORMATS["int8"]).multiply(inputs)
    torch.testing.assert_close(found, one_by_one, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(layer(inputs)[3], one_by_one[3], rtol=1e-4, atol=1e-4), "bitsandbytes' own would do"


@pytest.mark.parametrize(("format", "is_compiled"), [("nf4", False), ("int8", True)])
def test_the_backward_pass_keeps_no_whole_matrix(format, is_compiled):
    weight = QuantizedWeight.of(torch.randn(24, 40), FORMATS[format])
    inputs = torch.randn(3, 40, requires_grad=True)
    multiply = torch.compile(weight.multiply, backend="aot_eager", fullgraph=True) if is_compiled else weight.multiply
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        multiply(inputs).sum().backward()
    assert [tensor.data_ptr() for tensor in kept] == [weight.packed.data_ptr()]
    torch.testing.assert_close(inputs.grad[0], weight.dequantize(torch.float32).sum(0))


@pytest.mark.parametrize("teacher", ["self", "ema"])
def test_a_copy_of_the_student_adds_only_its_adapters_and_sampling_copies_nothing(text, teacher):
    models = make_models(text, QLORA | {"teacher.model": teacher, "student.dtype": "bfloat16"})
    student = models.student.network
    copy = models.teachers["teacher"].backbone
    assert len(quantized_layers(copy)) == 14
    adapter_bytes = sum(weight.nbytes for name, weight in copy.named_parameters() if "lora_" in name)
    buffer_bytes = sum(buffer.nbytes for buffer in copy.buffers())
    assert held_bytes(student, copy) == held_bytes(student) + adapter_bytes + buffer_bytes
    assert merged_weights_bytes(student.family, models.exported.get_base_model()) == 0


@pytest.mark.parametrize("quantization", FORMATS)
def test_the_plan_counts_the_real_models_weights_and_activations(text, quantization):
    settings = {"student.model": text, "student.quantization": quantization} | LORA
    config = make_config(settings)
    pretrained = open_student(config)
    prompt = trial_prompt(pretrained.family)
    profile = Profile(pretrained, torch.float32, prompt, 300, config.student)
    models = make_models(text, settings)
    weights = list(models.exported.parameters())
    assert profile.weight_bytes == sum(weight.nbytes for weight in weights)
    with kept_activations(weights) as kept:
        hidden = models.student.network(packed=pack([(prompt, [(5,) * 300] * 3)]))
    assert profile.cost(False).of(1, len(hidden)).kept == pytest.approx(kept(), rel=0.1)


def test_the_fingerprint_is_that_of_the_unquantized_weights(text):
    assert loaded(text, "nf4")[1] == loaded(text, "int8", torch.bfloat16)[1] == loaded(text)[1]


@torch.no_grad()
def test_an_offloaded_model_waits_quantized(text):
    store = OffloadedStore(CPU, [CPU])
    model, _ = loaded(text, "nf4", store=store)
    assert all(layer.packed in store for layer in quantized_layers(model))
    family = open_student(make_config({"student.model": text})).family
    with stream_weights(streamed_units(family, model), store):
        assert torch.equal(model(IDS).logits, loaded(text, "nf4")[0](IDS).logits)


def test_an_fp8_checkpoint_is_quantized_from_the_values_that_it_stands_for(tmp_path):
    folder, values = fp8(tmp_path)
    model, _ = loaded(folder, "nf4", torch.bfloat16)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16, torch.uint8}
    for name, value in values.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        assert torch.equal(layer.packed, QuantizedWeight.of(value, FORMATS["nf4"]).packed)


def test_experts_stay_whole_and_the_user_is_told(tmp_path, caplog):
    model, _ = loaded(checkpoints.text_model(tmp_path, model_type="qwen3_moe"), "nf4")
    assert len(quantized_layers(model)) == 2 * 4
    assert "of its weights in experts, which bitsandbytes does not quantize" in caplog.text


def test_importing_bitsandbytes_asks_the_hub_for_no_kernel(monkeypatch):
    """It asks on a CPU with AVX512-bf16. Its CPU backend is run again as if this were one."""
    import bitsandbytes

    monkeypatch.setattr(bitsandbytes.functional, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(bitsandbytes._ops, "register_kernel", lambda *_: lambda function: function)
    name = "bitsandbytes.backends.cpu.ops"
    monkeypatch.setattr(bitsandbytes.backends.cpu, "ops", sys.modules[name])
    monkeypatch.delitem(sys.modules, name)
    answers = []
    get_kernel = importlib.import_module("kernels").get_kernel

    def noted(*arguments, **options):
        answers.append(get_kernel(*arguments, **options))
        return answers[-1]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # so that a request would raise
    monkeypatch.setattr("kernels.get_kernel", noted)
    importlib.import_module(name)
    assert [answer.gemm_4bit_forward for answer in answers] == [None]


CONFLICTS = {
    "train.zero_stage 3": ("student", {"train.zero_stage": 3}),
    "rollout.engine vllm": ("student", {"rollout.engine": "vllm", "rollout.url": "127.0.0.1:1"}),
    "teacher.placement sharded": ("teacher", {"teacher.placement": "sharded"}),
}


@pytest.mark.parametrize("conflict", CONFLICTS)
def test_what_cannot_work_is_refused_before_any_weights_load(text, tmp_path, conflict):
    role, settings = CONFLICTS[conflict]
    settings = settings | LORA | {"student.model": text}
    with pytest.raises(UserError, match=f"{role}.quantization is nf4, but .*{conflict}"):
        make_config(settings | {f"{role}.quantization": "nf4"})
    only_declared = copy_checkpoint(text, tmp_path / "saved")
    declare(only_declared, BITSANDBYTES["int8"])
    with pytest.raises(UserError, match=f"{role}.model, .* was saved by bitsandbytes in int8, but .*{conflict}"):
        open_sides(make_config(settings | {f"{role}.model": only_declared}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"teacher.quantization": "int8", "teacher.url": "127.0.0.1:1"}, "teacher.url holds the weights"),
        (QLORA | {"teacher.quantization": "int8", "teacher.model": "ema"}, "ema has the student's format"),
        ({"teacher.quantization": "nf4", "teacher.model": "live"}, "live has the student's format"),
        (QLORA | {"teacher.placement": "sharded"}, "teacher.placement sharded cannot"),
    ],
)
def test_a_teachers_format_must_suit_where_its_weights_come_from(text, settings, words):
    with pytest.raises(UserError, match=words):
        open_sides(make_config({"student.model": text} | settings))


def test_a_setting_cannot_change_a_saved_format(text, tmp_path):
    only_declared = copy_checkpoint(text, tmp_path / "saved")
    declare(only_declared, BITSANDBYTES["int8"])
    with pytest.raises(UserError, match=r"student\.quantization is nf4, but .* saved by bitsandbytes in int8"):
        open_sides(make_config({"student.model": only_declared} | QLORA))


@pytest.mark.parametrize("format", ["nf4", "int8"])
def test_a_config_that_claims_a_format_which_its_files_lack_is_refused(text, tmp_path, format):
    only_declared = copy_checkpoint(text, tmp_path / "saved")
    declare(only_declared, BITSANDBYTES[format] | {"quant_method": "bitsandbytes"})
    with pytest.raises(UserError, match=r"student\.model: cannot load .*(no scales for|missing)"):
        loaded(only_declared)


def test_a_missing_library_is_named(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"teacher\.quantization is nf4, .* pip install bitsandbytes"):
        open_sides(make_config({"student.model": text, "teacher.quantization": "nf4"}))


def test_an_adapter_keeps_the_format_that_it_was_trained_over_and_shares_that_base(text, tmp_path):
    settings = {"student.model": text} | QLORA
    write_model(make_models(text, settings).exported, open_student(make_config(settings)), tmp_path / "sft", False)
    models = make_models(str(tmp_path / "sft"), {"teacher.model": text, "teacher.quantization": "nf4"})
    student_layers = quantized_layers(models.student.network)
    teacher_layers = quantized_layers(models.teachers["teacher"].backbone)
    assert len(student_layers) == 14
    assert held_bytes(*student_layers, *teacher_layers) == held_bytes(*student_layers)


def test_a_merged_model_is_not_rounded_back_to_its_base(text, tmp_path, caplog):
    settings = {"student.model": text} | QLORA
    write_model(make_models(text, settings).exported, open_student(make_config(settings)), tmp_path / "merged", True)
    assert not quantized_layers(loaded(str(tmp_path / "merged"), "nf4")[0])
    assert "quantizing them again would undo it" in caplog.text
    assert quantized_layers(loaded(str(tmp_path / "merged"), "int8")[0])


def test_nothing_is_merged_into_weights_that_were_saved_quantized(text, tmp_path):
    saved = saved_by_bitsandbytes(text, tmp_path / "saved", "nf4")
    settings = {"student.model": saved} | LORA
    write_model(make_models(saved, settings).exported, open_student(make_config(settings)), tmp_path / "sft", False)
    merged = open_student(make_config({"student.model": str(tmp_path / "sft")})).with_adapter_merged()
    with pytest.raises(UserError, match="would have to be merged into"):
        load_into(WeightStore(CPU), merged, torch.float32)
