"""How the console, the report and `opsd compare` show a divergence, a drift and a fork."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import pytest

from opsd.commands.compare import compare
from opsd.errors import UserError
from opsd.plugins import Event
from opsd.reporting import group_into_pools, print_outcome, read_evaluation, write_report
from opsd.reporting.comparison.changes import changes_from
from opsd.reporting.intervals import TokenSum, paired_token_lead, t_quantile
from opsd.reporting.loggers import ConsoleLogger
from opsd.reporting.page.curves import charts_by_section
from opsd.reporting.page.gain_and_drift import gain_charts
from tests.support.comparisons import cells_of, write_run, write_unanswered_run
from tests.support.files import read_rows, write_rows
from tests.support.parts import make_config

DIFFERENCE = "Paired difference in divergence"
REPLIES = [(0.1, 10), (0.4, 30), (0.2, 20), (0.5, 40)]  # their mean over tokens is 0.37
SLOWER = {"train.learning_rate": 1e-6}


@pytest.fixture
def table(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*runs, step=None):
        compare(runs, step, None, tmp_path / "page.html")
        output = capsys.readouterr().out
        return cells_of(output), output.partition("\n\n")[2]

    return run


def pools(*runs, step=None):
    return group_into_pools([read_evaluation(run, step, None) for run in runs])


def fork(folder, parent, settings=None, seed=0, step=1):
    checkpoint = parent.absolute() / f"checkpoints/step-{step:06d}"
    run = write_unanswered_run(folder, REPLIES, {"train.fork_from": str(checkpoint)} | (settings or {}), seed)
    origin = {"run": str(parent.absolute()), "checkpoint": str(checkpoint), "step": step}
    (run / "fork.json").write_text(json.dumps(origin))
    return run


@pytest.mark.parametrize(
    ("metrics", "said"),
    [
        ({"eval/divergence": 0.25}, "Held-out divergence at step 2: 0.25 on 2 prompt(s)"),
        ({"eval/drift": 0.5}, "Drift at step 2: 0.5"),
        ({"eval/accuracy": 1, "eval/divergence": 0.25, "eval/drift": 0.5}, "1 question(s), divergence 0.25, drift 0.5"),
    ],
)
def test_the_console_gives_what_an_evaluation_has(tmp_path, caplog, metrics, said):
    caplog.set_level(logging.INFO, "opsd")
    ConsoleLogger(make_config(), 2, []).on_evaluate(Event(2, 2, tmp_path, metrics, verdicts=[{"score": 1}, {}]))
    assert said in caplog.text


@pytest.mark.parametrize(("divergence", "is_said"), [(0.5, False), (1.5, True)])
def test_a_divergence_beats_the_start_by_falling(table, caplog, divergence, is_said):
    caplog.set_level(logging.INFO, "opsd")
    run = write_unanswered_run("a", [(divergence, 4)], drift=0.125)
    print_outcome(run, read_rows(run / "metrics.jsonl"))
    page = write_report([run]).read_text()
    assert f"Held-out divergence: before 1, after {divergence}" in caplog.text
    assert f"1 → {divergence}<" in page and "Accuracy" not in page
    for text in (caplog.text, page, table(run)[1]):
        assert ("No step beat the start: divergence was 1 " in text) == is_said
    assert "eval.retain: 0.125" in caplog.text and "<dd>0.125</dd>" in page


def test_students_t_against_its_table():
    assert [t_quantile(degrees) for degrees in (2, 5, 30)] == pytest.approx([4.303, 2.571, 2.042], rel=0.01)


@pytest.mark.parametrize("questions", [8, 60])
def test_the_interval_holds_the_true_difference_in_19_of_20_trials(questions):
    random = np.random.default_rng(questions)

    def draw(count):
        """Long replies diverge more, so the mean of the replies' means is not the mean over tokens."""
        tokens = random.integers(5, 60, count) + random.integers(0, 20, (2, count))
        means = tokens / 100 * [[1.0], [0.8]] + random.random(count) + 0.2 * random.random((2, count))
        return means * tokens, tokens

    totals, tokens = draw(1_000_000)
    truth = np.subtract(*totals.sum(1) / tokens.sum(1))
    held = 0
    for _ in range(600):
        totals, tokens = draw(questions)
        lead, margin = paired_token_lead(*(list(map(TokenSum, totals[side], tokens[side])) for side in (0, 1)))
        held += abs(lead - truth) <= margin
    assert held / 600 == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("seeds", [1, 2])
