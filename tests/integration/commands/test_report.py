"""The report, as a browser shows it."""

import json
import shutil
import subprocess
import sys

import pytest

from opsd.reporting.page.curves import MAX_POINTS
from opsd.reporting.page.report import write_report
from opsd.reporting.sample_files import read_samples
from tests.support.browser import MARKUP, opened
from tests.support.files import FIXTURES, read_rows, write_picture, write_rows
from tests.support.ranks import run_ranks, train


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    """Markup stands wherever a user's text can. The demonstration is trained, and so is a completion."""
    folder = tmp_path_factory.mktemp("report")
    row = {"id": f"id {MARKUP}", "prompt": f"Ask {MARKUP}", "teacher_prompt": f"Hint. Ask {MARKUP}", "answer": MARKUP}
    rows = write_rows(folder / "rows.jsonl", [row | {"images": [write_picture(folder / "a.png", 80, 56)]}])
    settings = {"data.train": rows, "data.eval": rows, "train.steps": 3, "train.prompts_per_step": 1}
    settings |= {"loss.routing": dict.fromkeys(("right", "wrong", "all_wrong"), ("distil", "sft"))}
    return train(folder, json.loads(json.dumps(base | settings | {"logging.run_name": MARKUP}))).succeeded()


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints", "report.html"))


def test_training_ends_with_a_page_whose_tokens_explain_themselves(browser, run):
    assert f"The report is {run.folder / 'report.html'}" in run.output
    records = read_samples(run.folder)
    with opened(browser, run.folder / "report.html") as page:
        assert page.locator("#steps button").all_text_contents() == ["1", "2", "3"]
        assert page.locator(".side img").evaluate_all("all => all.map(each => each.naturalWidth)") == [80, 80]
        assert page.locator(".side mark").all_text_contents() == ["", "Hint. "]
        for step in (3, 1):
            page.get_by_role("button", name=str(step)).click()
            tokens = [token for each in records[step - 1]["examples"][0]["completions"][:2] for token in each["tokens"]]
            order = sorted(range(len(tokens)), key=lambda number: tokens[number]["divergence"])
            shades = page.locator(".token").evaluate_all(
                "all => all.map(each => getComputedStyle(each).backgroundColor)"
            )
            alphas = [float(shades[number].rpartition(",")[2].strip(" )")) for number in order]
            assert alphas == sorted(alphas) and alphas[0] < alphas[-1]

            assert page.locator("#tooltip").is_hidden()
            page.locator(".token").nth(order[-1]).hover()
            token, tooltip = tokens[order[-1]], page.locator("#tooltip")
            assert tooltip.is_visible() and f"divergence {token['divergence']}" in tooltip.inner_text()
            shares = [float(text.rstrip("%")) / 100 for text in tooltip.locator(".number").all_text_contents()]
            assert shares == pytest.approx([share for _, share in token["preferred"]], abs=6e-4)
        assert {"KL divergence", "Held-out accuracy", "Tokens that carry the loss"} < set(
            page.locator("figcaption").all_text_contents()
        )
        assert "finished after step 3" in page.inner_text(".summary") and "Accuracy before" in page.inner_text(
            ".summary"
        )


def test_markup_shows_as_text(browser, copied):
    path = copied / "samples/step-000003.json"
    record = json.loads(path.read_text())
    first = record["examples"][0]["completions"][0]["tokens"][0]  # as one token, it reaches the file in one piece
    first["text"] = first["preferred"][0][0] = record["heaviest"][0]["text"] = MARKUP
    record["heaviest"][0] |= {"id": -1, "loss": 100}
    path.write_text(json.dumps(record))
    with opened(browser, write_report([copied.rename(copied.with_name("<b>run"))])) as page:
        assert page.title() == "<b>run · opsd" and page.locator("script").count() == 2
        assert page.locator("img").count() == 2 and page.inner_text("h1") == "<b>run"
        completions = page.locator(".completion").all_text_contents()
        assert completions[0].startswith(MARKUP) and completions[-1] == f"{MARKUP}<|im_end|>"
        assert page.inner_text(".example > b") == f"id {MARKUP}" and MARKUP in page.inner_text("#settings")
        page.locator(".token").first.hover()
        for place in ("#tooltip table", ".heaviest"):
            assert MARKUP.replace(" ", "␣") in page.inner_text(place)


def test_several_runs_are_overlaid_and_their_differences_come_first(browser, run, copied, tmp_path):
    settings = (copied / "config.yaml").read_text()
    (copied / "config.yaml").write_text(settings.replace("beta: 0.5", "beta: 0.25"))
    output = tmp_path / "both.html"
    assert (
        run_ranks(tmp_path, ["report", str(run.folder), str(copied), "--output", str(output)]).output == f"{output}\n"
    )
    with opened(browser, output) as page:
        chart = page.locator("#curves figure", has_text="KL divergence: teacher‖student")
        assert chart.locator("polyline").count() == 2 and "copy" in chart.inner_text()
        assert page.locator("#settings .differs code").all_text_contents() == ["loss.beta", "0.5", "0.25"]
        page.select_option("#run", index=1)
        assert page.locator(".example").count() == 1


def test_a_running_job_with_a_half_written_line_and_a_warning(browser, copied):
    shutil.rmtree(copied / "final")
    line = read_rows(copied / "metrics.jsonl")[1] | {"completion/repetition_rate": 0.9}
    write_rows(copied / "metrics.jsonl", [line | {"step": step, "loss": 1 / step} for step in range(1, 5001)])
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5001, "loss": NaN}\n{"step": 5002, "lo')
    (copied / "samples/step-005002.json.partial").write_text("{")
    with opened(browser, write_report([copied])) as page:
        assert "not finished, at step 5001" in page.inner_text(".summary")
        assert "Step 5. 90% of completions repeat" in page.inner_text(".summary")
        assert max(page.locator("polyline").evaluate_all("all => all.map(each => each.points.length)")) <= MAX_POINTS


def test_a_job_that_has_logged_nothing_and_a_released_run(browser, copied, tmp_path):
    shutil.rmtree(copied / "samples")
    (copied / "metrics.jsonl").write_text("")
    with opened(browser, write_report([copied])) as page:
        assert "No step has been logged yet" in page.inner_text("#curves")
    with opened(browser, write_report([FIXTURES / "format-1/routed"], tmp_path / "old.html")) as page:
        assert page.locator("#curves figure", has_text="KL divergence").count() == 1
        assert page.locator("#steps button").all_text_contents() == ["1", "2"] and page.locator(".token").count()


def test_the_command_needs_no_torch(copied):
    asked = [sys.executable, "-X", "importtime", "-m", "opsd", "report", str(copied)]
    result = subprocess.run(asked, capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout == f"{copied / 'report.html'}\n" and " torch\n" not in result.stderr


def test_mistakes_are_one_message_in_plain_text(tmp_path, copied):
    result = run_ranks(tmp_path, ["report", str(tmp_path / "\x1b[2Jnone")]).refused("does not exist", "\\x1b[2J")
    assert "\x1b" not in result.output
    run_ranks(tmp_path, ["report", str(copied), "--output", str(tmp_path / "no/x.html")]).refused("Cannot write")
    run_ranks(tmp_path, ["report", str(copied), "--output", str(tmp_path)]).refused("is a folder")
