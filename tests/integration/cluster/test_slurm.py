"""The shipped job script, against a real Slurm on loopback."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import vllm_server
from tests.support.files import REPOSITORY, write_rows_for
from tests.support.ranks import Result, write_config
from tests.support.runs import assert_close

SCRIPT = REPOSITORY / "scripts/train.sbatch"

# Submits the job. Once it has trained a step, sends the signal that Slurm sends before the time limit.
SIGNAL_AND_FOLLOW = """
job=$(sbatch --parsable "$@")
state() { squeue --noheader --states all --jobs "$job" --format %T; }
active() { [[ $(state) =~ PENDING|CONFIGURING|RUNNING|COMPLETING|REQUEUED ]]; }
until grep -qs '"loss"' run/metrics.jsonl || ! active; do sleep 0.1; done
scancel --batch --signal USR1 "$job"
while active; do sleep 1; done
scontrol show job "$job"
"""


def can_start_slurm():
    installed = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")
    return installed and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


needs_slurm = pytest.mark.skipif(not can_start_slurm(), reason="needs root, slurm-wlm and munge")


@needs_slurm
def test_a_job_on_two_nodes_is_signalled_saves_is_requeued_and_finishes(tmp_path, resumable, unbroken):
    # The job waits in its second step for the signal, which would otherwise race a run of seconds.
    (tmp_path / "sitecustomize.py").write_text(HOLD_FIRST_JOB)
    submission = ["--nodes=2", "--gpus-per-node=2", "--time=20", "--output=job.log", SCRIPT]
    command = [REPOSITORY / "scripts/local_slurm.sh", "bash", "-ec", SIGNAL_AND_FOLLOW, "-", *submission]
    environment = os.environ | {"OPSD_VENV": sys.prefix, "OPSD_TEACHER_GPUS": "half", "PYTHONPATH": str(tmp_path)}
    environment["OPSD_SETUP"] = "export ACCELERATE_USE_CPU=true"
    slurm = subprocess.run(
        ["timeout", "500", *command, "--config", write_config(tmp_path, resumable | {"train.cpu_threads": 1})],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert slurm.returncode == 0, slurm.stderr
    log = (tmp_path / "job.log").read_text()
    assert "JobState=COMPLETED" in slurm.stdout and "Restarts=1" in slurm.stdout, log
    story = r"on 2 rank.*Stopped by SIGTERM after step 1\. Saved.*is requeued.*Resuming after step 1,.*The model is in"
    assert re.search(story, log, re.DOTALL), log
    assert "placement: complement" in (tmp_path / "run/config.yaml").read_text()
    assert_close(Result(0, log, tmp_path / "run"), unbroken)


HOLD_FIRST_JOB = """
import os, sys, time

def hold(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".png") and os.path.exists("run/rollouts.jsonl"):
        time.sleep(100)

if "RANK" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    sys.addaudithook(hold)
"""


@needs_slurm
def test_a_job_serves_vllm_on_its_spare_gpu_and_trains_on_the_other(tmp_path):
    model = vllm_server.text_model(tmp_path / "student")
    settings = {"student.model": model, "teacher.model": vllm_server.text_model(tmp_path / "teacher", seed=1)}
    settings |= {"data.train": write_rows_for((), tmp_path), "train.steps": 2, "rollout.max_new_tokens": 4}
    (tmp_path / "sitecustomize.py").write_text(SAY_DEVICES)
    environment = os.environ | vllm_server.ENVIRONMENT | {"OPSD_VENV": sys.prefix, "ACCELERATE_USE_CPU": "true"}
    environment |= {"OPSD_VLLM_GPUS": "1", "OPSD_VLLM_MODEL": model, "PYTHONPATH": f"{tmp_path}:{REPOSITORY}"}
    environment["OPSD_VLLM_OPTIONS"] = " ".join(vllm_server.ARGUMENTS)
    environment["OPSD_VLLM_SCRIPT"] = str(REPOSITORY / "scripts/serve_vllm.sh")
    command = ["timeout", "500", REPOSITORY / "scripts/local_slurm.sh", "sbatch", "--wait", "--gpus-per-node=2"]
    command += ["--output=job.log", SCRIPT, "--config", write_config(tmp_path, settings)]
    status = subprocess.run(command, cwd=tmp_path, env=environment).returncode
    result = Result(status, (tmp_path / "job.log").read_text(), tmp_path / "run").succeeded()
    assert "vllm has GPU 1" in result.output and "torchrun has GPU 0" in result.output and "on 1 rank" in result.output
    assert [step["vllm/logprob_gap"] < 1e-3 for step in result.steps] == [True, True]


SAY_DEVICES = """
import os, sys
if (program := os.path.basename(sys.orig_argv[1])) in ("vllm", "torchrun"):
    print(program, "has GPU", os.environ["CUDA_VISIBLE_DEVICES"], file=sys.stderr)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # they are pretend ones
