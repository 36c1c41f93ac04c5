"""The table of `opsd compare`, against direct calculations."""

import json
import math
import shutil
from pathlib import Path
from statistics import stdev

import numpy as np
import pytest
import yaml

from opsd.commands.compare import compare
from opsd.config import build_config
from opsd.data import Question
from opsd.errors import UserError
from opsd.evaluation import GradedReply, write_predictions
from opsd.reporting.intervals import wilson_interval
from tests.support.comparisons import cells_of, write_run
from tests.support.files import FIXTURES, read_rows, write_rows
from tests.support.parts import make_config


@pytest.fixture
def table(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*runs, step=None, source=None, no_settings=False):
        compare(runs, step, source, tmp_path / "page.html", no_settings)
        return cells_of(output := capsys.readouterr().out), output.partition("\n\n")[2]

    return run


def numbers(cell):
    return [float(word.strip("()%")) for word in cell.split() if word != "to"]


def test_wilsons_interval_against_published_values():
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe 1998
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("seeds", [1, 3])
def test_the_paired_difference_is_that_of_a_direct_calculation(table, seeds):
    random = np.random.default_rng(seeds)
    ease = random.random(400)
    scores = {beta: random.random((seeds, 400)) < ease + beta / 5 for beta in (0.25, 0.75)}
    runs = [
        write_run(f"b{beta}-{seed}", dict(random.permutation([*enumerate(own[seed])])), {"loss.beta": beta}, seed)
        for seed in range(seeds)
        for beta, own in scores.items()
    ]
    rows, notes = table(*runs)
    first, second = rows[len(rows) // 2 - 1], rows[-1]
    gaps = scores[0.75].mean(0) - scores[0.25].mean(0)
    lead, margin = gaps.mean(), 1.96 * stdev(gaps) / math.sqrt(400)
    assert second["Paired difference"].startswith(f"{100 * lead:+.1f} (") and first["Paired difference"] == ""
    assert numbers(second["Paired difference"])[1:] == pytest.approx(
        [100 * (lead + s * margin) for s in (-1, 1)], abs=0.15
    )
    share = scores[0.75].mean()
    expected = [100 * each for each in (share, *wilson_interval(share, 400))]
    assert numbers(second["Accuracy (95% interval)"]) == pytest.approx(expected, abs=0.051)
    assert (first["loss.beta"], second["loss.beta"], second["Questions"], notes) == ("0.25", "0.75", "400", "")
    named = [f"b0.75-{seed}" for seed in range(seeds)] + ["3 seeds pooled"] * (seeds > 1)
    assert [row["Run"] for row in rows[len(rows) // 2 :]] == named
    assert (second["Tokens"], second["Time"], second["Step"], second["Before"]) == ("2,000", "0:01:00", "2", "0.0%")


def test_settings_can_be_left_to_the_page(table, tmp_path):
    runs = [write_run(f"a{seed}", {1: 1, 2: seed}, seed=seed) for seed in (0, 1)]
    runs.append(write_run("b", {1: 1, 2: 1}, {"teacher.prompt_template": "Be brief. " * 9}))
    (whole, notes), (short, no_notes) = table(*runs), table(*runs, no_settings=True)
    assert short == [{key: row[key] for key in row if key not in ("seed", "teacher.prompt_template")} for row in whole]
    assert short != whole and "Be brief." in notes and not no_notes
    assert "teacher.prompt_template</th>" in (tmp_path / "page.html").read_text()


def test_it_says_where_questions_differ_and_pairs_those_that_are_shared(table):
    first = write_run("a", {1: 0, 2: 1, 3: 1, 4: 1})
    some, none = write_run("b", {1: 1, 2: 1, 5: 0}, {"loss.beta": 0}), write_run("c", {6: 1}, {"loss.beta": 1})
    rows, notes = table(first, some, none)
    assert rows[1]["Paired difference"].startswith("+50.0") and rows[2]["Paired difference"] == ""
    assert (
        "b and a were not evaluated on the same questions: they had 3 and 4. The paired difference is on the 2" in notes
    )
    assert "c and a were not evaluated on the same questions: they had 1 and 4. They share none." in notes


def test_seeds_that_hold_out_their_own_questions_are_paired_seed_by_seed(table):
    runs = [write_run("a0", {1: 0, 2: 0}), write_run("a1", {3: 1, 4: 0}, seed=1)]
    runs += [write_run("b0", {1: 1, 2: 0}, {"loss.beta": 0}), write_run("b1", {3: 1, 4: 0}, {"loss.beta": 0}, 1)]
    rows, notes = table(*runs)
    assert [row["Paired difference"].partition(" ")[0] for row in rows[3:]] == ["+50.0", "+0.0", "+25.0"]
    assert [row["seed"] for row in rows[3:]] == ["0", "1", ""] and rows[5]["Questions"] == "4"
    assert notes.count("The seeds of") == 2 and "they had" not in notes


def test_a_repeated_question_counts_each_time_and_a_repeated_seed_is_not_pooled(table):
    rows, _ = table(write_run("a", [(1, 0), (1, 0), (2, 1)]), write_run("b", [(2, 1), (1, 1), (1, 0)]))
    assert [row["Run"] for row in rows] == ["a", "b"] and rows[1]["Paired difference"].startswith("+33.3")


def test_settings_are_shown_as_they_are_written_and_nothing_is_cut(table):
    template = "The answer is {{ answer }} | or is it?\n\x1b[2J{{ prompt }}"
    changes = {"loss.routing": "mine:loss", "teacher.prompt_template": template, "teachers.large.model": "a|b"}
    first = write_run("a", {1: 1}, {"teachers.large.model": "c", "student.processor.size": 3, "logging.run_name": "n"})
    rows, notes = table(first, write_run("b", {1: 1}, changes))
    differing = {key: [row[key] for row in rows] for key in rows[0] if "." in key}
    assert differing == {
        "student.processor.size": ["3", ""],
        "teacher.prompt_template": ["null", "[1]"],
        "teachers.large.model": ["c", "a\\|b"],
        "loss.routing": ["opsd", "mine:loss"],
    }
    assert notes == f"- [1] is {json.dumps(template)}\n"


def test_what_a_run_lacks_is_blank(table, tmp_path):
    runs = [write_run(name, {1: 1}, {"loss.beta": n / 4}) for n, name in enumerate(("whole", "early", "bare", "new"))]
    write_rows("early/metrics.jsonl", read_rows("early/metrics.jsonl")[:2])
    write_rows("bare/metrics.jsonl", [{"step": 1, "loss": 1.0, "time/step": 3}])
    write_rows("new/metrics.jsonl", [])
    (tmp_path / "whole/final").rmdir()
    rows, notes = table(*runs)
    measured = [[row[key] for key in ("Step", "Before", "Accuracy (95% interval)", "Tokens", "Time")] for row in rows]
    assert measured[1:] == [["1", "0.0%", "", "1,000", "0:00:30"], ["1", "", "", "", "0:00:03"], ["0", "", "", "", ""]]
    assert "whole is not finished" in notes and "early has no held-out score at step 1" in notes


def test_a_released_run_has_its_accuracy_and_cannot_be_paired(table):
    released = FIXTURES / "format-1/routed"
    rows, notes = table(released, FIXTURES / "format-1/full", write_run("new", {1: 1}))
    tokens = sum(line.get("completion/tokens", 0) for line in read_rows(released / "metrics.jsonl"))
    assert (rows[0]["Run"], rows[0]["Accuracy (95% interval)"], rows[0]["Tokens"]) == (
        str(released),
        "0.0%",
        str(tokens),
    )
    assert rows[2]["Paired difference"] == "" and f"{released} has no record of its questions" in notes


def test_a_pool_with_a_released_seed_has_no_interval_and_no_pairs(table, tmp_path):
    runs = [write_run("a", {1: 0}, {"loss.beta": 0}), write_run("b0", {1: 1}), write_run("b1", {1: 0}, seed=1)]
    (tmp_path / "b1/verdicts/step-000002.jsonl").unlink()
    pooled = table(*runs)[0][-1]
    assert (pooled["Accuracy (95% interval)"], pooled["Paired difference"]) == ("50.0%", "")


def test_a_step_a_source_and_sampled_replies(table):
    runs = [write_run("a", {1: 0, 2: 1, 3: 0}, sampled=True), write_run("b", {1: 1, 2: 1, 3: 1}, sampled=True)]
    assert [table(*runs, step=0)[0][1][key] for key in ("Step", "Tokens")] == ["0", ""]
    (_, row), _ = table(*runs, source="odd")
    assert (row["Questions"], row["Paired difference"][:6]) == ("2", "+100.0")
    assert (row["mean@2 (95% interval)"][:5], row["Paired difference in mean@2"][:5]) == ("50.0%", "+50.0")
    for asked, words in (({"step": 7}, "at step 7"), ({"source": "od"}, "of the held-out set od")):
        with pytest.raises(UserError, match=f"No run has an evaluation {words}"):
            table(*runs, **asked)


def test_files_of_opsd_eval_are_paired_and_keep_their_runs_settings(table, tmp_path):
    run, files = write_run("a", {1: 1, 2: 1}, {"loss.beta": 0}), []
    for name, model, scores in (("base", "owner/model", (0, 0)), ("a", tmp_path / "a/checkpoints/step-000001", (1, 0))):
        verdicts = read_rows(run / "verdicts/step-000002.jsonl")
        lines = [each | {"model": str(model), "score": score} for each, score in zip(verdicts, scores, strict=True)]
        write_rows(files.append(tmp_path / f"{name}.jsonl") or files[-1], lines)
    write_rows(released := tmp_path / "old.jsonl", [{"id": 1, "text": "4", "correct": True}])
    rows, notes = table(*files, write_run("b", {1: 1, 2: 1}), released)
    assert [row["loss.beta"] for row in rows] == ["", "0.0", "0.5", ""] and rows[1]["Tokens"] == "1,000"
    assert [row["Paired difference"].partition(" ")[0] for row in rows] == ["", "+50.0", "+100.0", ""]
    assert rows[3]["Accuracy (95% interval)"].startswith("100.0% (") and "old.jsonl has no record" in notes


def test_what_is_no_run_is_refused(table, tmp_path):
    run = write_run("a", {1: 1})
    for path, cause in (
        (tmp_path / "none", "does not exist"),
        (tmp_path, "has no metrics.jsonl"),
        (write_run("b", {1: math.nan}), "line 1: this is no verdict"),
        (run / "config.yaml", "line 1: this is no verdict"),
    ):
        with pytest.raises(UserError, match=cause):
            table(run, path)


def test_a_seed_that_has_not_reached_the_step_is_left_out_of_its_pool(table):
    runs = [write_run(f"s{seed}", {1: 1, 2: seed % 2}, seed=seed) for seed in range(3)]
    write_rows("s2/metrics.jsonl", read_rows("s2/metrics.jsonl")[:2])
    (*_, early, pooled), notes = table(*runs, step=2)
    assert (pooled["Run"], pooled["Accuracy (95% interval)"][:5], pooled["Tokens"]) == (
        "2 seeds pooled",
        "75.0%",
        "2,000",
    )
    assert (early["Step"], early["Tokens"], notes) == ("", "", "- s2 has only 1 step(s).\n")


JUDGED = {"data.answer_match": "my:judge", "reward.functions": {"name": "my:judge", "arguments": {"strict": True}}}


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"data.answer_match": "relaxed"}, 'data.answer_match is "relaxed" against "exact"'),
        ({}, {"reward.extract": "boxed"}, 'reward.extract is "boxed" against null'),
        ({}, {"eval.max_new_tokens": 8}, "eval.max_new_tokens is 8 against 256"),
        ({}, {"rollout.max_new_tokens": 8}, "eval.max_new_tokens is 8 against 256"),
        ({"eval.samples": 2}, {"eval.samples": 2, "rollout.top_k": 5}, "eval.top_k is 5 against null"),
        (
            JUDGED,
            JUDGED | {"reward.functions": {"name": "my:judge", "arguments": {"strict": False}}},
            '"strict": false',
        ),
        ({}, {"rollout.max_new_tokens": 8, "eval.max_new_tokens": 256}, None),
        ({}, {"rollout.temperature": 0.5, "reward.functions": "relaxed", "eval.teachers": False}, None),
    ],
)
def test_scores_under_other_settings_are_marked_even_without_the_settings_columns(table, first, second, words):
    rows, notes = table(write_run("a", {1: 1, 2: 0}, first), write_run("b", {1: 1, 2: 1}, second), no_settings=True)
    assert rows[1]["Paired difference"].endswith(", scored otherwise") == bool(words)
    if words:
        assert notes.startswith("- b and a were scored under different settings") and words in notes
    else:
        assert notes == ""


