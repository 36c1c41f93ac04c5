"""The ChartQA study from end to end, with real jobs on tiny models."""

from tests.support.checks.commands.study_runs import check_the_study_chooses_on_the_tuning_set_and_does_each_job_once
from tests.support.ranks import run_ranks


def test_the_study_chooses_on_the_tuning_set_and_does_each_job_once(tmp_path, monkeypatch, capsys):
    def do_job(words):
        run_ranks(tmp_path, words).succeeded()

    check_the_study_chooses_on_the_tuning_set_and_does_each_job_once(tmp_path, monkeypatch, capsys, do_job)
