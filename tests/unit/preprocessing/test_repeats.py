"""Held-out rows that repeat training rows are counted and named before training."""

import re

import pytest
from PIL import Image

from opsd.distributed import single_process_world
from opsd.preprocessing import open_inputs
from tests.support.files import write_picture, write_rows
from tests.support.parts import make_config


@pytest.fixture
def check(student, tmp_path, monkeypatch):
    def check(data, **options):
        warnings = []
        monkeypatch.setattr("opsd.preprocessing.repeats.log.warning", warnings.append)
        config = make_config({"student.model": student, "data": data, "rollout.max_new_tokens": 4})
        dataset = open_inputs(config, single_process_world(), tmp_path, **options).data
        return dataset, "".join(warnings)

    return check


def named_pairs(warning):
    return [(int(first), int(second)) for first, second in re.findall(r"(\d+) repeats .* (\d+)$", warning, re.M)]


def test_a_repeat_is_known_under_other_ids_paths_and_columns(check, tmp_path):
    write_picture(tmp_path / "a.png", 40, 30)
    write_picture(tmp_path / "b.png", 40, 30, seed=1)
    Image.open(tmp_path / "a.png").save(tmp_path / "copy.bmp")
    train = [
        {"id": "t1", "prompt": "Two and two?", "answer": "4"},
        {"id": "t2", "prompt": "Which is tallest?", "image": "a.png"},
        {"id": "t3", "system": "The text is about cats.", "prompt": "What is it about?", "answer": "cats"},
    ]
    held_out = [
        {"question": "Which is tallest?", "image": "b.png", "answer": "x"},
        {"question": "<image>\nwhich is  tallest?", "img": "copy.bmp", "label": "x"},
        {"question": "Which is lowest?", "image": "a.png", "answer": "x"},
        {"system": "Be brief.", "problem": "Two and two?", "answer": 4},
        {"system": "The text is about dogs.", "prompt": "What is it about?", "answer": "dogs"},
    ]
    files = {"train": write_rows(tmp_path / "t.jsonl", train), "eval": write_rows(tmp_path / "e.jsonl", held_out)}
    dataset, warning = check(files)
    assert warning.startswith("2 of 5 held-out example(s) repeat")
    assert f"{files['eval']}, line 2 repeats {files['train']}, line 2" in warning
    assert named_pairs(warning) == [(2, 2), (4, 1)]
    assert len(dataset.held_out) == 5


def test_a_template_hides_no_repeat_and_makes_none(check):
    train = {"path": [{"text": "A", "question": "True?", "answer": "yes"}], "prompt_template": "{{text}} {{question}}"}
    rows = [{"text": text, "question": "True?", "answer": "yes"} for text in "BA"]
    _, warning = check({"train": train, "eval": {"path": rows, "prompt_template": "{{prompt}} Read: {{text}}"}})
    assert named_pairs(warning) == [(2, 1)]


def test_a_run_names_the_first_few_and_the_check_names_all(check):
    rows = [{"prompt": f"What is {number}?", "answer": number} for number in range(8)]
    assert check({"train": rows[:4], "eval": rows[4:]})[1] == ""
    _, warning = check({"train": rows, "eval": rows[1:]})
    assert warning.startswith("7 of 7") and len(named_pairs(warning)) == 5
    _, warning = check({"train": rows, "eval": rows[1:]}, list_bad_rows=True)
    assert named_pairs(warning) == [(number, number + 1) for number in range(1, 8)]


def test_a_share_keeps_its_split_and_names_the_repeats_in_it(check):
    rows = [
        {"prompt": f"{words} {number}?", "answer": number} for words in ("What is", "what is") for number in range(6)
    ]
    dataset, warning = check({"train": rows, "eval_fraction": 0.4})
    held_out = [int(row) for row in dataset.held_out.entries["row"]]
    assert held_out == [2, 4, 5, 7, 9]  # as version 0.2.0 chose them
    twins = {row: (row + 6) % 12 for row in held_out}
    expected = [(row + 1, twin + 1) for row, twin in twins.items() if twin not in held_out]
    assert expected and named_pairs(warning) == expected
