"""The plan's tensor memory against the measured peak, on workloads that differ in family, stage, LoRA and length."""

import json
from functools import partial

import pytest
import torch

from tests.support import checkpoints, peaks
from tests.support.files import edited_weights, write_picture, write_rows
from tests.support.ranks import launch, run_ranks, write_config

TOLERANCE = 0.15
TEXT = partial(checkpoints.text_model, hidden=512, layers=4, head_dim=128, vocab_size=8192, initializer_range=0.02)
LLAVA = partial(checkpoints.llava_onevision, hidden=384, layers=4, head=8192, tower_hidden=128, tile=56, spread=0.02)
QWEN = partial(checkpoints.qwen3_vl, hidden=384, layers=4, head=4096, tower_hidden=128, most_tokens=400, spread=0.02)

# The model, whether rows have an image, the ranks, the lengths of a prompt's text and of a completion, and settings.
WORKLOADS = {
    "Llama, no ZeRO, long completions": (TEXT, False, 1, 40, 256, {"train.zero_stage": 0}),
    "Qwen3 with experts, ZeRO-1, EMA, short rows": (
        partial(TEXT, model_type="qwen3_moe", moe_intermediate_size=512),
        *(False, 2, 20, 8),
        {"train.zero_stage": 1, "teacher.model": "ema", "train.max_tokens_per_micro_batch": 64},
    ),
    "LLaVA-OneVision, ZeRO-2, LoRA, images": (LLAVA, True, 2, 20, 16, {"student.lora": {}}),
    "Qwen3-VL, ZeRO-3, sharded teacher, trained tower": (
        *(QWEN, True, 2, 20, 16),
        {"train.zero_stage": 3, "teacher.placement": "sharded", "student.freeze": []},
    ),
    "Qwen3.5, LoRA, checkpointing, long prompts": (
        partial(QWEN, model_type="qwen3_5"),
        *(False, 1, 1500, 16),
        {"student.lora": {}, "train.activation_checkpointing": True, "teacher.model": "self"},
    ),
    "Gemma 2 on the plain path, ZeRO-2, long prompts": (
        partial(TEXT, model_type="gemma2", sliding_window=64),
        *(False, 2, 1200, 16),
        {},
    ),
    "Mistral, ZeRO-3, one micro-batch": (
        partial(TEXT, model_type="mistral", hidden=768, layers=6),
        *(False, 2, 300, 32),
        {"train.zero_stage": 3},
    ),
    # Short rows, since a CPU without bfloat16 instructions multiplies very slowly.
    "Qwen2, ZeRO-2, bfloat16, short rows": (
        partial(TEXT, model_type="qwen2", hidden=768),
        *(False, 2, 4, 4),
        {"student.dtype": "bfloat16"},
    ),
}


def stored_in_another_type(folder, dtype):
    """Weights that need no conversion stay mapped from their file, where the allocator does not see them."""
    with edited_weights(folder) as weights:
        weights |= {
            name: each.to(torch.float32 if dtype == "bfloat16" else torch.bfloat16) for name, each in weights.items()
        }
    return folder


def compare(folder, device, name):
    build, has_image, ranks, words, tokens, own = WORKLOADS[name]
    ranks = min(ranks, torch.cuda.device_count()) if device.type == "cuda" else ranks
    images = [[write_picture(folder / f"{n}.png", 224, 224, seed=n)] if has_image else [] for n in range(4)]
    rows = [
        {"prompt": f"{n}" + "?" * words, "teacher_prompt": f"{n}" + "!" * words, "images": images[n]} for n in range(4)
    ]
    dtype = own.get("student.dtype", "float32")
    settings = {
        "student.model": stored_in_another_type(build(folder / "student"), dtype),
        "student.dtype": dtype,
        "teacher.model": stored_in_another_type(build(folder / "teacher", seed=1), dtype),
        "data.train": write_rows(folder / "rows.jsonl", rows),
        "rollout": {"samples_per_prompt": 2, "min_new_tokens": tokens, "max_new_tokens": tokens},
        "loss.compile": False,
        "train": {"steps": 2, "prompts_per_step": 4, "save_every": 0, "vision_cache_mb": 0},
    } | own
    if device.type == "cuda":
        launcher, script = ["torchrun", "--nproc_per_node", str(ranks)], ("-m", "tests.support.peaks")
        result = launch(folder, launcher, settings, cpu=False, script=script, strict=False)
    else:
        result = run_ranks(folder, ["train", "--config", write_config(folder, settings)], ranks, prepare=peaks.record)
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(f"\n{name}: planned {found['planned'] / 1e6:.0f} MB, measured {found['measured'] / 1e6:.0f} MB")
    assert found["planned"] == pytest.approx(found["measured"], rel=TOLERANCE), found


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_on_a_gpu(tmp_path, device, name):
    compare(tmp_path, device, name)


@pytest.mark.gpu
def test_three_steps_fit_the_reserved_memory_that_was_planned(tmp_path, device):
    """The KV pool is most of the plan. If Adam's moments kept its block from being freed, step 2 would need two."""
    model = TEXT(tmp_path / "model", hidden=256, stop_ids=tuple(range(128, 256)))  # samples end after a few tokens
    settings = {
        "student.model": stored_in_another_type(model, "float32"),
        "student.dtype": "float32",
        "teacher.model": "ema",
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": "4"} for n in range(4)]),
        "rollout": {"samples_per_prompt": 64, "max_new_tokens": 1024, "max_cache_tokens": 2**18},
        "loss.compile": False,
        "train": {"steps": 3, "prompts_per_step": 4, "save_every": 0, "max_tokens_per_micro_batch": 2048},
    }
    if device.type == "cuda":
        script = ("-m", "tests.support.peaks", f"--room={1 + TOLERANCE}")
        result = launch(tmp_path, ["torchrun", "--nproc_per_node", "1"], settings, cpu=False, script=script)
    else:
        result = run_ranks(tmp_path, ["train", "--config", write_config(tmp_path, settings)], prepare=peaks.record)
    found = json.loads((result.succeeded().folder / "peak.json").read_text())
    print(found)
    assert found["parts"]["cache"] > 0.75 * found["planned_with_reserve"]
    assert found["reserved"] == pytest.approx([found["planned_with_reserve"]] * 3, rel=TOLERANCE)
    assert "without CUDA graphs" not in result.output


@pytest.mark.parametrize("name", WORKLOADS)
def test_on_a_cpu(tmp_path, device, name):
    compare(tmp_path, device, name)
