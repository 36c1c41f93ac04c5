"""Submits the shipped job script to a real Slurm, which runs in a network namespace that has only loopback."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.files import REPOSITORY
from tests.support.ranks import Result, write_config

JOB_SCRIPT = REPOSITORY / "scripts/train.sbatch"

# `sbatch --wait` would do, but it sleeps for up to 32 s between two looks at the job.
_SUBMIT_AND_FOLLOW = """
job=$(sbatch --parsable "$@")
state() {{ squeue --noheader --states all --jobs "$job" --format %T; }}
active() {{ [[ $(state) =~ PENDING|CONFIGURING|RUNNING|COMPLETING|REQUEUED ]]; }}
{meanwhile}
while active; do sleep 0.5; done
scontrol show job "$job"
"""


def _can_start_slurm():
    installed = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")
    return installed and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


needs_slurm = pytest.mark.skipif(not _can_start_slurm(), reason="needs root, slurm-wlm and munge")


def run_with_slurm(folder, shell_script, arguments, environment):
    """Run a shell script in `folder` while a private Slurm is up, and return what it prints."""
    command = ["timeout", "500", REPOSITORY / "scripts/local_slurm.sh", "bash", "-ec", shell_script, "-", *arguments]
    process = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def train_as_a_job(folder, settings, flags, environment, meanwhile=""):
    """Submit a job that trains on the CPU, and wait until it has completed.

    The shell runs `meanwhile` once the job is submitted. It can use `$job`, and ask whether the job is `active`.
    Return the run, and Slurm's record of the job.
    """
    config = write_config(folder, settings | {"train.cpu_threads": 1})
    arguments = [*flags, "--output=job.log", JOB_SCRIPT, "--config", config]
    environment = {"OPSD_VENV": sys.prefix, "OPSD_SETUP": "export ACCELERATE_USE_CPU=true"} | environment
    record = run_with_slurm(folder, _SUBMIT_AND_FOLLOW.format(meanwhile=meanwhile), arguments, environment)
    log = (folder / "job.log").read_text()
    assert "JobState=COMPLETED" in record, log
    return Result(0, log, folder / "run"), record