def write_scored(run, settings):
    """Write what `opsd eval` would, for the run's model under `settings`."""
    question = Question(key="k1", text="Question 1?", answers=("4",), images=())
    reply = GradedReply(1, "odd", "Reply 1", True, [], 1.0, [], question, False)
    write_predictions(run / "predictions.jsonl", [reply], str(run / "final"), False, make_config(settings))
    return run / "predictions.jsonl"


def test_a_file_of_opsd_eval_is_known_by_its_own_settings_and_not_by_its_runs(table):
    first = write_scored(write_run("a", {1: 1}), {})
    second = write_scored(write_run("b", {1: 1}, seed=1), {"eval.max_new_tokens": 8})
    rows, notes = table(first, second)
    assert len(rows) == 2 and "eval.max_new_tokens is 8 against 256" in notes  # and the seeds are not pooled
    assert table(first, first.parent)[1] == ""

    write_rows("mixed.jsonl", read_rows(first) + read_rows(second))
    with pytest.raises(UserError, match="not one evaluation"):
        table(Path("mixed.jsonl"))
    write_rows(second, [{key: value for key, value in read_rows(second)[0].items() if key != "scoring"}])
    assert "settings of evaluation are not recorded in b/predictions.jsonl" in table(first, second)[1]


def test_a_grader_that_changed_under_the_same_name_shows_in_its_scores(table):
    _, notes = table(write_run("a", {1: 1, 2: 0}, text="Four"), write_run("b", {1: 1, 2: 1}, text="Four"))
    assert "b and a got different scores for the same reply to 1 question(s)" in notes


