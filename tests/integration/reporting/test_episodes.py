"""A run of episodes in its logs, its verdicts, W&B's table and the pages."""

import json
import shutil
from statistics import fmean

import pytest
from transformers import AutoProcessor

from opsd.commands.compare import compare
from opsd.episode_records import episode_record
from opsd.reporting import TokenDetails, build_samples_record, write_report
from opsd.reporting.sample_files import read_samples, write_samples
from opsd.types import Call, FinishReason
from tests.support.browser import MARKUP, opened
from tests.support.comparisons import write_run
from tests.support.files import FIXTURES, read_rows
from tests.support.oracle import completion_logits, dense_metrics, load_plain, row_inputs
from tests.support.parts import read_examples
from tests.support.recorded_episodes import TOKENIZER, episode, observed, rollout_of, turn
from tests.support.runs import undocumented


@pytest.fixture(scope="module")
def completions(played):
    (record,) = read_samples(played.folder)
    return [completion for example in record["examples"] for completion in example["completions"]]


def test_the_metrics_are_those_of_the_logged_episodes(played):
    (step,) = played.steps
    episodes = [line["episode"] for line in played.rollouts]
    endings = [(len(record["turns"]), record["finish_reason"]) for record in episodes]
    assert endings == [(3, "environment")] * 2 + [(4, "turns")] * 2
    assert (step["episode/mean_turns"], step["episode/end/turns"], step["episode/end/length"]) == (3.5, 0.5, 0)
    assert step["episode/observation_tokens"] == fmean(line["loss_mask"].count(0) for line in played.rollouts)
    assert step["completion/tokens"] == sum(shown["tokens"] for record in episodes for shown in record["turns"])
    assert step["reward/environment"] == fmean(record["reward"] for record in episodes)
    assert undocumented(step | played.evaluations[0]) == []
    assert f"reward {step['reward/environment']:.3f}  3.5 turns" in played.output


def test_an_evaluation_keeps_its_episodes(played):
    evaluation = played.evaluations[-1]
    episodes = [verdict["episode"] for verdict in read_rows(played.folder / "verdicts/step-000001.jsonl")]
    assert [len(record["turns"]) for record in episodes] == [3, 4]
    assert evaluation["eval/mean_turns"] == 3.5
    assert evaluation["eval/environment_reward"] == fmean(record["reward"] for record in episodes)
    assert f"reward {evaluation['eval/environment_reward']:.3f}, 3.5 turns" in played.output


def test_the_divergence_of_each_turns_tokens_is_the_oracles(played, completions, student, teacher):
    processor = AutoProcessor.from_pretrained(student)
    models = [load_plain(student), load_plain(teacher)]
    for line, completion in zip(played.rollouts[:2], completions, strict=False):
        inputs = row_inputs(processor, {"prompt": "Play." + line["episode"]["opening"]}, played.folder, False)
        is_sampled = list(map(bool, line["loss_mask"]))
        logits = [completion_logits(model, inputs, line["completion_ids"])[is_sampled, :272] for model in models]
        expected = dense_metrics(*logits, beta=0.5)["loss"].tolist()
        assert [token["divergence"] for token in completion["tokens"]] == pytest.approx(expected, rel=2e-3)


def test_the_table_of_wandb_has_the_turns(played):
    (path,) = played.folder.glob("wandb/offline-run-*/files/media/table/samples*.json")
    table = json.loads(path.read_text())
    rows = [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]
    assert [(row["turns"], row["finish_reason"]) for row in rows] == [(3, "environment")] * 2 + [(4, "turns")] * 2
    assert [row["completion"].count("\nObservation:\n") for row in rows] == [2, 2, 3, 3]
    marks = [row["completion"].count("[image]") for row in rows]
    assert [len(row["episode_images"] or ()) for row in rows] == marks and any(marks)


def test_the_report_shows_each_episode_turn_by_turn(browser, played, completions):
    with opened(browser, played.folder / "report.html") as page:
        views = page.locator(".episode").all()
        for view, line, completion in zip(views, played.rollouts, completions, strict=True):
            record = line["episode"]
            texts = [record["opening"], *(text for shown in record["turns"] for text in shown["observation"])]
            assert view.locator(".observation .prompt").all_text_contents() == texts
            counts = [shown.locator(".token").count() for shown in view.locator(".turn").all()]
            assert counts == [shown["tokens"] for shown in record["turns"]]
            widths = view.locator(".observation img").evaluate_all("all => all.map(image => image.naturalWidth)")
            assert len(widths) == "".join(texts).count("[image]") and all(widths)
            assert view.locator(".ending").inner_text().endswith(f"reward is {record['reward']:g}")
            view.locator(".token").last.hover()
            assert f"divergence {completion['tokens'][-1]['divergence']}" in page.inner_text("#tooltip")
        assert "The environment ended" in views[0].inner_text() and "rollout.max_turns" in views[-1].inner_text()
        assert {"Turns", "How episodes end", "Held-out reward"} < set(page.locator("figcaption").all_text_contents())


def marked_up_episode():
    """Markup stands wherever a tool's, an environment's or the model's text can."""
    calls = [Call(MARKUP, json.dumps({"code": MARKUP})), Call("", "{}", problem=MARKUP)]
    return episode(
        turn("Call.", observed(MARKUP, "Error", role="tool"), calls, results=[True, False]),
        *[turn("Wait.", observed("Nothing."))] * 18,
        turn("Again.", calls=calls[:1]),
        finish_reason=FinishReason.TURNS,
        opening=observed(MARKUP),
    )


def test_calls_are_marked_and_markup_shows_as_text(browser, played, rows, tmp_path):
    folder = shutil.copytree(played.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoints", "wandb"))
    rollouts = [rollout_of(marked_up_episode())]
    write_samples(
        folder, build_samples_record(1, read_examples(rows)[:1], rollouts, TokenDetails(1), TOKENIZER), every=1
    )
    with opened(browser, write_report([folder])) as page:
        assert page.title() == "copy · opsd" and page.locator("script").count() == 2
        assert page.locator(".call b").all_text_contents() == ["Call succeeded", "Call failed", "Call not run"]
        assert page.locator(".call.failed").inner_text().endswith(MARKUP)
        assert page.locator(".call code").first.inner_text().startswith(MARKUP)
        assert page.locator(".observation .prompt").all_text_contents()[:3] == [MARKUP, MARKUP, "Error"]
        assert page.inner_text(".skipped") == "4 turn(s) not shown"
        assert page.inner_text(".ending") == "The episode reached rollout.max_turns"


def test_a_comparison_shows_the_turns_of_a_changed_episode_as_text(browser, tmp_path):
    record = episode_record(marked_up_episode())
    runs = [write_run(tmp_path / str(score), {1: score}, episode=record) for score in (0, 1)]
    compare(runs, None, None, None)
    with opened(browser, runs[0] / "comparison.html") as page:
        text = page.locator(".reply .prompt").first.text_content()
        assert f"Observation:\n    {MARKUP}\n" in text and "Turn 20:\n    Again." in text
        assert page.locator("script").count() == 0


def test_the_samples_of_version_0_2_0_still_open(browser, tmp_path):
    folder = FIXTURES / "release-0.2.0/finished"
    examples = read_samples(folder)[-1]["examples"]
    count = sum(len(completion["tokens"]) for example in examples for completion in example["completions"])
    with opened(browser, write_report([folder], tmp_path / "old.html")) as page:
        assert page.locator(".token").count() == count > 0
