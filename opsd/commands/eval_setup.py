"""The start-up that `opsd eval` and `opsd probe` share: ranks, and the held-out examples that training would use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opsd.config import Config
from opsd.distributed import World, explain_lost_rank, explain_memory, join_world, leave_world, set_cpu_threads
from opsd.errors import UserError
from opsd.evaluation import Evaluator
from opsd.models import PretrainedModel
from opsd.preprocessing import Dataset, Split, open_inputs, scratch_charts
from opsd.reporting import set_up_messages
from opsd.setup import settled_for_evaluation


@dataclass(frozen=True)
class EvalSetup:
    config: Config  # with the planner's values
    world: World
    student: PretrainedModel
    teachers: Mapping[str, PretrainedModel]
    data: Dataset
    split: Split  # the held-out examples, up to `eval.limit`
    evaluator: Evaluator


@contextmanager
def eval_setup(config: Config, loads_teachers: bool) -> Iterator[EvalSetup]:
    """Join the ranks, read the held-out rows, and plan for the models that the command will load."""
    if not config.data.eval and not config.data.eval_fraction:
        raise UserError("There are no held-out rows. Set data.eval or data.eval_fraction.")
    world = join_world()
    set_up_messages(world.is_main)
    set_cpu_threads(config.train.cpu_threads, world)
    with (
        explain_lost_rank(world.rank, config),
        explain_memory("sample", config),
        scratch_charts(Path(config.output_dir), world) as charts,
    ):
        inputs = open_inputs(config, world, charts, trains=False)
        chosen = np.random.default_rng(config.seed).permutation(len(inputs.data.held_out))[: config.eval.limit]
        split = inputs.data.held_out.where(np.sort(chosen))
        config = settled_for_evaluation(config, inputs if loads_teachers else replace(inputs, teachers={}), world)
        evaluator = Evaluator(inputs.grader, config, world)
        with explain_memory("sample", config):  # so that the message has the planner's values
            yield EvalSetup(config, world, inputs.student, inputs.teachers, inputs.data, split, evaluator)
    leave_world()
