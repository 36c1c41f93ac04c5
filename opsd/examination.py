"""The start-up that `opsd eval` and `opsd probe` share: ranks, and the held-out examples that training would use."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opsd.config.schema import Config
from opsd.dataset import Split
from opsd.errors import UserError
from opsd.evaluation.accuracy import Examiner
from opsd.inputs import open_inputs
from opsd.models.checkpoint import Checkpoint
from opsd.preflight import Dataset
from opsd.reporting.console import set_up_messages
from opsd.runtime.faults import explain_lost_rank, explain_memory
from opsd.runtime.world import World, join_world, leave_world, set_cpu_threads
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
    set_cpu_threads(config.train.cpu_threads, world)
    # Not the run's own charts/, which a job may be reading.
    charts = world.from_main(lambda: _scratch_folder(Path(config.output_dir)))
    try:
        with explain_lost_rank(world.rank, config), explain_memory("sample", config):
            inputs = open_inputs(config, world, charts, with_training_rows=not config.data.eval)
            chosen = np.random.default_rng(config.seed).permutation(len(inputs.data.held_out))[: config.eval.limit]
            split, examiner = inputs.data.held_out.where(np.sort(chosen)), Examiner(inputs.grader, config, world)
            yield Examination(world, inputs.student, inputs.teacher, inputs.data, split, examiner)
            world.gather(None)  # every rank is done with the charts
    finally:
        if world.is_main:
            shutil.rmtree(charts, ignore_errors=True)
    leave_world()


def _scratch_folder(parent: Path) -> Path:
    with writing_to(parent):
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".charts-", dir=parent))