"""


SUBMIT_EACH = """
for flags in "${@:2}"; do sbatch --nodes=2 --output="$flags.log" $flags "$1"; done
while [[ -n $(squeue --noheader) ]]; do sleep 0.2; done
"""


@needs_slurm
def test_each_nodes_ranks_get_the_cpus_that_were_granted_there(tmp_path):
    granted = {
        "--exclusive": [2, 4],
        "--gpus-per-node=2 --cpus-per-gpu=1": [2, 2],
        "--gpus=3 --cpus-per-gpu=1": [1, 2],
        "--cpus-per-task=2": [2, 2],
        "--gpus-per-node=2": [1, 1],
    }
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/torchrun").write_text('#!/bin/bash\necho "The step has $SLURM_CPUS_ON_NODE"\n')
    (tmp_path / "bin/torchrun").chmod(0o755)
    command = ["timeout", "120", REPOSITORY / "scripts/local_slurm.sh", "bash", "-ec", SUBMIT_EACH, "-", SCRIPT]
    subprocess.run([*command, *granted], cwd=tmp_path, env=os.environ | {"OPSD_VENV": str(tmp_path)}, check=True)
    logs = {flags: (tmp_path / f"{flags}.log").read_text() for flags in granted}
    assert {flags: sorted(map(int, re.findall(r"step has (\d+)", log))) for flags, log in logs.items()} == granted
    assert [flags for flags, log in logs.items() if "warning: The 2 ranks" in log] == ["--gpus-per-node=2"]


@pytest.fixture
def submit(tmp_path):
    """Runs the script with stand-ins for Slurm's commands and torchrun, which prints its arguments."""
    stand_ins = {
        "scontrol": 'case $2 in hostnames) echo a; echo b;; node) echo "NodeAddr=127.0.0.1 NodeHostName=a";; esac',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "curl": "sleep 0.2; [[ -s served ]]",
        "serve": '[[ $1 == --install ]] || { echo "$CUDA_VISIBLE_DEVICES $*" >> served; exec sleep 2; }',
        "torchrun": 'printf "[%s]" "$@"; exit "${STATUS:-0}"',
    }
    (tmp_path / "bin").mkdir()
    for name, body in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(**variables):
        slurm = {"SLURM_JOB_ID": "12345", "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "1"}
        environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"} | slurm | variables
        command = [SCRIPT, "--config", "my run.yaml"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=20)

    return run


@pytest.mark.parametrize(
    ("variables", "ranks", "extra"),
    [
        ({"SLURM_GPUS_ON_NODE": "8"}, 8, ""),
        ({"SLURM_GPUS_ON_NODE": "8", "OPSD_TEACHER_GPUS": "half"}, 4, "[--teacher.placement][complement]"),
        ({}, 1, ""),
        ({"OPSD_RANKS_PER_NODE": "3", "OPSD_CONTAINER": "env A=b"}, 3, ""),
    ],
)
def test_ranks_and_rendezvous_come_from_the_allocation(submit, variables, ranks, extra):
    assert submit(**variables).stdout == (
        f"[--nnodes][2][--node_rank][1][--nproc_per_node][{ranks}][--master_addr][127.0.0.1][--master_port][22345]"
        f"[-m][opsd][train][--config][my run.yaml]{extra}"
    )


SERVING = {"OPSD_VLLM_GPUS": "4", "OPSD_VLLM_MODEL": "org/m", "OPSD_VLLM_SCRIPT": "serve", "OPSD_VLLM_PORT": "9000"}


def test_servers_take_a_nodes_last_gpus_and_the_ranks_get_every_nodes_addresses(submit, tmp_path):
    gpus = {"SLURM_GPUS_ON_NODE": "6", "CUDA_VISIBLE_DEVICES": "2,3,4,5,6,7", "OPSD_VLLM_TENSOR_PARALLEL": "2"}
    printed = submit(**SERVING, **gpus, OPSD_VLLM_OPTIONS="--seed 1").stdout
    urls = ",".join(f'"http://127.0.0.1:{port}"' for port in (9000, 9001) * 2)
    assert "[--nproc_per_node][2]" in printed and printed.endswith(f"[--rollout.engine][vllm][--rollout.url][[{urls}]]")
    assert sorted((tmp_path / "served").read_text().splitlines()) == [
        f"{devices} org/m --host 127.0.0.1 --port {port} --tensor-parallel-size 2 --seed 1"
        for devices, port in (("4,5", 9000), ("6,7", 9001))
    ]


@pytest.mark.parametrize(
    ("variables", "status", "message"),
    [
        ({"SLURM_GPUS_ON_NODE": "3", "OPSD_TEACHER_GPUS": "half"}, 2, "an even number of GPUs on a node, not 3"),
        ({"OPSD_TEACHER_GPUS": "some"}, 2, "should be half or shared"),
        ({"OPSD_VENV": "nowhere"}, 2, "nowhere has no bin/torchrun"),
        ({"STATUS": "7"}, 7, ""),
        ({"OPSD_VLLM_GPUS": "two"}, 2, "should be a number"),
        ({"OPSD_VLLM_GPUS": "1"}, 2, "needs OPSD_VLLM_MODEL"),
        (SERVING | {"OPSD_VLLM_TENSOR_PARALLEL": "3"}, 2, "should divide"),
        (SERVING | {"SLURM_GPUS_ON_NODE": "4"}, 2, "leaves none of a node's 4 GPU(s)"),
    ],
)
def test_a_failure_is_reported_and_not_requeued(submit, variables, status, message):
    result = submit(**variables)
    assert result.returncode == status and message in result.stderr and "requeued" not in result.stdout
