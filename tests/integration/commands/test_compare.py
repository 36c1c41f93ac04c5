"""`opsd compare` on real runs, and its page as a browser shows it."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest

from opsd.commands.compare import compare
from opsd.reporting.comparison.changes import MAX_SHOWN, MAX_SHOWN_BY_DIVERGENCE
from tests.support import checkpoints
from tests.support.browser import MARKUP, opened
from tests.support.comparisons import cells_of, write_run, write_unanswered_run
from tests.support.files import FIXTURES, read_rows, write_picture, write_rows
from tests.support.ranks import run_ranks, train, write_config

PLUGINS = "tests.integration.commands.test_compare"


def is_even(completion_ids):
    """Right about half of the time, whatever the model."""
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]


class CountsVerdicts:
    def on_evaluate(self, event):
        event.metrics["custom/right"] = sum(verdict["correct"] for verdict in event.verdicts)


class NeedsVerdicts:
    def on_evaluate(self, event):
        print(f"Told of {len(event.verdicts)} at step {event.step}", flush=True)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    rows = [{"question": f"{n} + {n}?", "answer": 2 * n, "teacher_prompt": f"Say {2 * n}."} for n in range(24)]
    return {
        "student.model": checkpoints.text_model(folder / "model"),
        "data.train": write_rows(folder / "rows.jsonl", rows),
        "data.eval": str(folder / "rows.jsonl"),
        "data.answer_match": f"{PLUGINS}:is_even",
        "callbacks": f"{PLUGINS}:CountsVerdicts",
        "rollout.max_new_tokens": 4,
        "train.steps": 2,
        "train.learning_rate": 0.01,
    }


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    """Two seeds of each of two methods. The second reads the held-out rows in reverse, with an instruction."""
    folder = tmp_path_factory.mktemp("runs")
    turned = write_rows(folder / "turned.jsonl", read_rows(settings["data.eval"])[::-1])
    methods = {"a": {}, "b": {"loss.beta": 1, "data.eval": turned, "data.instruction": "Be brief."}}
    return [
        train(folder / f"{name}{seed}", settings | methods[name] | {"seed": seed}, ranks).succeeded()
        for name, seed, ranks in [("a", 0, 1), ("a", 1, 1), ("b", 0, 1), ("b", 1, 2)]
    ]


def scores_of(run):
    return {line["answers"][0]: line["score"] for line in read_rows(run.folder / "verdicts/step-000002.jsonl")}


def test_training_keeps_each_verdict(runs):
    for run in runs:
        for line in run.evaluations:
            verdicts = read_rows(run.folder / f"verdicts/step-{line['step']:06d}.jsonl")
            assert [each["id"] for each in verdicts] == list(range(1, 25))
            assert fmean(each["score"] for each in verdicts) == line["eval/accuracy"] == line["custom/right"] / 24


@pytest.fixture(scope="module")
def easy(settings):
    """Settings under which every reply is right, with a callback that reads the verdicts."""
    return settings | {
        "data.answer_match": "format",
        "reward.format": ".*",
        "train.save_every": 2,
        "callbacks": f"{PLUGINS}:NeedsVerdicts",
    }


@pytest.fixture(scope="module")
def easy_run(easy, tmp_path_factory):
    return train(tmp_path_factory.mktemp("easy"), easy).succeeded()


def test_a_perfect_start_is_warned_of(runs, easy_run):
    assert "no gain can show" in easy_run.output
    assert "no gain" not in runs[0].output


def test_a_changed_loss_is_named_as_typed(easy, easy_run):
    result = train(easy_run.folder.parent, easy | {"loss.routing": "sft"})
    result.refused('loss.routing was "opsd" and is now "sft"')


def test_a_callback_whose_hook_is_repeated_on_resuming_gets_the_verdicts_again(easy, easy_run):
    resumed = train(easy_run.folder.parent, easy | {"train.steps": 3}).succeeded()
    assert "Resuming after step 2" in resumed.output
    assert "Told of 24 at step 2" in resumed.output


def test_the_table_and_the_page_have_what_a_direct_calculation_gives(browser, runs):
    command = [sys.executable, "-X", "importtime", "-m", "opsd", "compare", *(str(run.folder) for run in runs)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert " torch\n" not in result.stderr and f"The page is {runs[0].folder}/comparison.html" in result.stderr
    a0, a1, b0, b1 = map(scores_of, runs)
    gaps = [(b0[key] + b1[key] - a0[key] - a1[key]) / 2 for key in a0]
    rows = cells_of(result.stdout)
    assert [row["Run"] for row in rows[3:]] == [str(runs[2].folder), str(runs[3].folder), "2 seeds pooled"]
    assert (
        rows[5]["Paired difference"].startswith(f"{100 * fmean(gaps):+.1f} (") and "same questions" not in result.stdout
    )
    assert rows[0]["Tokens"] == str(sum(step["completion/tokens"] for step in runs[0].steps))
    assert [rows[5][key] for key in ("loss.beta", "data.instruction")] == ["1.0", "Be brief."]

    with opened(browser, runs[0].folder / "comparison.html") as page:
        assert page.locator("#results tr").last.locator("td").all_text_contents() == list(rows[5].values())
        lines = page.locator("#results figure", has_text="Held-out accuracy: student").locator("g.line")
        assert lines.evaluate_all("all => all.map(each => each.classList[1])") == ["c0", "c0", "c1", "c1"]
        counts = [sum(sign * gap > 0 for gap in gaps) for sign in (1, -1)]
        assert [page.locator(f"details.{kind}").count() for kind in ("gained", "lost")] == counts and min(counts) > 0
        change = page.locator("details.gained").first
        assert change.locator(".reply").first.is_hidden()
        change.locator("summary").click()
        answer = change.locator(".answer").inner_text().split()[-1]
        verdicts = ["right" if each[answer] else "wrong" for each in (a0, a1, b0, b1)]
        assert change.locator(".reply b").all_inner_texts() == verdicts and change.locator(".reply").last.is_visible()


def test_opsd_eval_gives_the_questions_of_training(browser, runs, settings, tmp_path):
    arguments = ["eval", "--config", write_config(tmp_path, settings), "--checkpoint", str(runs[0].folder)]
    folder = run_ranks(tmp_path, arguments).succeeded().folder
    rows = cells_of(run_ranks(tmp_path, ["compare", str(folder), str(runs[0].folder)]).succeeded().output)
    with opened(browser, folder / "comparison.html") as page:
        assert "Held-out accuracy" not in page.inner_text("main") and "run, in training" in page.inner_text("#curves")
    assert rows[1]["Paired difference"].startswith("+0.0 (") and rows[1]["Tokens"] == rows[0]["Tokens"]


def test_markup_shows_as_text_beside_the_picture_and_a_long_list_is_cut_with_a_word(browser, tmp_path):
    images = [str(tmp_path / write_picture(tmp_path / "a.png", 80, 56)), str(tmp_path / "gone.png")]
    texts = {"question": MARKUP, "text": MARKUP, "answers": [MARKUP], "id": MARKUP, "images": images}
    first = write_run(tmp_path / "<b>a", dict.fromkeys(range(MAX_SHOWN + 3), 0), **texts)
    second = write_run(tmp_path / "b", dict.fromkeys(range(MAX_SHOWN + 3), 0.6), {"data.instruction": MARKUP}, **texts)
    compare([first, second], None, None, None)
    with opened(browser, first / "comparison.html") as page:
        assert page.locator("script").count() == 0 and MARKUP in page.inner_text("#results .warning")
        assert page.locator("details").count() == MAX_SHOWN and "3 more were gained" in page.inner_text("#changes")
        (change := page.locator("details").first).locator("summary").click()
        assert change.locator(".prompt").all_inner_texts() == [MARKUP] * 3 and "wrong → 60%" in change.inner_text()
        assert change.locator("img").evaluate_all("all => all.map(each => each.naturalWidth)") == [80]


def test_the_page_plots_gain_against_drift_and_opens_the_replies_that_changed_most(browser, tmp_path):
    count = MAX_SHOWN_BY_DIVERGENCE + 2
    first = write_unanswered_run(tmp_path / "<b>a", [(0.9, 5)] * count, drift=0.1, text=MARKUP)
    replies = [(0.8 - number / 100, 7) for number in range(count)]
    second = write_unanswered_run(tmp_path / "b", replies, {"train.learning_rate": 0.1}, drift=0.3)
    compare([first, second], None, None, None)
    with opened(browser, first / "comparison.html") as page:
        rings = [ring.bounding_box() for ring in page.locator("#drift circle.compared").all()]
        assert rings[1]["x"] > rings[0]["x"] and rings[1]["y"] < rings[0]["y"]
        assert "<b>a, step 2: gain +0.1, drift 0.1" in page.inner_text("#drift .legend")
        assert "2 more were closer" in page.inner_text("#changes")
        change = page.locator("details.gained").first
        change.locator("summary").click()
        assert change.locator("summary b").inner_text() == "0.9 → 0.69"
        assert change.locator(".reply .prompt").first.inner_text() == MARKUP


def test_released_runs_open(browser, tmp_path):
    released = [str(FIXTURES / "format-1" / name) for name in ("routed", "full", "lora", "corrected")]
    output = run_ranks(tmp_path, ["compare", *released, "--output", str(tmp_path / "old.html")]).succeeded().output
    assert [row["Run"] for row in cells_of(output)] == released
    with opened(browser, tmp_path / "old.html") as page:
        assert page.locator("#curves figure", has_text="Gradient norm").locator("polyline").count() == 4
        assert "None of its questions can be paired" in page.inner_text("#changes")


def test_one_run_alone_and_a_page_that_cannot_be_written(browser, tmp_path):
    compare([run := write_run(tmp_path / "a", {1: 1})], None, None, None)
    with opened(browser, run / "comparison.html") as page:
        assert page.locator("#changes").count() == 0 and "100.0%" in page.inner_text("#results table")
    result = run_ranks(tmp_path, ["compare", str(run), "--output", str(Path(tmp_path, "no/x.html"))])
    assert cells_of(result.refused("Cannot write", "--output").output)
