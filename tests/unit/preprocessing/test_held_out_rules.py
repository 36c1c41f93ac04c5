"""What held-out rows and retained prompts are measured by, and what is refused before any weights load."""

import logging

import pytest

from opsd.distributed import single_process_world
from opsd.errors import UserError
from opsd.preprocessing import open_inputs
from opsd.setup.teacher_lead import require_measurable_lead
from tests.support import checkpoints
from tests.support.parts import make_config

ANSWERED = [{"prompt": f"{n} and {n}?", "answer": str(2 * n), "hint": "Add."} for n in range(4)]
PROMPTS = [{"prompt": f"Tell me of {n}.", "hint": "Be brief."} for n in range(4)]
HINTED = {"teacher.prompt_template": "{{ prompt }} {{ hint }}"}
SFT = {"loss.routing": "sft"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def check(model, tmp_path):
    def check(settings, **options):
        config = make_config({"student.model": model, "data.train": ANSWERED, "rollout.max_new_tokens": 4} | settings)
        return open_inputs(config, single_process_world(), tmp_path, **options)

    return check


@pytest.mark.parametrize(
    ("settings", "trains", "is_measured"),
    [
        ({"data.eval": ANSWERED}, True, True),
        ({"data.eval": ANSWERED}, False, False),
        ({"data.eval": ANSWERED, "eval.divergence": True}, False, True),
        ({"data.eval": ANSWERED, "eval.divergence": False}, True, False),
        ({"data.eval": [{"prompt": "No hint?", "answer": "No"}], "eval.teachers": False}, True, False),
        ({"data.eval": ANSWERED, "teacher.context": "sibling"}, True, False),
        ({"data.eval": ANSWERED} | SFT, True, False),
        ({"data.eval": PROMPTS} | SFT, True, True),
        ({"data.eval": PROMPTS, "eval.teachers": False}, True, True),
        ({"data.eval": PROMPTS, "data.answer_match": "choice"}, False, True),
        ({"data.train": PROMPTS, "data.eval_fraction": 0.5, "eval.teachers": False}, True, True),
    ],
)
def test_the_teacher_scores_the_replies_where_it_can_and_is_wanted(check, settings, trains, is_measured):
    inputs = check(HINTED | settings, trains=trains)
    assert set(inputs.data.scoring_teachers) == ({"teacher"} if is_measured else set())
    assert set(inputs.data.scoring_teachers) <= inputs.teachers.keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.eval": PROMPTS, "eval.divergence": False}, "needs an `answer`.* eval.divergence is false"),
        ({"data.eval": PROMPTS, "teacher.context": "sibling"}, "needs an `answer`.* teacher.context reads"),
        ({"data.eval": ANSWERED, "teacher.context": "sibling", "eval.divergence": True}, "is true, but no teacher"),
        ({"data.eval": PROMPTS} | SFT, "teacher is the student with the same prompt"),
        ({"data.train": [{"prompt": "A?", "teacher_prompt": "A!"}], "data.eval": PROMPTS}, "teacher is the student"),
        ({"data.eval": [{"prompt": "A?", "answer": "Paris"}], "data.answer_match": "choice"}, "a choice's letter"),
        ({"data.eval_fraction": 0.5, "data.answer_match": "choice"}, "eval_fraction holds out .* a choice's letter"),
        ({"eval.retain": [{"prompt": "x" * 5000}]}, "past its model's context"),
        ({"eval.retain": "missing.jsonl"}, "eval.retain: cannot read"),
    ],
)
def test_what_nothing_could_measure_is_refused_by_name(check, settings, message):
    with pytest.raises(UserError, match=message):
        check(settings)


def test_a_teachers_lead_needs_answers(check):
    held_out = check(HINTED | {"data.eval": PROMPTS, "train.min_teacher_lead": 0.1}).data.held_out
    with pytest.raises(UserError, match="no held-out row has an answer"):
        require_measurable_lead(held_out.config, held_out)


@pytest.mark.parametrize(
    ("rows", "level", "phrase"),
    [
        (PROMPTS, logging.INFO, "have no answers"),
        ([row | {"Antwort": "4"} for row in PROMPTS], logging.WARNING, "If the answers are in `Antwort`,"),
        (ANSWERED + PROMPTS[:1], logging.WARNING, "1 of the 5 held-out examples have no answer"),
    ],
)
def test_the_start_says_that_answers_are_missing(check, monkeypatch, rows, level, phrase):
    said = []
    monkeypatch.setattr("opsd.preprocessing.held_out_rules.log.log", lambda *arguments: said.append(arguments))
    check(HINTED | {"data.eval": rows})
    ((said_level, message),) = said
    assert said_level == level and phrase in message


def test_retained_prompts_are_read_as_written(check):
    task = {"data.train": [{"Frage": "Wo?", "hint": "Da."}], "data.columns": {"prompt": "Frage"}}
    task |= {"data.prompt_template": "Task: {{ prompt }}", "data.instruction": "Be brief."}
    inputs = check(HINTED | task | {"eval.retain": [{"question": "Name a river.", "teacher_prompt": "The Nile."}]})
    (view,) = inputs.data.retained.prompts[0].views.values()
    assert [message.text for message in view.messages] == ["Name a river."]


def test_the_initial_student_is_the_reference_unless_that_is_another_model(check, tmp_path):
    retain = {"eval.retain": PROMPTS}
    assert check(retain | {"teachers.reference.placement": "cpu"}).data.retained.initial.role == "teachers.reference"
    inputs = check(retain | {"teachers.reference.model": checkpoints.text_model(tmp_path / "other", seed=1)})
    assert inputs.teachers[inputs.data.retained.initial.role].same_weights(inputs.student)
