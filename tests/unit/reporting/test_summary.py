"""What the report's summary and the console say of a short run, and of one that gained nothing."""

import logging

import pytest
import transformers

from opsd.plugins import Event
from opsd.reporting import print_outcome, restore_logging_on_exit, set_up_console_logging, write_report
from opsd.reporting.loggers import ConsoleLogger
from tests.support.comparisons import write_run
from tests.support.files import read_rows, write_rows
from tests.support.parts import make_config


@pytest.mark.parametrize(("share", "warnings"), [(0.75, 1), (0.25, 0)])
def test_a_run_of_two_steps_is_warned_of_its_cut_off_samples(tmp_path, caplog, share, warnings):
    run = write_run(tmp_path / "a", {1: 1})
    lines = [line | {"completion/cap_rate": share} for line in read_rows(run / "metrics.jsonl")]
    write_rows(run / "metrics.jsonl", lines)
    page = write_report([run]).read_text()
    assert f"Health warnings</dt><dd>{warnings or 'None'}<" in page
    assert page.count("75% of completions are cut off") == warnings

    console = ConsoleLogger(make_config(), 2, [])
    for line in lines[1:3]:
        console.on_step_end(Event(line["step"], 2, run, line))
    console.on_train_end(Event(2, 2, run, finished=True))
    assert caplog.text.count("75% of completions are cut off") == warnings


def test_an_accuracy_comes_with_its_size_and_interval(tmp_path, caplog):
    run = write_run(tmp_path / "a", {number: number < 81 for number in range(263)})
    assert "263 question(s), 95% interval 25.5% to 36.6%" in write_report([run]).read_text()  # Newcombe 1998

    caplog.set_level(logging.INFO, "opsd")
    event = Event(2, 2, run, {"eval/accuracy": 81 / 263}, verdicts=[{"score": 0}] * 263 + [{"answers": []}])
    ConsoleLogger(make_config(), 2, []).on_evaluate(event)
    assert "30.8% (25.5% to 36.6%) on 263 question(s)" in caplog.text


@pytest.mark.parametrize(
    ("accuracies", "is_said"),
    [
        ({0: 1, 1: 0, 2: 0}, True),
        ({0: 0.5, 2: 0.5}, True),
        ({0: 0.5, 1: 1, 2: 0}, False),
        ({0: 1}, False),
        ({2: 0}, False),
    ],
)
def test_the_report_and_the_console_say_when_no_step_beat_the_start(tmp_path, caplog, accuracies, is_said):
    run = write_run(tmp_path / "a", {1: 0})
    lines = [{"step": step, "eval/accuracy": accuracy} for step, accuracy in accuracies.items()]
    write_rows(run / "metrics.jsonl", lines)
    print_outcome(run, lines)
    assert ("No step beat the start" in caplog.text) == is_said
    assert ("No step beat the start" in write_report([run]).read_text()) == is_said


def test_a_report_of_several_runs_says_where_their_measures_differ(tmp_path):
    first = write_run(tmp_path / "a", {1: 1})
    other = write_run(tmp_path / "b", {2: 1}, {"data.answer_match": "relaxed"})
    page = write_report([first, other, write_run(tmp_path / "c", {1: 1}, {"loss.beta": 0})]).read_text()
    assert "b and a were scored under different settings" in page
    assert "b and a were not evaluated on the same questions" in page
    assert "c and a" not in page


def test_a_caller_gets_its_logging_back():
    def state():
        logger = logging.getLogger("opsd")
        library = transformers.logging
        return (
            [*logger.handlers],
            logger.level,
            logger.propagate,
            library.get_verbosity(),
            library.is_progress_bar_enabled(),
        )

    before = state()
    with restore_logging_on_exit():
        set_up_console_logging(is_main=True)
        assert state() != before
    assert state() == before
