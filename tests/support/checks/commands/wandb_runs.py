"""Checks of a training run's W&B logging that the short suite and the nightly one share."""

import signal

from tests.support.interruptions import train_until
from tests.support.ranks import train
from tests.support.wandb_files import history


def check_a_killed_run_goes_on_in_the_newest_offline_folder(folder, resumable, killed_at):
    """Kill a run of four steps and resume it. The second job's folder must be the same run, with each step once."""
    settings = resumable | {"logging.wandb": "offline", "train.steps": 4}
    train_until(killed_at, folder, settings, number=signal.SIGKILL)
    result = train(folder, settings).succeeded()

    first, newest = sorted(result.folder.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == newest.name
    assert f"wandb sync {newest.parent}" in result.output
    logged = list(history(newest))
    assert [row["_step"] for row in logged] == list(range(5))
    assert [row["loss"] for row in logged[1:]] == [line["loss"] for line in result.steps]
    assert [row["_step"] for row in logged if "eval/accuracy" in row] == [0, 3, 4]
