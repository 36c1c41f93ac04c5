"""The start-up that `opsd eval` and `opsd probe` share: ranks, and the held-out examples that training would use."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from opsd.config.schema import Config
from opsd.dataset import Split, open_sources
from opsd.errors import UserError
from opsd.evaluation.accuracy import Examiner
from opsd.models.checkpoint import Checkpoint
from opsd.objectives.grading import Grader
from opsd.pairing import open_checkpoints
from opsd.preflight import Dataset, check_dataset, refuse_or_skip
from opsd.reporting.console import set_up_messages
from opsd.runtime.faults import explain_lost_rank, explain_memory
from opsd.runtime.world import World, cpu_threads, join_world, leave_world
from opsd.scanning import Scanner
from opsd.storage import writing_to


@dataclass(frozen=True)
class Examination:
    world: World
    student: Checkpoint
    teacher: Checkpoint
    data: Dataset
    split: Split  # the held-out examples, up to `eval.limit`
    examiner: Examiner


@contextmanager
def examination(config: Config) -> Iterator[Examination]:
    if not config.data.eval and not config.data.eval_fraction:
        raise UserError("There are no held-out rows. Set data.eval or data.eval_fraction.")
    world = join_world()
    set_up_messages(world.is_main)
    if config.train.cpu_threads or world.device.type == "cpu":
        torch.set_num_threads(config.train.cpu_threads or cpu_threads(world, os.environ))
    # Not the run's own charts/, which a job may be reading.
    charts = world.from_main(lambda: _scratch_folder(Path(config.output_dir)))
    try:
        with explain_lost_rank(world.rank, config), explain_memory("sample", config):
            train = [] if config.data.eval else open_sources("train", config, charts, world)
            held_out = open_sources("eval", config, charts, world)
            with world.together():
                student, teacher = open_checkpoints(config)
                grader = Grader(config, student.tokenizer)
            scanner = Scanner(student, teacher, grader, config, world, stop_at_bad=not config.data.skip_bad_rows)
            data = check_dataset(train, held_out, scanner, on_bad=refuse_or_skip)
            chosen = np.random.default_rng(config.seed).permutation(len(data.held_out))[: config.eval.limit]
            split = data.held_out.where(np.sort(chosen))
            yield Examination(world, student, teacher, data, split, Examiner(grader, config, world))
            world.gather(None)  # every rank is done with the charts
    finally:
        if world.is_main:
            shutil.rmtree(charts, ignore_errors=True)
    leave_world()


def _scratch_folder(parent: Path) -> Path:
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".charts-", dir=parent))
