"""Jobs of several nodes or with vLLM's server, against a real Slurm on loopback."""

import re

from tests.support import vllm_server
from tests.support.checks.cluster.slurm import JOB_SCRIPT, needs_slurm, run_with_slurm, train_as_a_job
from tests.support.files import REPOSITORY, write_rows_for
from tests.support.runs import assert_close

pytestmark = needs_slurm

# Once the job has trained a step, this sends the signal that Slurm sends before the time limit.
SIGNAL_AFTER_A_STEP = """
until grep -qs '"loss"' run/metrics.jsonl || ! active; do sleep 0.1; done
scancel --batch --signal USR1 "$job"
"""

# The job waits in its second step for the signal, which would otherwise race a run of seconds.
HOLD_FIRST_JOB = """
import os, sys, time

def hold(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".png") and os.path.exists("run/rollouts.jsonl"):
        time.sleep(100)

if "RANK" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    sys.addaudithook(hold)
"""


def test_a_job_on_two_nodes_is_signalled_saves_is_requeued_and_finishes(tmp_path, resumable, unbroken):
    (tmp_path / "sitecustomize.py").write_text(HOLD_FIRST_JOB)
    flags = ["--nodes=2", "--gpus-per-node=2", "--time=20"]
    environment = {"OPSD_TEACHER_GPUS": "half", "PYTHONPATH": f"{tmp_path}:{REPOSITORY}"}
    result, record = train_as_a_job(tmp_path, resumable, flags, environment, meanwhile=SIGNAL_AFTER_A_STEP)
    assert "Restarts=1" in record, result.output
    story = r"on 2 rank.*Stopped by SIGTERM after step 1\. Saved.*is requeued.*Resuming after step 1,.*The model is in"
    assert re.search(story, result.output, re.DOTALL), result.output
    assert "under DeepSpeed ZeRO-2" in result.output
    assert_close(result, unbroken)


SAY_DEVICES = """
import os, sys
if (program := os.path.basename(sys.orig_argv[1])) in ("vllm", "torchrun"):
    print(program, "has GPU", os.environ["CUDA_VISIBLE_DEVICES"], file=sys.stderr)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # they are pretend ones
"""


def test_a_job_serves_vllm_on_its_spare_gpu_and_trains_on_the_other(tmp_path):
    student = vllm_server.text_model(tmp_path / "student")
    settings = {
        "student.model": student,
        "teacher.model": vllm_server.text_model(tmp_path / "teacher", seed=1),
        "data.train": write_rows_for((), tmp_path),
        "train.steps": 2,
        "rollout.max_new_tokens": 4,
    }
    (tmp_path / "sitecustomize.py").write_text(SAY_DEVICES)
    environment = vllm_server.ENVIRONMENT | {
        "OPSD_VLLM_GPUS": "1",
        "OPSD_VLLM_MODEL": student,
        "OPSD_VLLM_OPTIONS": " ".join(vllm_server.ARGUMENTS),
        "OPSD_VLLM_SCRIPT": str(REPOSITORY / "scripts/serve_vllm.sh"),
        "PYTHONPATH": f"{tmp_path}:{REPOSITORY}",
    }
    result, _ = train_as_a_job(tmp_path, settings, ["--gpus-per-node=2"], environment)
    assert "vllm has GPU 1" in result.output
    assert "torchrun has GPU 0" in result.output
    assert "on 1 rank" in result.output
    assert [step["vllm/logprob_gap"] < 1e-3 for step in result.steps] == [True, True]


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
    run_with_slurm(tmp_path, SUBMIT_EACH, [JOB_SCRIPT, *granted], {"OPSD_VENV": str(tmp_path)})
    logs = {flags: (tmp_path / f"{flags}.log").read_text() for flags in granted}
    assert {flags: sorted(map(int, re.findall(r"step has (\d+)", log))) for flags, log in logs.items()} == granted
    assert [flags for flags, log in logs.items() if "warning: The 2 ranks" in log] == ["--gpus-per-node=2"]
