"""The ChartQA study, with tiny models. The nightly suite runs every one of its jobs."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from scripts.study import jobs
from tests.support.checks.commands.study_runs import (
    call_study,
    check_the_study_chooses_on_the_tuning_set_and_does_each_job_once,
    config_of,
    study_arguments,
)
from tests.support.files import REPOSITORY, read_rows, write_chartqa, write_rows
from tests.support.ranks import run_ranks


def imitate(words, earlier_output):
    """Leave what the job would, as a copy of the folder that an earlier job of the same command wrote."""
    config = config_of(words)
    output = Path(shutil.copytree(earlier_output, config.output_dir))
    if words[0] == "train":
        (output / "config.yaml").write_text(yaml.safe_dump(config.resolved()))
    if words[0] == "eval":
        (model,) = [word.removeprefix("--checkpoint=") for word in words if word.startswith("--checkpoint=")]
        predictions = output / "predictions.jsonl"
        write_rows(predictions, [row | {"model": model} for row in read_rows(predictions)])


def test_the_study_chooses_on_the_tuning_set_and_does_each_job_once(tmp_path, monkeypatch, capsys):
    """The first probe, the first training and the first evaluation are real. The other jobs imitate them."""
    first_outputs = {}

    def do_job(words):
        command = words[0]
        if command in first_outputs:
            imitate(words, first_outputs[command])
        else:
            run_ranks(tmp_path, words).succeeded()
            first_outputs[command] = config_of(words).output_dir

    check_the_study_chooses_on_the_tuning_set_and_does_each_job_once(tmp_path, monkeypatch, capsys, do_job)


def test_the_sets_can_be_written_without_running_a_job(tmp_path):
    charts = write_chartqa(tmp_path / "chartqa", range(12))
    options = [f"--folder={tmp_path / 'sets'}", "--held-out=4", "--tuning=3", "--training=4", "--sets-only"]
    command = [sys.executable, "-m", "scripts.chartqa_study", charts, *options]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=60)
    assert len(read_rows(tmp_path / "sets/data/held_out.jsonl")) >= 4
    assert [path.name for path in (tmp_path / "sets").iterdir() if path.is_dir()] == ["data"]


def test_a_signal_ends_the_running_job_too(tmp_path):
    # The study starts each job with `sys.executable`, so this script stands in for a job that takes long.
    long_job = tmp_path / "long_job"
    long_job.write_text("#!/bin/sh\necho Working\nexec sleep 100\n")
    long_job.chmod(0o755)
    script = f"import sys; from scripts.chartqa_study import main; sys.executable = {str(long_job)!r}; main()"
    command = [sys.executable, "-c", script, *study_arguments(tmp_path)]

    with subprocess.Popen(command, cwd=REPOSITORY, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as study:
        next(line for line in study.stdout if line.startswith("Working"))
        process = psutil.Process(study.pid)
        while process.status() == psutil.STATUS_RUNNING:  # it has started the job, and does not wait for it yet
            time.sleep(0.01)
        (job,) = process.children()
        study.terminate()
        assert study.wait(60) == 130
        assert not job.is_running()
        assert "The same command continues" in study.stderr.read()


def test_a_job_that_fails_ends_the_study_with_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "RECIPE", "missing.yaml")  # for the jobs only: the study reads the real one
    monkeypatch.chdir(REPOSITORY)
    with pytest.raises(SystemExit, match=r"^error: .*status 1: opsd probe --config=missing\.yaml"):
        call_study(monkeypatch, study_arguments(tmp_path))