def test_the_paired_difference_is_that_of_a_direct_calculation(table, seeds):
    random = np.random.default_rng(seeds)
    tokens = random.integers(1, 50, (2, seeds, 31))
    means = random.random((2, seeds, 31)) * [[[1.0]], [[0.5]]]
    runs = [
        write_unanswered_run(
            f"{side}-{seed}",
            zip(means[side, seed].tolist(), tokens[side, seed].tolist(), strict=True),
            SLOWER if side else {},
            seed,
            drift=side + seed,
        )
        for seed in range(seeds)
        for side in (0, 1)
    ]

    def divergences(kept):
        return (means * tokens)[..., kept].sum((1, 2)) / tokens[..., kept].sum((1, 2))

    lead = np.diff(divergences(np.arange(31))).item()
    leads = [np.diff(divergences(np.arange(31) != left_out)) for left_out in range(31)]
    margin = 2.0423 * math.sqrt(30 * np.var(leads))
    rows, notes = table(*runs)
    assert rows[-1][DIFFERENCE] == f"{lead:+.3f} ({lead - margin:+.3f} to {lead + margin:+.3f})"
    assert float(rows[-1]["Divergence"]) == pytest.approx(divergences(np.arange(31))[1], rel=1e-3)
    assert float(rows[-1]["Drift"]) == (1 + seeds) / 2
    assert len(rows) == (2 if seeds == 1 else 6) and "Before" not in rows[0] and notes == ""


@pytest.mark.parametrize(
    ("replies", "cell"),
    [
        (REPLIES, "+0 (+0 to +0)"),
        ([(0.35, 10)], "+0.250 (too few questions for an interval)"),
        ([*REPLIES[:3], (math.nan, 5)], ""),
    ],
)
def test_a_difference_at_its_edges(table, replies, cell):
    rows, _ = table(write_unanswered_run("a", REPLIES, drift=1), write_unanswered_run("b", replies, SLOWER, drift=1))
    assert rows[1][DIFFERENCE] == cell


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"loss.beta": 1}, "loss.beta is 1.0 against 0.5"),
        ({}, {"loss.temperature": 2}, "loss.temperature is 2.0 against 1.0"),
        ({}, {"teacher.model": "large"}, 'teacher.model is "large" against "self"'),
        ({}, {"student.model": "other"}, 'student.model is "other"'),
        ({"teacher.model": "ema"}, {"teacher.model": "ema"}, 'the teacher follows is "b" against "a"'),
        ({}, {"eval.max_new_tokens": 8}, "eval.max_new_tokens is 8 against 256"),
        ({"teacher.model": "large"}, {"teacher.model": "large", "student.model": "other"}, None),
        ({}, {"teacher.placement": "cpu", "data.answer_match": "relaxed"}, None),
    ],
)
def test_divergences_of_different_measures_are_not_subtracted(table, first, second, words):
    runs = [write_unanswered_run("a", REPLIES, first), write_unanswered_run("b", REPLIES, second)]
    rows, notes = table(*runs)
    assert (rows[1][DIFFERENCE] == "not comparable") == bool(words)
    assert ("are not comparable" in write_report(runs).read_text()) == bool(words)
    assert words in notes if words else notes == ""


def test_drifts_from_different_models_are_noted(table):
    taught = {"teacher.model": "large"}
    first = write_unanswered_run("a", REPLIES, taught, drift=1)
    second = write_unanswered_run("b", REPLIES, taught | {"student.model": "other"}, drift=1)
    assert "b and a measured the drift from different models" in table(first, second)[1]


def test_runs_with_and_without_accuracy_share_a_table(table):
    runs = [write_run("a", {1: 1}), write_unanswered_run("b", REPLIES), write_unanswered_run("c", [], drift=0.5)]
    rows, notes = table(*runs)
    cells = [[row[title][:6] for title in ("Accuracy (95% interval)", "Divergence", "Drift")] for row in rows]
    assert cells == [["100.0%", "", ""], ["", "0.37", ""], ["", "", "0.5"]]
    assert "c has no held-out rows, so only its drift was measured" in notes
    for text in (notes, write_report(runs).read_text()):
        assert "There is an accuracy for a and none for b," in text


