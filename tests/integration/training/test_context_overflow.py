"""A sample whose context gives it a prompt that does not fit its teacher goes without one."""

import pytest

from tests.support import checkpoints
from tests.support.files import write_rows
from tests.support.ranks import train

CONTEXT_LENGTH = 200


def all_right(completions):
    return [1.0] * len(completions)


def with_feedback(first):
    """Makes a reward that fails both samples of a group, and gives the first of them `first` characters of feedback."""
    return lambda completions: [{"score": 0.0, "feedback": "x" * length} for length in (first, 3)]


@pytest.fixture
def settings(tmp_path):
    rows = [{"prompt": "q" * length, "answer": "1"} for length in (5, 150, 6)]
    return {
        "student.model": checkpoints.text_model(tmp_path / "model", max_position_embeddings=CONTEXT_LENGTH),
        "teacher.context": "sibling",
        "data.train": write_rows(tmp_path / "rows.jsonl", rows),
        "data.shuffle": False,
        "rollout.samples_per_prompt": 2,
        "rollout.max_new_tokens": 4,
        "train.prompts_per_step": 1,
    }


def test_a_run_goes_on_past_a_sibling_that_does_not_fit(tmp_path, settings):
    result = train(tmp_path, settings | {"data.answer_match": f"{__name__}:all_right", "train.steps": 3}).succeeded()
    assert [step["context/teacher/too_long"] for step in result.steps] == [0, 1, 0]
    assert [step["context/teacher"] for step in result.steps] == [1, 0, 1]
    assert [step["loss"] > 0 for step in result.steps] == [True, False, True]
    assert "In step 2, teacher scores no sample" in result.output


def test_feedback_that_does_not_fit_trains_as_no_feedback_does(tmp_path, settings):
    def first_step(length):
        reward = {"name": f"{__name__}:with_feedback", "arguments": {"first": length}}
        changes = {"reward.functions": [reward], "train.steps": 1}
        return train(tmp_path / str(length), settings | changes).succeeded().steps[0]

    overflowing = first_step(1_000_000)
    without = first_step(0)
    assert overflowing["context/teacher/too_long"] == 0.5 and without["context/teacher/too_long"] == 0
    assert overflowing["loss"] == without["loss"] > 0 and overflowing["grad_norm"] == without["grad_norm"]
