"""The savings of a step really happen, and change neither its samples nor its gradient."""

import gc
import json
import threading
from functools import partial

import pytest
import torch

from opsd.teacher.scoring import Teacher
from tests.support import checkpoints
from tests.support.files import read_rows, write_picture, write_rows, write_rows_for
from tests.support.gradients import REVEALING_STEP, assert_step_matches
from tests.support.oracle import reference_step
from tests.support.ranks import train
from tests.support.runs import assert_identical
from tests.support.steps import around_each_step, spoil_before


def count_the_students_tokens(folder):
    def wrapper(components, take, step):
        fed = []
        components.models.student.network.decoder.get_input_embeddings().register_forward_pre_hook(
            lambda _, given: fed.append(given[0].numel())
        )
        outcome = take()
        (folder / "fed.json").write_text(json.dumps(sum(fed)))
        return outcome

    around_each_step(wrapper)


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({}, 1),
        ({"train.activation_checkpointing": True, "student.freeze": []}, 1),
        ({"train.gradient_accumulation_steps": 1, "train.zero_stage": 0}, 1),
        ({"train.reuse_prompt_pass": False}, 2),
        ({"train.zero_stage": 3}, 2),
    ],
    ids=str,
)
def test_one_pass_over_the_prompts_serves_sampling_and_training(
    tmp_path, base, student, teacher, rows, settings, passes
):
    settings = base | REVEALING_STEP | settings | {"train.prompts_per_step": 6, "data.shuffle": False}
    result = train(tmp_path, settings, prepare=partial(count_the_students_tokens, tmp_path)).succeeded()
    (step,) = result.steps
    completions = step["completion/tokens"] - len(result.rollouts)  # a last token is not fed
    last_tokens = 6 if passes == 1 else 0  # each prompt's is fed again, to predict the first of a completion
    expected = passes * 6 * step["prompt/mean_length"] + last_tokens + 2 * completions
    assert json.loads((tmp_path / "fed.json").read_text()) == pytest.approx(expected)
    frozen = () if "student.freeze" in settings else ("vision_tower",)
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), frozen)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 2), (2, 3)])
def test_questions_about_one_image_share_it(tmp_path, base, student, teacher, ranks, stage):
    charts = [write_picture(tmp_path / f"{n}.png", 80, 56, seed=n) for n in range(2)]
    questions = [{"id": n, "prompt": f"Bar {'?' * n}", "images": [charts[n % 2]]} for n in range(7)]
    rows = write_rows(tmp_path / "rows.jsonl", questions)
    settings = base | REVEALING_STEP | {"data.train": rows, "train.zero_stage": stage, "student.freeze": []}
    result = train(tmp_path, settings, ranks, prepare=partial(count_the_students_tokens, tmp_path)).succeeded()
    assert_step_matches(result, student, reference_step(student, teacher, rows, result.rollouts), frozen=())
    if ranks == 1:
        assert json.loads((tmp_path / "fed.json").read_text()) < 0.7 * 7 * result.steps[0]["prompt/mean_length"]


@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "divided among ranks"])
def test_a_teachers_kept_prefixes_give_the_reference(tmp_path, base, ranks):
    student, teacher = checkpoints.qwen_vl(tmp_path / "a"), checkpoints.qwen_vl(tmp_path / "b", seed=1)
    rows = write_rows_for(("image", "video"), tmp_path)
    settings = {"student.model": student, "teacher.model": teacher, "data.train": rows, "teacher.prefix_cache_mb": 1}
    settings |= {"train.max_tokens_per_micro_batch": 100, "train.sequence_parallel_size": ranks}
    result = train(tmp_path, base | REVEALING_STEP | settings, ranks).succeeded()
    reference = reference_step(student, teacher, rows, result.rollouts)
    assert_step_matches(result, student, reference, frozen=("visual.patch_embed", "visual.blocks"))


def test_a_teacher_that_changes_keeps_no_prefix_and_says_so(tmp_path, resumable):
    settings = resumable | {"teacher.model": "live", "train.steps": 3, "data.eval": None}
    result = train(tmp_path, settings | {"teacher.prefix_cache_mb": 1}).succeeded()
    assert "warning: teacher.prefix_cache_mb is not used" in result.output
    assert_identical(result, train(tmp_path / "without", settings).succeeded())


def let_the_teacher_work_ahead(folder):
    """As on a device of its own. Each of its passes notes its thread."""

    def hidden(teacher, groups, read=Teacher._hidden):
        with (folder / "threads.jsonl").open("a") as file:
            print(json.dumps(threading.current_thread() is threading.main_thread()), file=file)
        return read(teacher, groups)

    Teacher.works_ahead, Teacher._hidden = True, hidden


def test_workers_and_a_teacher_that_works_ahead_change_no_bit(tmp_path, resumable, unbroken):
    result = train(tmp_path, resumable | {"data.workers": 2}, prepare=partial(let_the_teacher_work_ahead, tmp_path))
    assert_identical(result.succeeded(), unbroken)
    assert set(read_rows(tmp_path / "threads.jsonl")) == {False}


def test_a_workers_error_names_its_row_and_waits_for_its_step(tmp_path, base):
    images = [write_picture(tmp_path / f"{n}.png", 40, 40, seed=n) for n in range(2)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "images": [name]} for name in images])
    settings = {"data.train": rows, "data.shuffle": False, "data.workers": 1, "train.prompts_per_step": 1}
    result = train(tmp_path, base | settings | {"train.steps": 2}, prepare=partial(spoil_before, 1, tmp_path / "1.png"))
    assert len(result.refused("line 2", "1.png").steps) == 1


def count_live_tensors(folder):
    def wrapper(components, take, step):
        if step % 14 == 0:  # the same rows each time
            gc.collect()
            tensors = [each for each in gc.get_objects() if isinstance(each, torch.Tensor)]
            with (folder / "live.jsonl").open("a") as file:
                print(json.dumps([len(tensors), sum(each.nbytes for each in tensors)]), file=file)
        return take()

    around_each_step(wrapper)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_leaves_no_tensor_behind(tmp_path, base, stage):
    settings = {"train.steps": 42, "train.prompts_per_step": 2, "train.zero_stage": stage, "data.shuffle": False}
    settings |= {"rollout.min_new_tokens": 2, "rollout.max_new_tokens": 2, "teacher.prefix_cache_mb": 1}
    train(tmp_path, base | settings, prepare=partial(count_live_tensors, tmp_path)).succeeded()
    first, *later = read_rows(tmp_path / "live.jsonl")
    assert later == [first, first] and first[0] > 50
