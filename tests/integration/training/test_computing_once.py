"""The savings of a step really happen, and change neither its samples nor its gradient."""

import json
import threading
import traceback
from functools import partial

import pytest

from opsd.teacher.scoring import Teacher
from tests.support.checks.training import computing_once
from tests.support.checks.training.runs import NO_CHECKPOINTS, TRAINED_TOWER
from tests.support.files import read_rows, write_picture, write_rows
from tests.support.ranks import train
from tests.support.runs import assert_identical
from tests.support.steps import spoil_before


@pytest.mark.parametrize(
    ("settings", "passes"), [({}, 1), (TRAINED_TOWER, 1), ({"train.reuse_prompt_pass": False}, 2)], ids=str
)
def test_one_pass_over_the_prompts_serves_sampling_and_training(tmp_path, base, settings, passes):
    computing_once.check_passes_over_the_prompts(tmp_path, base | settings, passes)


def test_questions_about_one_image_share_it(tmp_path, base):
    computing_once.check_questions_about_one_image_share_it(tmp_path, base, ranks=1, stage=2)


def test_a_teacher_that_changes_keeps_no_prefix_and_says_so(tmp_path, resumable):
    settings = resumable | NO_CHECKPOINTS | {"teacher.model": "live", "train.steps": 3, "data.eval": None}
    result = train(tmp_path, settings | {"teacher.prefix_cache_mb": 1}).succeeded()
    assert "warning: teacher.prefix_cache_mb is not used" in result.output
    assert_identical(result, train(tmp_path / "without", settings).succeeded())


def let_the_teacher_work_ahead(folder):
    """As on a device of its own. Each of its passes in a step notes its thread."""

    def hidden(teacher, groups, read=Teacher._compute_hidden_states):
        if not any(frame.name == "with_divergences" for frame in traceback.extract_stack()):
            with (folder / "threads.jsonl").open("a") as file:
                print(json.dumps(threading.current_thread() is threading.main_thread()), file=file)
        return read(teacher, groups)

    Teacher.works_ahead, Teacher._compute_hidden_states = True, hidden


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


def test_a_step_leaves_no_tensor_behind(tmp_path, base):
    computing_once.check_a_step_leaves_no_tensor_behind(tmp_path, base, stage=2, steps=14)
