"""`opsd eval` and `opsd probe`."""

import json
from statistics import fmean

import pytest

from tests.support.checks.commands.eval_command import check_a_run_answers_as_generate_does, command, two_sampled_sets
from tests.support.files import read_rows, write_rows
from tests.support.ranks import run_ranks, train


def test_a_lora_run_its_final_model_and_its_checkpoint_answer_as_generate_does(tmp_path, base, rows):
    check_a_run_answers_as_generate_does(tmp_path, base | {"student.lora": {"r": 2}}, rows)


def test_accuracy_and_pass_at_k_are_the_same_on_any_number_of_ranks(tmp_path, base, rows):
    settings = base | {"data.eval": rows, "data.answer_match": "tests.support.rewards:lucky", "eval.samples": 3}
    settings |= {"teacher.model": "/no/such/model", "teacher.prompt_template": "{{ gone }}"}  # neither is read
    results = [command("eval", tmp_path / str(ranks), settings, ranks=ranks).succeeded() for ranks in (1, 3)]
    one, three = (read_rows(result.folder / "predictions.jsonl") for result in results)
    assert one == three and [each["id"] for each in one] == [f"r{n}" for n in range(7)]
    assert f"interval: {fmean(each['correct'] for each in one):.1%} (" in results[1].output
    solved = fmean(any(each["samples_correct"]) for each in one)
    assert 0 < solved < 1 and f"pass@3: {solved:.1%}" in results[1].output and "pass@2" in results[1].output
    assert [path.name for path in results[1].folder.iterdir()] == ["predictions.jsonl"]
    command("eval", tmp_path, base).refused("Set data.eval")


def test_accuracy_is_the_mean_of_partial_credit(tmp_path, base):
    row = {"prompt": "Q", "answer": "?"}
    settings = base | {"data.eval": write_rows(tmp_path / "held.jsonl", [row]), "data.answer_match": "vqa"}
    predictions = command("eval", tmp_path, settings).succeeded().folder / "predictions.jsonl"
    said = read_rows(predictions)[0]["text"]
    write_rows(tmp_path / "held.jsonl", [row | {"answer": [said] * 2 + ["something else"] * 8}])
    assert "interval: 60.0% (" in command("eval", tmp_path, settings).succeeded().output
    assert [(each["score"], each["correct"]) for each in read_rows(predictions)] == [(0.6, False)]
    command("probe", tmp_path, settings).succeeded()
    assert json.loads(predictions.with_name("probe.json").read_text())["student"] == 0.6


def test_the_probes_kl_is_the_first_training_steps(tmp_path, base):
    settings = base | {"rollout.samples_per_prompt": 1}
    found = json.loads((command("probe", tmp_path, settings, ranks=2).succeeded().folder / "probe.json").read_text())
    (step,) = train(tmp_path, settings).succeeded().steps
    assert (found["kl/forward"], found["kl/reverse"]) == pytest.approx(
        (step["kl/forward"], step["kl/reverse"]), rel=1e-4
    )


def test_the_probe_keeps_each_rows_replies_as_opsd_eval_would_give_them(tmp_path, base):
    rows = [{"prompt": f"What is {n} and {n}?", "answer": str(2 * n)} for n in range(5)]
    settings = base | {"data.eval": write_rows(tmp_path / "held.jsonl", rows), "eval.max_new_tokens": 1}
    expected = {}
    for side in ("student", "teacher"):
        alone = command("eval", tmp_path, settings | {"student.model": base[f"{side}.model"]}).succeeded()
        expected[side] = [each["text"] for each in read_rows(alone.folder / "predictions.jsonl")]
    assert expected["student"] != expected["teacher"]

    def probe(changes):
        result = command("probe", tmp_path, settings | changes).succeeded()
        texts = {path.stem: [each["text"] for each in read_rows(path)] for path in (result.folder / "probe").iterdir()}
        return result.output, texts, json.loads((result.folder / "probe.json").read_text())

    _, texts, found = probe({"teacher.prompt_template": "{{ prompt }} It is {{ answer }}"})
    assert texts["teacher_without_privilege"] == expected["teacher"] and "teacher_with_shuffled_privilege" in texts
    assert found["answer_shown"] == found["at_cap/student"] == 1

    # Without a privilege the teacher answers once, and the last probe's further rows are gone.
    output, texts, found = probe({})
    assert texts == expected | {"teacher_without_privilege": expected["teacher"]}
    assert "Scoring: teacher without" not in output and found["answer_shown"] == 0
    files = [str(tmp_path / f"run/probe/{side}.jsonl") for side in expected]
    assert files[1] in run_ranks(tmp_path, ["compare", *files]).succeeded().output


def test_named_sets_get_the_mean_and_the_pass_rate_of_samples_with_their_own_settings(tmp_path, resumable, rows):
    settings = resumable | two_sampled_sets(rows) | {"train.steps": 1, "train.zero_stage": 3}
    run = train(tmp_path / "trained", settings, ranks=2).succeeded()
    logged = run.evaluations[-1]

    # One process draws the same samples from the exported weights, when it is given the same settings as `rollout`.
    for key in ("eval.temperature", "eval.top_k", "rollout.top_k"):
        del settings[key]
    settings["rollout.temperature"] = 1.5
    result = command("eval", tmp_path, settings, "--checkpoint", run.folder).succeeded()
    predictions = read_rows(result.folder / "predictions.jsonl")

    for prefix, sources in {"": ("first", "b"), "source/first/": ("first",), "source/b/": ("b",)}.items():
        groups = [prediction["samples_correct"] for prediction in predictions if prediction["source"] in sources]
        assert logged[f"{prefix}eval/mean@4"] == pytest.approx(fmean(map(fmean, groups)))
        assert logged[f"{prefix}eval/pass@4"] == pytest.approx(fmean(map(any, groups)))
    assert 0 < logged["eval/mean@4"] < logged["eval/pass@4"] < 1
    assert f"mean@4: {logged['eval/mean@4']:.1%}" in result.output
