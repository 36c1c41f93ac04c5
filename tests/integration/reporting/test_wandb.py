import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from opsd.reporting import wandb_run
from tests.support.checks.commands.wandb_runs import check_a_killed_run_goes_on_in_the_newest_offline_folder
from tests.support.interruptions import train_until
from tests.support.ranks import run_ranks, train
from tests.support.steps import around_each_step
from tests.support.wandb_files import history, records

SIDES = ("student", "teacher")


@pytest.fixture(scope="module")
def moved(base, rows, tmp_path_factory):
    """A run of two steps on two ranks, and a copy of its offline folder. Nothing is left where it was written."""
    folder = tmp_path_factory.mktemp("offline")
    settings = base | {"logging.wandb": "offline", "train.steps": 2, "train.prompts_per_step": 3, "data.eval": rows}
    result = train(folder, settings, ranks=2, environment={"WANDB_DATA_DIR": folder / "staging"}).succeeded()
    (offline_folder,) = result.folder.glob("wandb/offline-run-*")
    copy = Path(shutil.copytree(offline_folder, folder / "elsewhere", symlinks=True))
    return replace(result, folder=result.folder.rename(folder / "renamed")), copy


def test_an_offline_run_holds_every_line_of_the_metrics_file(moved):
    result, offline_folder = moved
    (file,) = offline_folder.glob("*.wandb")
    logged = {row["_step"]: row | {"step": row["_step"]} for row in history(file)}
    assert sorted(logged) == [0, 1, 2]
    for line in result.steps + result.evaluations:
        assert {name: logged[line["step"]][name] for name in line} == pytest.approx(line)
    assert "wandb:" not in result.output


def test_an_offline_folder_holds_its_tables_and_images_and_can_move(moved):
    _, offline_folder = moved
    (file,) = offline_folder.glob("*.wandb")
    assert not any(record.HasField("artifact") for record in records(file))  # whose paths are absolute
    uploads = {upload.path for record in records(file) for upload in record.files.files}
    steps = [row for row in history(file) if "loss" in row]
    assert len(steps) == 2
    for row in steps:
        table = json.loads((offline_folder / "files" / row["samples.path"]).read_text())
        cells = [line[table["columns"].index(f"{side}_images")] for line in table["data"] for side in SIDES]
        images = [row[f"{name}.path"] for cell in cells for name in cell or ()]
        assert images
        assert {row["samples.path"], *images} <= uploads
        assert all((offline_folder / "files" / image).read_bytes().startswith(b"\xff\xd8") for image in images)


def test_after_a_kill_the_newest_offline_folder_is_the_same_run_and_has_each_step_once(tmp_path, resumable):
    check_a_killed_run_goes_on_in_the_newest_offline_folder(tmp_path, resumable, killed_at=4)


@pytest.mark.parametrize("key", [None, "0" * 40], ids=["no login", "a rejected key"])
def test_auto_asks_nothing_and_falls_back_to_offline(tmp_path, base, refusing_server, key):
    url, requests = refusing_server
    environment = {"WANDB_MODE": None, "WANDB_API_KEY": key, "WANDB_BASE_URL": url}
    environment |= {"HOME": tmp_path, "NETRC": tmp_path / "none"}
    settings = base | {"logging.wandb": "auto", "train.prompts_per_step": 1}
    result = train(tmp_path, settings, environment=environment).succeeded()
    assert bool(requests) == ("W&B cannot go online" in result.output) == (key is not None)
    (file,) = result.folder.glob("wandb/offline-run-*/*.wandb")
    assert [row["loss"] for row in history(file)] == [result.steps[0]["loss"]]


def test_a_stop_between_a_step_and_its_evaluation_loses_neither(tmp_path, resumable):
    settings = resumable | {"logging.wandb": "offline", "train.steps": 4}
    train_until(3, tmp_path, settings)
    result = train(tmp_path, settings).succeeded()
    # A server keeps the first row that it is sent of each step.
    files = sorted(result.folder.glob("wandb/offline-run-*/*.wandb"), reverse=True)
    kept = {row["_step"]: row for file in files for row in history(file)}
    assert len(files) == 2 and [line["step"] for line in result.evaluations] == [0, 3, 4]
    for line in result.steps + result.evaluations:
        assert (kept[line["step"]] | {"step": line["step"]}).items() >= line.items()


def fill_wandbs_disk_after_step_1():
    """Files that are open in wandb/ now fail as on a full disk, and so do new temporary ones."""

    def wrapper(pipeline, take, step):
        if step == 2:
            full = os.open("/dev/full", os.O_WRONLY)
            for link in Path("/proc/self/fd").iterdir():
                if "/wandb/offline-run-" in str(link.resolve()):
                    os.dup2(full, int(link.name))
            wandb_run.TemporaryFile = lambda **_: Path("/dev/full").open("wb")  # noqa: SIM115
        return take()

    around_each_step(wrapper)


def test_a_full_disk_is_one_message_and_training_goes_on(tmp_path, base):
    settings = base | {"logging.wandb": "offline", "train.steps": 3, "train.prompts_per_step": 1}
    result = train(tmp_path, settings, prepare=fill_wandbs_disk_after_step_1).succeeded()
    assert result.output.count("No space left on device") == 1 and "Traceback" not in result.output
    assert len(result.steps) == 3 and (result.folder / "final").is_dir()


def test_each_run_of_a_sweep_has_its_own_folder(tmp_path, base):
    def agent(run_id):
        return {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": run_id}

    root = tmp_path / "run"
    settings = base | {"logging.wandb": "offline", "train.prompts_per_step": 2}
    train(tmp_path, settings | {"train.learning_rate": 0.1, "logging.wandb": "disabled"}, 2, agent("one")).succeeded()
    train(tmp_path, settings, 1, agent("two")).succeeded()
    again = ["train", "--config", str(root / "two/config.yaml"), "--train.steps", "2"]
    assert "Resuming after step 1" in run_ranks(tmp_path, again, 1, agent("two")).succeeded().output
    assert sorted(path.name for path in root.iterdir()) == ["one", "two"]
    assert {path.parent for path in root.rglob("final")} == {root / "one", root / "two"}
    assert {path.name for path in root.glob("two/wandb/offline-run-*/*.wandb")} == {"run-two.wandb"}
