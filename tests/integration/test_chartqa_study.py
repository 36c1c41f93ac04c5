"""The ChartQA study from end to end, with tiny models."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from opsd.config import load_config
from scripts import chartqa_study
from scripts.study import jobs
from scripts.study.methods import METHODS
from tests.support import checkpoints
from tests.support.comparisons import cells_of
from tests.support.files import REPOSITORY, read_rows, write_chartqa, write_rows
from tests.support.ranks import run_ranks


@pytest.fixture
def arguments(tmp_path):
    models = {role: checkpoints.smolvlm(tmp_path / role, seed=seed) for seed, role in enumerate(("student", "teacher"))}
    own = [str(write_chartqa(tmp_path / "chartqa", range(12))), f"--folder={tmp_path / 'a study'}", "--seeds=2"]
    own += ["--held-out=4", "--tuning=3", "--training=4", "--rollout.max_new_tokens=2"]
    return [*own, *(f"--{role}.model={model}" for role, model in models.items())]


def test_the_study_chooses_on_the_tuning_set_and_does_each_job_once(tmp_path, monkeypatch, capsys, arguments):
    folder, done, really, stops = tmp_path / "a study", [], jobs._opsd, {5, 21}
    for settings in METHODS.values():  # a tiny model's tiles are small
        monkeypatch.setitem(settings, "teacher.processor", {})
        if settings.get("train.steps") != 1 and "train.epochs" not in settings:
            monkeypatch.setitem(settings, "train.steps", 1)

    def forked(words, **options):
        if words[0] == "compare":
            return really(words, **options)
        if len(done) in stops:
            stops.remove(len(done))
            raise KeyboardInterrupt
        config = load_config(jobs.RECIPE, [word for word in words[2:] if not word.startswith("--checkpoint")])
        assert (config.data.answer_match, config.reward.extract) == ("relaxed", None)
        run_ranks(tmp_path, words).succeeded()
        output = Path(config.output_dir).relative_to(folder)
        done.append((words[0], str(output), [Path(each.path).stem for each in config.data.eval]))
        if output.parent.name == "tuning":  # random weights tie, so the last control and the last teacher are made best
            path, wins = folder / output / "predictions.jsonl", output.name in ("form-0", "self_answer-0")
            write_rows(path, [row | {"score": float(wins), "correct": wins} for row in read_rows(path)])

    monkeypatch.setattr(jobs, "_opsd", forked)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["study", *arguments])
    for _ in range(2):
        with pytest.raises(SystemExit, match="130"):
            chartqa_study.main()
    chartqa_study.main()

    commands, outputs, read = zip(*done, strict=True)
    assert len(set(outputs)) == len(outputs) and commands.index("train") == commands.count("probe") == 3
    assert all(rows == [] for command, _, rows in done if command == "train")
    assert read[read.index(["held_out"]) :] == (["held_out"],) * 11
    table = (folder / "held_out.md").read_text()
    assert table in capsys.readouterr().out and (folder / "held_out.html").exists()
    assert [row["Run"] for row in cells_of(table)] == [
        *("form-0", "form-1", "2 seeds pooled", "self_answer-0", "self_answer-1", "2 seeds pooled"),
        *("sft-0", "500m-0", "500m_sharper-0", "500m_sharper_reverse-0", "self_shuffled-0", "untrained", "teacher"),
    ]
    assert all(row["Paired difference"] for row in cells_of(table)[3:])
    model = read_rows(folder / "held_out/teacher/predictions.jsonl")[0]["model"]
    assert model == str(tmp_path / "teacher")


def test_the_sets_can_be_written_without_running_a_job(tmp_path):
    charts = write_chartqa(tmp_path / "chartqa", range(12))
    options = [f"--folder={tmp_path / 'sets'}", "--held-out=4", "--tuning=3", "--training=4", "--sets-only"]
    command = [sys.executable, "-m", "scripts.chartqa_study", charts, *options]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=60)
    assert len(read_rows(tmp_path / "sets/data/held_out.jsonl")) >= 4
    assert [path.name for path in (tmp_path / "sets").iterdir() if path.is_dir()] == ["data"]


def test_a_signal_ends_the_running_job_too(arguments):
    command = [sys.executable, "-m", "scripts.chartqa_study", *arguments]
    with subprocess.Popen(command, cwd=REPOSITORY, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as study:
        next(line for line in study.stdout if line.startswith("Checking"))
        (job,) = psutil.Process(study.pid).children()
        study.terminate()
        assert study.wait(120) == 130 and not job.is_running()
        assert "The same command continues" in study.stderr.read()


def test_a_job_that_fails_ends_the_study_with_its_command(tmp_path, arguments):
    command = [sys.executable, "-m", "scripts.chartqa_study", *arguments, f"--teacher.model={tmp_path / 'chartqa'}"]
    result = subprocess.run(command, cwd=REPOSITORY, text=True, capture_output=True, timeout=180)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "This job ended with status 1: opsd probe --config=smolvlm_chartqa.yaml" in result.stderr