def test_in_a_mixed_set_accuracy_counts_only_the_rows_with_answers(table):
    first = write_unanswered_run("a", REPLIES, scores={0: 0, 1: 1})
    second = write_unanswered_run("b", [(0.9, 1), (0.4, 30), (0.3, 20), (0.1, 40)], SLOWER, scores={0: 1, 1: 1})
    rows, notes = table(first, second)
    assert rows[0]["Accuracy (95% interval)"] == "50.0% (9.5% to 90.5%)" and notes == ""
    assert (rows[1]["Questions"], rows[1]["Paired difference"][:5]) == ("4 (2 with answers)", "+50.0")
    assert "2 question(s), 95% interval 9.5% to 90.5%" in write_report([first]).read_text()
    changed = [
        [[change.question["id"] for change in listed] for listed in (changes.gained, changes.lost)]
        for changes in changes_from(*pools(first, second))
    ]
    assert changed == [[[0], []], [[3], [2]]]


def test_a_file_of_opsd_eval_has_its_divergence_and_its_own_measure(table):
    run = write_unanswered_run("a", REPLIES)
    for beta, cell in ((0.5, "+0 (+0 to +0)"), (1.0, "not comparable")):
        lines = [line | {"scoring": {"loss.beta": beta}} for line in read_rows(run / "verdicts/step-000002.jsonl")]
        rows, _ = table(run, Path(write_rows("predictions.jsonl", lines)))
        assert (rows[1]["Divergence"], rows[1][DIFFERENCE]) == ("0.37", cell)


def test_files_scored_by_teachers_that_follow_their_students_are_not_comparable(table):
    verdicts = read_rows(write_unanswered_run("run", REPLIES) / "verdicts/step-000002.jsonl")
    for model in ("a", "b"):
        write_rows(
            f"{model}.jsonl", [line | {"model": model, "scoring": {"teacher.model": "ema"}} for line in verdicts]
        )
    assert table(Path("a.jsonl"), Path("b.jsonl"))[0][1][DIFFERENCE] == "not comparable"


def test_gain_is_plotted_against_drift_with_the_compared_step_marked(tmp_path):
    run = write_unanswered_run(tmp_path / "a", REPLIES, drift=0.5, scores={0: 1, 1: 0})
    plain = write_unanswered_run(tmp_path / "b", REPLIES)
    for step in (0, 2):
        accuracy, divergence = gain_charts(pools(run, plain, step=step))
        for chart, gain in ((accuracy, 50), (divergence, 0.63)):
            (trace,) = chart.traces
            drifts = np.interp([dot.x for dot in trace.dots], *np.array(chart.x_ticks, float).T)
            gains = np.interp([dot.y for dot in trace.dots], *np.array(chart.y_ticks[::-1], float).T)
            assert [*drifts, *gains] == pytest.approx([0, 0.5, 0, gain], rel=1e-3)
            assert [dot.is_compared for dot in trace.dots] == [step == 0, step == 2]


def test_a_fork_names_its_parent_and_is_no_seed_of_it(table):
    parent = write_unanswered_run("a", REPLIES)
    forked = fork("b", parent, seed=1)
    rows, notes = table(parent, forked)
    assert [row["Run"] for row in rows] == ["a", "b"] and "train.fork_from" not in rows[0]
    assert notes == "- b was forked from a at step 1, and shares the steps up to there.\n"
    assert f"Forked from {parent.absolute()} at step 1" in write_report([forked]).read_text()
    (forked / "fork.json").write_text("[]")
    with pytest.raises(UserError, match=r"b/fork\.json"):
        table(forked)


def test_a_forks_curves_start_where_it_left_a_parent_that_is_drawn_too(tmp_path):
    parent = write_unanswered_run(tmp_path / "a", REPLIES)
    stranger = write_unanswered_run(tmp_path / "b", REPLIES)
    forked = fork(tmp_path / "c", parent, step=2)
    for first, counts in ((parent, [2, 1]), (stranger, [2, 2])):
        runs = [read_evaluation(folder, None, None).run for folder in (first, forked)]
        (chart,) = charts_by_section(runs, [0, 1])["Evaluation"]
        assert [len(line.points) for line in chart.lines] == counts


@pytest.mark.parametrize(("settings", "step", "count"), [({}, 1, 1), (SLOWER, 1, 2), ({}, 2, 2)])
def test_forks_are_pooled_if_their_parents_are_and_they_left_them_at_one_step(tmp_path, settings, step, count):
    first = fork(tmp_path / "fork0", write_unanswered_run(tmp_path / "parent0", REPLIES))
    second = fork(tmp_path / "fork1", write_unanswered_run(tmp_path / "parent1", REPLIES, settings, 1), {}, 1, step)
    assert len(pools(first, second)) == count
