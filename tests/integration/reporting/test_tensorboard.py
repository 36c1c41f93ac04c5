"""TensorBoard's own readers find exactly what metrics.jsonl has."""

import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import opsd
from opsd.errors import UserError
from opsd.reporting import require_tensorboard
from opsd.reporting.tensorboard_events import EventFile
from tests.support import checkpoints
from tests.support.files import read_rows, write_rows
from tests.support.parts import make_config
from tests.support.ranks import train


def require_mirror(run):
    expected = {}
    for line in read_rows(run.folder / "metrics.jsonl"):
        for name in line.keys() - {"step"}:
            expected.setdefault(name, []).append((line["step"], float(np.float32(line[name]))))
    reader = event_accumulator.EventAccumulator(str(run.folder / "tensorboard"), purge_orphaned_data=False).Reload()
    shown = {tag: [(point.step, point.value) for point in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
    assert shown == expected
    return shown


def test_it_mirrors_the_metrics_when_it_is_turned_on_late_and_when_scores_are_set_aside(tmp_path):
    rows = [{"question": f"{n} + {n}?", "answer": 2 * n, "teacher_prompt": f"Say {2 * n}."} for n in range(4)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    settings = {"student.model": checkpoints.text_model(tmp_path / "model"), "data.train": path, "data.eval": path}
    settings |= {"rollout.max_new_tokens": 3, "train.prompts_per_step": 2, "train.save_every": 1}
    run = train(tmp_path, settings | {"train.steps": 1}).succeeded()
    assert not (run.folder / "tensorboard").exists()

    settings["logging.tensorboard"] = True
    shown = require_mirror(train(tmp_path, settings | {"train.steps": 2}, ranks=2).succeeded())
    assert [step for step, _ in shown["eval/accuracy"]] == [0, 1, 2]

    rescored = {"train.steps": 3, "eval.max_new_tokens": 2, "train.allow_changed_inputs": True}
    shown = require_mirror(train(tmp_path, settings | rescored).succeeded())
    assert [step for step, _ in shown["loss"]] == [1, 2, 3] and shown["eval/accuracy"][0][0] > 1


def test_a_running_tensorboard_forgets_the_steps_that_are_taken_again(tmp_path):
    lines = [{"step": step, "loss": step} for step in (1, 2, 3)]
    EventFile(tmp_path, lines)
    reader = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    users_file = tmp_path / "tensorboard/events.out.tfevents.1.host"
    users_file.write_bytes(b"A callback wrote this.")
    EventFile(tmp_path, lines[:1]).add({"step": 2, "loss": 7})
    points = reader.Reload().Tensors("loss")
    assert [(point.step, *point.tensor_proto.float_val) for point in points] == [(1, 1), (2, 7)]
    assert users_file.read_bytes() == b"A callback wrote this."


def test_a_run_that_asks_for_it_where_it_is_missing_is_refused_before_it_makes_a_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    require_tensorboard(make_config())
    with pytest.raises(UserError, match="pip install tensorboard"):
        opsd.train(make_config({"logging.tensorboard": True, "output_dir": str(tmp_path / "run")}))
    assert not (tmp_path / "run").exists()