def test_it_says_of_a_run_that_no_step_beat_the_start(table):
    runs = [write_run("a", {1: 0, 2: 1}), write_run("b", {1: 0, 2: 0})]
    assert table(*runs)[1].startswith("- b: No step beat the start")
    assert "- a: No step beat the start" in table(*runs, source="odd")[1]
    assert table(*runs, step=0)[1] == ""


def test_a_run_of_0_2_0_is_pooled_with_a_new_one_of_the_same_settings(table, tmp_path):
    released = FIXTURES / "release-0.2.0/finished"
    new = shutil.copytree(released, tmp_path / "new")
    settings = yaml.safe_load((released / "config.yaml").read_text())
    del settings["loss"]["chunk_tokens"], settings["rollout"]["max_cache_tokens"]
    del settings["train"]["max_tokens_per_micro_batch"], settings["train"]["activation_checkpointing"]
    settings["logging"]["tensorboard"] = True
    (new / "config.yaml").write_text(yaml.safe_dump(build_config(settings, {"seed": 1}).resolved()))
    rows, _ = table(released, new)
    assert rows[-1]["Run"] == "2 seeds pooled" and list(rows[0])[:3] == ["Run", "seed", "Step"]
    assert "loss.chunk_tokens" in table(released, write_run("other", {1: 1}, {"loss.chunk_tokens": 64}))[0][0]
