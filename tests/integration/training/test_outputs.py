"""The run folder, the console and the exported model."""

from collections import Counter

import pytest
from transformers import AutoProcessor

from opsd.config.loading import load_config
from tests.support.checks.training.output_checks import (
    assert_final_model_generates,
    assert_head_survives,
    assert_nothing_to_learn,
)
from tests.support.files import copy_checkpoint, edited_json, write_rows
from tests.support.ranks import train
from tests.support.runs import undocumented


@pytest.fixture(scope="module")
def run(base, rows, tmp_path_factory):
    settings = {"data.eval": rows, "train.steps": None, "train.epochs": 2, "train.prompts_per_step": 3}
    settings |= {"train.eval_every": 2, "train.save_every": 2, "rollout.samples_per_prompt": 2}
    settings |= {"train.learning_rate": 0.01}
    return train(tmp_path_factory.mktemp("outputs"), base | settings, 2).succeeded()


def test_epochs_train_every_row_equally_often(run):
    assert [step["step"] for step in run.steps] == [1, 2, 3, 4, 5]
    assert Counter(rollout["id"] for rollout in run.rollouts) == {f"r{n}": 4 for n in range(7)}


def test_accuracy_is_measured_before_during_and_after(run):
    assert [line["step"] for line in run.evaluations] == [0, 2, 4, 5]
    assert ["eval/teacher_accuracy" in line for line in run.evaluations] == [True, False, False, False]


def test_metrics_describe_the_samples_of_all_ranks(run, student):
    tokenizer = AutoProcessor.from_pretrained(student).tokenizer
    for step in run.steps:
        lengths = [len(rollout["completion_ids"]) for rollout in run.rollouts if rollout["step"] == step["step"]]
        assert step["completion/mean_length"] == pytest.approx(sum(lengths) / len(lengths))
        assert (step["completion/max_length"], step["completion/tokens"]) == (max(lengths), sum(lengths))
    assert all(tokenizer.decode(r["completion_ids"], skip_special_tokens=True) == r["text"] for r in run.rollouts)


def test_every_metric_is_documented(run):
    assert undocumented(run.steps[0] | run.evaluations[0]) == []


def test_the_console_shows_progress(run):
    assert run.output.count("step 5/5  loss ") == 1 and "KL fwd" in run.output and " left" in run.output


def test_the_resolved_settings_load_again(run):
    config = load_config(str(run.folder / "config.yaml"))
    assert (config.train.epochs, config.train.steps, config.train.token_budget) == (2, None, 16384)


def test_the_final_model_generates_in_plain_transformers(run, student):
    assert_final_model_generates(run.folder / "final", student)


def test_rollouts_are_written_on_logged_steps_only(tmp_path, base):
    settings = {"train.steps": 5, "train.prompts_per_step": 1, "logging.rollouts_every": 2}
    result = train(tmp_path, base | settings).succeeded()
    assert {rollout["step"] for rollout in result.rollouts} == {2, 4}


def test_privilege_changes_the_loss_and_not_the_samples(tmp_path, base, rows):
    row = {"prompt": "Hm?", "images": [rows.replace("rows.jsonl", "0.png")], "hint": "Left.", "bbox": [4, 4, 40, 30]}
    settings = base | {"teacher.model": "self", "data.train": write_rows(tmp_path / "one.jsonl", [row])}
    settings |= {"train.prompts_per_step": 1}
    privileges = [{"teacher.prompt_template": "{{ hint }} {{ prompt }}"}, {"teacher.crop": "alone"}]
    privileges += [{"teacher.crop": "beside"}, {"teacher.processor": {"image_mean": [0.1, 0.1, 0.1]}}]
    runs = [train(tmp_path / str(n), settings | privilege).succeeded() for n, privilege in enumerate(privileges)]
    assert all(run.rollouts == runs[0].rollouts and "nothing to learn" not in run.output for run in runs)
    assert len({run.steps[0]["loss"] for run in runs} - {0}) == 4


def test_only_our_sampling_settings_apply(tmp_path, base, student):
    narrow = copy_checkpoint(student, tmp_path / "narrow")
    with edited_json(f"{narrow}/generation_config.json") as generation:
        generation.update(top_k=1, repetition_penalty=5.0, temperature=0.1)
    settings = base | {"train.prompts_per_step": 1}
    plain = train(tmp_path / "plain", settings).succeeded()
    assert train(tmp_path, settings | {"student.model": narrow}).succeeded().rollouts == plain.rollouts


def test_the_same_model_and_prompt_give_zero_loss_and_a_warning(tmp_path, base):
    assert_nothing_to_learn(tmp_path, base, beta=0.5)


def test_a_tied_head_survives_zero_3_when_the_tying_flags_disagree(tmp_path, base):
    assert_head_survives(tmp_path, base, has_own_head=False, stage=3)
