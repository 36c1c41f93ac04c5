"""`opsd.train`, the Python entry point."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image

import opsd
from tests.support.checks.training.python_runs import assert_runs_share_a_process, nested
from tests.support.files import read_rows
from tests.support.ranks import run_ranks
from tests.support.runs import assert_identical


def test_several_runs_in_one_process_equal_the_command_and_leave_nothing_behind(tmp_path, resumable):
    assert_runs_share_a_process(tmp_path, resumable, stages=(3, 0, 2), ranks=1)


def train_twice(folder, config):
    first = opsd.train(config, output_dir=folder / "first")
    second = opsd.train(config, output_dir=folder / "second")
    assert second.metrics[0]["loss"] == first.metrics[0]["loss"] > 0
    assert torch.distributed.is_initialized()


def test_each_rank_gets_the_result_and_keeps_its_process_group_for_another_run(tmp_path, base):
    config = nested(base | {"train.prompts_per_step": 2})
    result = run_ranks(tmp_path, None, 2, prepare=partial(train_twice, tmp_path, config)).succeeded()
    assert result.output.count("on 2 rank(s)") == 2


def train_on_a_dataset(folder, config, rows):
    def pictures(row, key):
        names = row.get(key, row.get("images", []))
        return [Image.open(Path(rows).parent / name) for name in names]

    def interrupt(event):
        if event.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    listed = [
        {"teacher_prompt": None, **row, **{key: pictures(row, key) for key in ("images", "teacher_images")}}
        for row in read_rows(rows)
    ]
    dataset = datasets.Dataset.from_list(listed)
    config = opsd.Config(**config | {"data": {"train": dataset, "eval": dataset}, "output_dir": folder / "run"})
    with pytest.raises(KeyboardInterrupt):
        opsd.train(config, callbacks=interrupt)
    with pytest.raises(opsd.UserError, match=r"data\.train has other rows"):
        opsd.train(config, data={"train": dataset.select(range(6))})
    for other, phrase in ((dataset.to_iterable_dataset(), "IterableDataset"), (dataset.with_transform(dict), "`map`")):
        with pytest.raises(opsd.UserError, match=phrase):
            opsd.train(config, data={"train": other})
    opsd.train(config)


def test_a_dataset_with_pictures_trains_as_its_file_does_and_resumes_after_ctrl_c(tmp_path, resumable, unbroken, rows):
    # With no DeepSpeed options, as `unbroken` has none: bits are equal only on the same engine.
    script = partial(train_on_a_dataset, tmp_path, nested(resumable), rows)
    result = run_ranks(tmp_path, None, prepare=script).succeeded()
    assert "Resuming after step 3" in result.output
    assert_identical(result, unbroken)


def test_importing_opsd_loads_no_library():
    code = "import sys, opsd; opsd.Callback, opsd.TokenBatch; assert not {'torch', 'pydantic'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
