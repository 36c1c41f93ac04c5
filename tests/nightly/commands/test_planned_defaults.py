"""What one GPU's job takes with nothing set, at published sizes. With `-rP`, this prints docs/planning.md's table."""

import pytest

from opsd.planning.settings import BUDGET, CACHE, CHECKPOINTING, CHUNK, MERGING
from tests.support.checks.commands.planned_defaults import JOBS, chosen_for, settings_of, traced
from tests.support.files import REPOSITORY

SIZES = (24, 40, 80)


def table_row(name, gigabytes, values, plan):
    if not plan.fits:
        return f"| {name} | {gigabytes} | | | | | | {plan.peak / 1e9:.0f}: does not fit |"
    counts = [f"{values[key]:,}" for key in (BUDGET, CACHE, CHUNK)]
    flags = ["yes" if values[key] else "no" for key in (CHECKPOINTING, MERGING)]
    return f"| {name} | {gigabytes} | {' | '.join(counts + flags)} | {plan.peak / 1e9:.0f} |"


@pytest.mark.parametrize("name", JOBS)
def test_a_job_fits_and_takes_a_good_share_of_the_gpu(tmp_path, name):
    job = JOBS[name]
    workload, config = traced(tmp_path, settings_of(job, tmp_path))
    choices = {gigabytes: chosen_for(workload, config, gigabytes) for gigabytes in SIZES}
    rows = [table_row(name, gigabytes, *choice) for gigabytes, choice in choices.items()]
    print(*rows, sep="\n")

    for gigabytes, (_, plan) in choices.items():
        assert plan.fits == (gigabytes >= job.least_gigabytes)
        assert plan.peak > 0.7 * gigabytes * 1e9
    manual = (REPOSITORY / "docs/planning.md").read_text()
    assert [row for row in rows if row not in manual] == []
