"""Experts, recurrent layers and the plain path, on the stages and layouts that the short suite leaves out."""

from functools import cache
from pathlib import Path

import pytest

from tests.support.checks.models.model_pairs import assert_unlike_ranks_stay_in_step, build_pair, train_one_step
from tests.support.ema import assert_an_ema_is_right_and_resumes
from tests.support.families import UNLIKE_LLAVA
from tests.support.files import copy_checkpoint, edited_json, write_rows
from tests.support.gradients import assert_step_matches
from tests.support.oracle import oracle_step
from tests.support.ranks import train

# By name: the number of ranks, and the settings.
LAYOUTS = {
    "sample by sample": (1, {"train.gradient_accumulation_steps": 21, "rollout.max_cache_tokens": 100}),
    "ZeRO-2 with offload": (2, {"train.zero_stage": 2, "train.offload_optimizer": True}),
    "ZeRO-3 with offload": (2, {"train.zero_stage": 3, "train.offload_optimizer": True}),
    "sequence parallel": (2, {"train.sequence_parallel_size": 2}),
}


@pytest.fixture(scope="module")
def pair_of(tmp_path_factory):
    """`pair_of("gemma3")` builds that family's pair once. Tests share it, so copy a model before a change."""

    @cache
    def build(model_type):
        media = ("image",) if model_type == "gemma3" else ("image", "frames")
        return build_pair(tmp_path_factory.mktemp(model_type), model_type, media=media)

    return build


@pytest.mark.parametrize(
    ("model_type", "stage", "second_rank_has"),
    [
        ("qwen3_vl_moe", 0, "text"),
        ("qwen3_vl_moe", 2, "nothing"),
        ("qwen3_vl_moe", 3, "nothing"),
        ("qwen3_5", 0, "nothing"),
        ("qwen3_5", 1, "text"),
        ("qwen3_5", 2, "nothing"),
        ("qwen3_5", 3, "text"),
        ("gemma3", 0, "nothing"),
        ("gemma3", 2, "text"),
        ("gemma3", 3, "nothing"),
    ],
)
def test_ranks_with_unlike_work_stay_in_step(tmp_path, base, pair_of, model_type, stage, second_rank_has):
    assert_unlike_ranks_stay_in_step(tmp_path, pair_of(model_type), base | {"train.zero_stage": stage}, second_rank_has)


@pytest.mark.parametrize("model_type", UNLIKE_LLAVA)
def test_one_rank_stops_after_one_token_under_zero_3(tmp_path, base, pair_of, model_type):
    """Under ZeRO-3, a rank that went on decoding alone would wait for weights for ever."""
    pair = pair_of(model_type)
    student = copy_checkpoint(pair.teacher, tmp_path / "student")  # the teacher has only one stop id
    settings = base | pair.settings
    settings |= {
        "student.model": student,
        "data.shuffle": False,
        "rollout.temperature": 0,
        "rollout.samples_per_prompt": 1,
        "train.prompts_per_step": 2,
    }
    first, _ = train(tmp_path / "probe", settings).succeeded().rollouts
    with edited_json(f"{student}/generation_config.json") as generation:
        generation["eos_token_id"] = first["completion_ids"][0]

    result = train(tmp_path, settings | {"teacher.model": pair.student, "train.zero_stage": 3}, 2).succeeded()
    short, long = (len(rollout["completion_ids"]) for rollout in result.rollouts)
    assert short == 1 < long


@pytest.mark.parametrize(
    ("model_type", "layouts"),
    [
        ("qwen3_vl_moe", ["sample by sample", "ZeRO-2 with offload", "sequence parallel"]),
        ("qwen3_5", ["sample by sample", "ZeRO-3 with offload"]),
        ("gemma3", ["sample by sample", "ZeRO-2 with offload", "sequence parallel"]),
    ],
)
def test_every_layout_gives_the_same_samples_and_gradient(tmp_path, base, pair_of, model_type, layouts):
    pair = pair_of(model_type)
    results = {}
    for name in layouts:
        ranks, layout = LAYOUTS[name]
        results[name] = train_one_step(tmp_path / name, pair, base | layout, ranks)

    rollouts = results["sample by sample"].rollouts
    expected = oracle_step(pair.student, pair.teacher, pair.rows, rollouts)
    for name, result in results.items():
        assert result.rollouts == rollouts, name
        assert_step_matches(result, pair.student, expected, pair.tower)
        cannot_divide = name == "sequence parallel" and model_type == "gemma3"
        assert ("Each rank reads whole rows" in result.output) == cannot_divide


@pytest.mark.parametrize(("model_type", "lora"), [("qwen3_vl_moe", {"r": 2}), ("gemma3", None)])
def test_an_ema_under_zero_3_is_the_value_worked_out_on_paper_and_resumes(
    tmp_path, resumable, pair_of, model_type, lora
):
    one_micro_batch = {"train.max_tokens_per_micro_batch": 16384}
    assert_an_ema_is_right_and_resumes(tmp_path, resumable | pair_of(model_type).settings | one_micro_batch, lora)


@pytest.mark.parametrize("model_type", UNLIKE_LLAVA)
def test_the_same_model_and_prompt_give_zero_loss_and_a_warning(tmp_path, base, pair_of, model_type):
    pair = pair_of(model_type)
    rows = write_rows(Path(pair.rows).with_name("same.jsonl"), [{"prompt": "Hm?", "images": ["0.png"]}])
    settings = {"student.model": pair.student, "teacher.model": "self", "data.train": rows}
    result = train(tmp_path, base | settings).succeeded()
    assert "nothing to learn" in result.output
    assert result.steps[0]["loss"] == 0
    assert result.steps[0]["grad_norm"] == 0
