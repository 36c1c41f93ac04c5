"""The faults that take ranks or an engine to show, for the layers and the path that LLaVA-OneVision does not have."""

from types import SimpleNamespace

import pytest

from tests.support.checkpoints import MANY_STOP_IDS
from tests.support.ema import assert_an_ema_is_right_and_resumes
from tests.support.families import BUILDERS, UNLIKE_LLAVA
from tests.support.files import copy_checkpoint, edited_json, read_rows, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import train


@pytest.fixture(scope="module", params=UNLIKE_LLAVA)
def pair(request, tmp_path_factory):
    (build, tower), folder = BUILDERS[request.param], tmp_path_factory.mktemp(request.param)
    student, teacher = build(folder / "student", stop_ids=MANY_STOP_IDS), build(folder / "teacher", seed=1)
    rows = write_rows_for(("image",) if request.param == "gemma3" else ("image", "frames"), folder)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows}
    return SimpleNamespace(student=student, teacher=teacher, rows=rows, tower=tower, folder=folder, settings=settings)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("prompts", [1, 2], ids=["a rank has nothing", "a rank has only text"])
def test_ranks_with_unlike_work_stay_in_step(tmp_path, base, pair, stage, prompts):
    """The first row has an image, and a video where the model takes one."""
    rows = write_rows(pair.folder / f"{prompts}.jsonl", [read_rows(pair.rows)[n] for n in (3, 1)][:prompts])
    settings = {"data.train": rows, "train.prompts_per_step": prompts, "student.freeze": [], "train.zero_stage": stage}
    result = train(tmp_path, base | REVEALING_STEP | pair.settings | settings, 2).succeeded()
    assert_step_matches(result, pair.student, reference_step(pair.student, pair.teacher, rows, result.rollouts), ())


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_one_rank_stops_after_one_token(tmp_path, base, pair, stage):
    settings = base | pair.settings | {"rollout.temperature": 0, "rollout.samples_per_prompt": 1, "data.shuffle": False}
    settings |= {"train.prompts_per_step": 2, "student.model": str(pair.folder / "early")}
    if not (pair.folder / "early").exists():
        with edited_json(
            f"{copy_checkpoint(pair.teacher, pair.folder / 'early')}/generation_config.json"
        ) as generation:
            first, _ = train(tmp_path / "probe", settings).succeeded().rollouts
            generation["eos_token_id"] = first["completion_ids"][0]
    result = train(tmp_path, settings | {"teacher.model": pair.student, "train.zero_stage": stage}, 2).succeeded()
    short, long = (len(rollout["completion_ids"]) for rollout in result.rollouts)
    assert short == 1 < long


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {"train.gradient_accumulation_steps": 21, "rollout.max_cache_tokens": 100}),
        (2, {"train.zero_stage": 2, "train.offload_optimizer": True}),
        (2, {"train.zero_stage": 3, "train.offload_optimizer": True}),
        (2, {"train.sequence_parallel_size": 2}),
    ],
    ids=["sample by sample", "ZeRO-2 with offload", "ZeRO-3 with offload", "sequence parallel"],
)
def test_every_layout_gives_one_gradient(tmp_path, base, pair, ranks, layout):
    result = train(tmp_path, base | REVEALING_STEP | pair.settings | layout, ranks).succeeded()
    if not hasattr(pair, "reference"):
        pair.rollouts, pair.reference = (
            result.rollouts,
            reference_step(pair.student, pair.teacher, pair.rows, result.rollouts),
        )
    assert result.rollouts == pair.rollouts
    assert_step_matches(result, pair.student, pair.reference, pair.tower)
    is_divided = "train.sequence_parallel_size" not in layout or "qwen3_vl" in pair.student
    assert ("Each rank reads whole rows" in result.output) != is_divided


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "LoRA"])
def test_an_ema_under_zero_3_is_the_value_worked_out_on_paper_and_resumes(tmp_path, resumable, pair, lora):
    assert_an_ema_is_right_and_resumes(tmp_path, resumable | pair.settings, lora)


def test_the_same_model_and_prompt_give_zero_loss_and_a_warning(tmp_path, base, pair):
    same = write_rows(pair.folder / "same.jsonl", [{"prompt": "Hm?", "images": ["0.png"]}])
    settings = {"student.model": pair.student, "teacher.model": "self", "data.train": same}
    result = train(tmp_path, base | settings).succeeded()
    assert "nothing to learn" in result.output and (result.steps[0]["loss"], result.steps[0]["grad_norm"]) == (0, 0)


@pytest.mark.parametrize(
    ("row", "cap", "side"), [({"images": ["0.png"]}, 30, "student"), ({"teacher_prompt": "x" * 300}, 200, "teacher")]
)
def test_a_prompt_past_the_cap_is_named_and_never_cut(tmp_path, base, pair, row, cap, side):
    rows = write_rows(pair.folder / "long.jsonl", [{"prompt": "Hm?"}, {"prompt": "Hm?", **row}])
    result = train(tmp_path, base | pair.settings | {"data.train": rows, "data.max_prompt_tokens": cap})
    result.refused("long.jsonl, line 2", f"{side}'s prompt", f"max_prompt_tokens ({cap})")
