"""The shipped job script, against a real Slurm on loopback and against stand-ins for its commands."""

import subprocess

import pytest

from tests.support.checks.cluster.slurm import JOB_SCRIPT, needs_slurm, train_as_a_job
from tests.support.runs import assert_close


@needs_slurm
def test_a_job_that_keeps_half_of_its_gpus_for_the_teacher_trains_as_the_command_does(tmp_path, resumable, unbroken):
    settings = resumable | {"data.eval": None}
    result, _ = train_as_a_job(tmp_path, settings, ["--gpus-per-node=2"], {"OPSD_TEACHER_GPUS": "half"})
    assert "on 1 rank" in result.output
    assert "placement: complement" in (result.folder / "config.yaml").read_text()
    assert_close(result, unbroken)


SCONTROL = """
case "$1 $2" in
  "show hostnames") echo a; echo b;;
  "show node") echo "NodeAddr=127.0.0.1 NodeHostName=a";;
  *) echo "scontrol $*";;
esac
"""

# With TIME_IS_UP, it sends its parent, the job's script, the signal that Slurm sends before the time limit.
TORCHRUN = """
printf "[%s]" "$@"
if [[ -n $TIME_IS_UP ]]; then
  echo $$ > torchrun.pid
  kill -USR1 $PPID
  exec sleep 10
fi
exit "${STATUS:-0}"
"""


@pytest.fixture
def submit(tmp_path):
    """Runs the script with stand-ins for Slurm's commands and torchrun, which prints its arguments."""
    stand_ins = {
        "scontrol": SCONTROL,
        "scancel": 'echo "scancel $*"; kill "$(< torchrun.pid)"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        "curl": "sleep 0.2; [[ -s served ]]",
        "serve": '[[ $1 == --install ]] || { echo "$CUDA_VISIBLE_DEVICES $*" >> served; exec sleep 2 &> /dev/null; }',
        "torchrun": TORCHRUN,
    }
    (tmp_path / "bin").mkdir()
    for name, body in stand_ins.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def run(**variables):
        slurm = {"SLURM_JOB_ID": "12345", "SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "1"}
        environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"} | slurm | variables
        command = [JOB_SCRIPT, "--config", "my run.yaml"]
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


def test_near_the_time_limit_the_ranks_are_told_to_stop_and_the_job_is_requeued(submit):
    result = submit(TIME_IS_UP="yes")
    assert "scancel --signal=TERM 12345" in result.stdout
    assert result.stdout.endswith("scontrol requeue 12345\n")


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
        ({"TIME_IS_UP": "yes", "SLURM_RESTART_COUNT": "3", "OPSD_MAX_REQUEUES": "3"}, 2, "OPSD_MAX_REQUEUES"),
        ({"OPSD_VLLM_GPUS": "two"}, 2, "should be a number"),
        ({"OPSD_VLLM_GPUS": "1"}, 2, "needs OPSD_VLLM_MODEL"),
        (SERVING | {"OPSD_VLLM_TENSOR_PARALLEL": "3"}, 2, "should divide"),
        (SERVING | {"SLURM_GPUS_ON_NODE": "4"}, 2, "leaves none of a node's 4 GPU(s)"),
    ],
)
def test_a_failure_is_reported_and_not_requeued(submit, variables, status, message):
    result = submit(**variables)
    assert result.returncode == status and message in result.stderr and "requeued" not in result.stdout
