"""What the short suite and the nightly one share to test `opsd plan`."""

import json
from pathlib import Path

import torch

from opsd.holders import open_model
from tests.support import checkpoints
from tests.support.files import copy_checkpoint, edited_json, write_rows
from tests.support.published import ASSEMBLED, without_weights
from tests.support.ranks import run_ranks, write_config

AUTO = {
    "train.max_tokens_per_micro_batch": "auto",
    "rollout.max_cache_tokens": "auto",
    "train.activation_checkpointing": "auto",
    "loss.chunk_tokens": "auto",
}
FIXED = {
    "train.max_tokens_per_micro_batch": 16384,
    "rollout.max_cache_tokens": 131072,
    "train.activation_checkpointing": False,
    "loss.chunk_tokens": 256,
    "rollout.merge_weights": False,
}


def plan(folder, settings, gpus=8, memory=80, *flags):
    arguments = ["plan", "--config", write_config(folder, settings), "--gpus", str(gpus), "--gpu-memory", str(memory)]
    return run_ranks(folder, [*arguments, *flags])


def planned(folder, settings, gpus=8, memory=80, *flags):
    """Return the object that `opsd plan --json` prints."""
    output = plan(folder, settings, gpus, memory, "--json", *flags).succeeded().output
    return json.loads(output[output.index("{\n") :])


def wide_settings(folder):
    """Return settings for a student of 0.8B weights and a teacher of 4.1B, of which only the configs exist."""
    tiny = checkpoints.text_model(folder / "tiny")

    def widened(name, hidden):
        copy = copy_checkpoint(tiny, folder / name)
        Path(copy, "model.safetensors").unlink()
        with edited_json(Path(copy, "config.json")) as config:
            config.update(hidden_size=hidden, intermediate_size=16 * hidden, num_hidden_layers=4, head_dim=128)
        return copy

    return {
        "student.model": widened("student", 2048),
        "teacher.model": widened("teacher", 4608),
        "data.train": write_rows(folder / "rows.jsonl", [{"prompt": "?" * 500, "answer": "4"}]),
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 1024,
        "train.prompts_per_step": 64,
    }


def check_the_suggested_change_fits_and_is_needed(plan_of, settings, memory):
    """Plan a run that is too large, then follow the suggestion. `plan_of(settings, memory=GB)` returns a plan."""
    settings = settings | FIXED  # `auto` could make up for a part of the change, at a higher cost
    before = plan_of(settings, memory=memory)
    assert not before["fits"]
    assert before["peak_gb"] > memory

    change = before["suggestion"]["settings"]
    if "rollout.engine" in change:
        settings = settings | {"rollout.url": "127.0.0.1:1"}
    after = plan_of(settings | change, memory=memory)
    assert after["fits"]
    assert after["peak_gb"] == before["suggestion"]["peak_gb"]
    assert after["suggestion"] is None

    for left_out in list(change)[:2]:
        rest = {key: value for key, value in change.items() if key != left_out}
        assert not plan_of(settings | rest, memory=memory)["fits"]


def check_the_published_number_of_weights(folder, name):
    model = open_model("student", without_weights(name, folder), {}).skeleton(torch.bfloat16)
    weights = sum(weight.numel() for weight in model.parameters())
    assert round(weights / 1e9, 1) == ASSEMBLED[name]["billions"]
