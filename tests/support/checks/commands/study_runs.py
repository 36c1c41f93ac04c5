"""Runs the ChartQA study in the test's process, with its jobs done by a function of the test's choice."""

import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from opsd.config import load_config
from scripts import chartqa_study
from scripts.study import jobs
from scripts.study.methods import METHODS
from tests.support import checkpoints
from tests.support.comparisons import cells_of
from tests.support.files import read_rows, write_chartqa, write_rows

FOLDER = "a study"


class Job(NamedTuple):
    command: str
    output: Path  # within the study's folder
    held_out_sets: list[str]


def study_arguments(root):
    """Write twelve charts and two tiny models under `root`, and return the arguments of a study of them."""
    return [
        str(write_chartqa(root / "chartqa", range(12))),
        f"--folder={root / FOLDER}",
        "--seeds=2",
        "--held-out=4",
        "--tuning=3",
        "--training=4",
        "--rollout.max_new_tokens=2",
        f"--student.model={checkpoints.smolvlm(root / 'student', seed=0)}",
        f"--teacher.model={checkpoints.smolvlm(root / 'teacher', seed=1)}",
    ]


def call_study(monkeypatch, arguments):
    """Call the study's `main`, and keep it from taking over this process's signals."""
    with monkeypatch.context() as patches:
        patches.setattr(signal, "signal", lambda *_: None)
        patches.setattr(sys, "argv", ["study", *arguments])
        chartqa_study.main()


def config_of(words):
    """Return the settings of the job that has these arguments."""
    return load_config(jobs.RECIPE, [word for word in words[2:] if not word.startswith("--checkpoint")])


def check_the_study_chooses_on_the_tuning_set_and_does_each_job_once(root, monkeypatch, capsys, do_job):
    """Run the study with two interruptions. `do_job(words)` does each probe, training and evaluation."""
    folder = root / FOLDER
    done = _run_with_two_interruptions(root, monkeypatch, do_job)

    commands = [job.command for job in done]
    assert len({job.output for job in done}) == len(done)
    assert commands.index("train") == commands.count("probe") == 3
    assert all(job.held_out_sets == [] for job in done if job.command == "train")
    sets_read = [job.held_out_sets for job in done]
    assert sets_read[sets_read.index(["held_out"]) :] == [["held_out"]] * 11

    table = (folder / "held_out.md").read_text()
    assert table in capsys.readouterr().out
    assert (folder / "held_out.html").exists()
    assert [row["Run"] for row in cells_of(table)] == [
        *("form-0", "form-1", "2 seeds pooled", "self_answer-0", "self_answer-1", "2 seeds pooled"),
        *("sft-0", "500m-0", "500m_sharper-0", "500m_sharper_reverse-0", "self_shuffled-0", "untrained", "teacher"),
    ]
    assert all(row["Paired difference"] for row in cells_of(table)[3:])
    assert read_rows(folder / "held_out/teacher/predictions.jsonl")[0]["model"] == str(root / "teacher")


def _run_with_two_interruptions(root, monkeypatch, do_job):
    """Return the jobs that were done, in order."""
    _shrink_methods(monkeypatch)
    run_in_a_process = jobs._opsd
    done = []
    interruptions = {5, 21}  # after so many jobs

    def run_job(words, **options):
        if words[0] == "compare":
            return run_in_a_process(words, **options)
        if len(done) in interruptions:
            interruptions.remove(len(done))
            raise KeyboardInterrupt
        config = config_of(words)
        assert (config.data.answer_match, config.reward.extract) == ("relaxed", None)
        do_job(words)
        output = Path(config.output_dir)
        held_out_sets = [Path(source.path).stem for source in config.data.eval]
        done.append(Job(words[0], output.relative_to(root / FOLDER), held_out_sets))
        if output.parent.name == "tuning":
            _decide_the_winners(output)
        return None

    monkeypatch.setattr(jobs, "_opsd", run_job)
    arguments = study_arguments(root)
    for _ in range(2):
        with pytest.raises(SystemExit, match="130"):
            call_study(monkeypatch, arguments)
    call_study(monkeypatch, arguments)
    return done


def _shrink_methods(monkeypatch):
    for settings in METHODS.values():
        monkeypatch.setitem(settings, "teacher.processor", {})  # a tiny model's tiles are small
        if "train.epochs" not in settings:
            monkeypatch.setitem(settings, "train.steps", 1)


def _decide_the_winners(output):
    """Make the last control and the last distillation the best, since random weights would tie."""
    wins = output.name in ("form-0", "self_answer-0")
    path = output / "predictions.jsonl"
    write_rows(path, [row | {"score": float(wins), "correct": wins} for row in read_rows(path)])
