"""A model computes with the same code and weights whatever the device, the installed packages and its config."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.models.qwen3_5 import modeling_qwen3_5

from opsd.checkpoints import write_model
from opsd.distributed import OffloadedStore
from opsd.errors import UserError
from opsd.holders import open_model
from opsd.models import enable_activation_checkpointing, load_into, stream_weights, streamed_units
from opsd.models.loading.kernel_choice import TYPES_THAT_FETCH_KERNELS
from tests.support import checkpoints, quantized
from tests.support.files import edited_json
from tests.support.oracle import load_plain
from tests.support.parts import CPU, make_config, make_models, open_sides

WAYS = {
    "whole": lambda pretrained: pretrained.load_model(torch.float32, CPU),
    "streamed": lambda pretrained: load_into(OffloadedStore(CPU, [CPU]), pretrained, torch.float32)[0],
    "planned": lambda pretrained: pretrained.skeleton(torch.float32),
}


def opened(folder):
    return open_model("student", folder, {})


@pytest.fixture
def seeming_hopper(monkeypatch):
    """transformers' quantizers ask whether there is a GPU, and not where the model goes."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))


def test_neither_opsd_nor_the_oracle_asks_for_the_hubs_kernels(student, monkeypatch):
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(model))
    for load in WAYS.values():
        load(opened(student))
    load_plain(student)
    assert not asked
    transformers.AutoModelForImageTextToText.from_pretrained(student)
    assert asked, "transformers' default has changed, so this test no longer sees a request"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("named", [False, True], ids=["by default", "named in the config"])
def test_attention_and_experts_are_torchs_own(tmp_path, way, named):
    folder = checkpoints.qwen3_vl(tmp_path, model_type="qwen3_vl_moe")
    if named:
        with edited_json(tmp_path / "config.json") as config:
            for section in (config, config["text_config"], config["vision_config"]):
                section.update(attn_implementation="someone/attention", experts_implementation="sonicmoe")
    model = WAYS[way](opened(folder))
    assert model.config.text_config._attn_implementation == model.config.vision_config._attn_implementation == "sdpa"
    assert model.model.language_model.layers[0].mlp.experts.config._experts_implementation == "grouped_mm"


def test_an_adapter_beside_the_weights_applies_to_a_streamed_model_too(tmp_path):
    folder = checkpoints.text_model(tmp_path)
    ids = torch.tensor([[5, 6, 7]])
    model = load_plain(folder, torch.float32)
    unadapted = model(ids).logits
    adapted = get_peft_model(model, LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder)
    pretrained = opened(folder)
    store = OffloadedStore(CPU, [CPU])
    streamed, _ = load_into(store, pretrained, torch.float32)
    with torch.no_grad(), stream_weights(streamed_units(pretrained.family, streamed), store):
        found = streamed(ids).logits
    torch.testing.assert_close(found, adapted(ids).logits)
    assert not torch.allclose(found, unadapted, atol=1e-2)


def test_every_architecture_that_fetches_a_kernel_itself_is_refused(tmp_path):
    model_types = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    fetching = {
        path.parent.name for path in sources if any(map(path.read_text().count, ("get_kernel(", "lazy_load_kernel(")))
    }
    assert fetching & model_types == set(TYPES_THAT_FETCH_KERNELS)
    transformers.RwkvConfig().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="transformers downloads code for its architecture, rwkv"):
        opened(tmp_path)


def test_an_installed_package_reaches_a_callers_model_and_not_ours(tmp_path, monkeypatch):
    def broken_kernel(*_, **__):
        raise RuntimeError("the package's kernel ran")

    monkeypatch.setitem(sys.modules, "fast_package", SimpleNamespace(convolve=broken_kernel))
    prefer_the_package = hub_kernels.use_kernel_func_from_hub_with_fallback("convolve", "fast_package")
    in_torch = modeling_qwen3_5.causal_conv1d_fn

    def convolve(*arguments, **named):
        return in_torch(*arguments, **named)

    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", prefer_the_package(convolve))
    folder = checkpoints.text_model(tmp_path, model_type="qwen3_5_text")
    ids = torch.tensor([[5, 6, 7]])
    model = opened(folder).load_model(torch.float32, CPU)
    enable_activation_checkpointing(model)
    model(ids, use_cache=False).logits.sum().backward()
    with pytest.raises(RuntimeError, match="the package's kernel ran"):
        load_plain(folder, torch.float32)(ids, use_cache=False)


@pytest.mark.parametrize("build", [quantized.fp8, quantized.mxfp4])
def test_fp8_and_mxfp4_are_dequantized_where_there_is_a_gpu(tmp_path, build, request):
    folder, values = build(tmp_path)
    pretrained = opened(folder)
    request.getfixturevalue("seeming_hopper")
    quantized.assert_dequantized(pretrained.load_model(torch.bfloat16, CPU), values)


@pytest.mark.parametrize("build", [quantized.fp8, quantized.mxfp4])
def test_a_dequantized_model_is_written_as_an_ordinary_one(tmp_path, build, caplog):
    folder, values = build(tmp_path / "base")
    write_model(make_models(folder).exported, opened(folder), tmp_path / "out", merge_lora=False)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert "cannot have the config" not in caplog.text
    quantized.assert_dequantized(load_plain(tmp_path / "out", torch.float32), values)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "awq", "bits": 4}, "quantized with awq"),
        ({"quant_method": "unheard-of"}, "quantized with unheard-of"),
        ({"load_in_8bit": True, "llm_int8_has_fp16_weight": True}, "with llm_int8_has_fp16_weight"),
        ({"quant_method": "fp8", "modules_to_convert": ["embed_tokens"]}, "embed_tokens is an FP8 embedding"),
    ],
)
def test_other_formats_are_refused_by_name_unless_a_server_reads_them(tmp_path, settings, words):
    plain = checkpoints.text_model(tmp_path / "plain")
    packed = checkpoints.text_model(tmp_path / "packed")
    quantized.declare(packed, settings)
    with pytest.raises(UserError, match=f"student.model: .*{words}"):
        open_sides(make_config({"student.model": packed}))
    sides = {"student.model": plain, "teacher.model": packed}
    with pytest.raises(UserError, match=f"teacher.model: .*{words}"):
        open_sides(make_config(sides))
    _, teachers = open_sides(make_config(sides | {"teacher.url": "http://127.0.0.1:1"}))
    assert teachers["teacher"].skeleton(torch.float32).generation_config.eos_token_id == [checkpoints.EOS]


def test_scales_that_would_not_be_applied_are_refused(tmp_path):
    folder, _ = quantized.fp8(tmp_path, scale_name="weight_scale")
    with pytest.raises(UserError, match=r"scales, such as .*_proj\.weight_scale, would not be applied"):
        opened(folder).load_model(torch.float32, CPU)


@pytest.mark.parametrize(
    ("model_type", "dtype", "capability", "waits"),
    [
        ("qwen3_moe", "bfloat16", (9, 0), False),
        ("qwen3_moe", "float32", (9, 0), True),
        ("qwen3_moe", "bfloat16", (8, 0), True),
        ("qwen3_moe", "bfloat16", (12, 0), True),
        ("qwen3", "float32", (8, 0), False),
    ],
)
def test_experts_wait_for_the_host_without_a_grouped_kernel(
    tmp_path, monkeypatch, model_type, dtype, capability, waits
):
    folder = checkpoints.text_model(tmp_path, model_type=model_type)
    backbone = make_models(folder, {"student.dtype": dtype}).student.network
    backbone.device = torch.device("cuda:0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert backbone.experts_sync_with_host == waits
