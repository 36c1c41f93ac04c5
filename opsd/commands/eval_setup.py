"""The start-up that `opsd eval` and `opsd probe` share: the held-out examples of training, and the models."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opsd.config import DIVERGENCE_SETTINGS, Config
from opsd.distributed import WeightStore, World, explain_lost_rank, explain_memory, set_cpu_threads
from opsd.evaluation import Evaluator
from opsd.models import PretrainedModel
from opsd.plugins import STUDENT
from opsd.preprocessing import Dataset, Split, open_inputs, scratch_charts
from opsd.reporting import set_up_messages
from opsd.setup import connect_teachers, load_models, place_teachers, settled_for_evaluation
from opsd.step import Models


@dataclass(frozen=True)
class EvalSetup:
    config: Config  # with the planner's values
    world: World
    student: PretrainedModel
    teachers: Mapping[str, PretrainedModel]  # those that the command loads
    data: Dataset
    split: Split  # the held-out examples, up to `eval.limit`
    evaluator: Evaluator

    def load_models(self) -> Models:
        config = self.config
        world = self.world
        served = connect_teachers(config, self.student, self.teachers, world)
        stores = place_teachers(config, self.teachers, world) if self.teachers else {}
        stores[STUDENT] = WeightStore(world.device)
        with explain_memory("load", config), world.sync_errors():
            return load_models(config, self.student, self.teachers, stores, served, trains=False)


@contextmanager
def eval_setup(
    config: Config, world: World, *, loads_all_teachers: bool, initial_role: str | None = None
) -> Iterator[EvalSetup]:
    """Read the held-out rows, and plan for the models that the command will load.

    Without `loads_all_teachers`, the only teachers are those that the divergence and the drift need.
    """
    set_up_messages(world.is_main)
    set_cpu_threads(config.train.cpu_threads, world)
    with (
        explain_lost_rank(world.rank, config),
        explain_memory("sample", config),
        scratch_charts(Path(config.output_dir), world) as charts,
        ExitStack() as cleanup,
    ):
        inputs = open_inputs(config, world, charts, trains=False, initial_role=initial_role)
        if inputs.environments:
            cleanup.callback(inputs.environments.close)
        data = inputs.data
        if not loads_all_teachers:
            needed = {*data.scoring_teachers, initial_role}
            inputs = replace(inputs, teachers={role: side for role, side in inputs.teachers.items() if role in needed})
        split = up_to_limit(data.held_out)
        config = settled_for_evaluation(config, inputs, world)
        evaluator = Evaluator(inputs.grader, config, world, inputs.environments)
        with explain_memory("sample", config):  # so that the message has the planner's values
            yield EvalSetup(config, world, inputs.student, inputs.teachers, data, split, evaluator)


def up_to_limit(split: Split) -> Split:
    """Return the seeded sample of `eval.limit`, in the examples' order."""
    config = split.config
    chosen = np.random.default_rng(config.seed).permutation(len(split))[: config.eval.limit]
    return split.where(np.sort(chosen))


def with_one_objective(config: Config, name: str) -> Config:
    """Return a config that needs the models and rows of one built-in objective only, and has the run's divergence."""
    plain = config.with_objective(name)
    loss = plain.loss.model_copy(update=config.loss.model_dump(include=set(DIVERGENCE_SETTINGS)))
    return plain.model_copy(update={"loss": loss})
