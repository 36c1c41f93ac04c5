"""The start-up that `opsd eval` and `opsd probe` share: reading the held-out examples, and loading the models."""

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
from opsd.reporting import set_up_console_logging
from opsd.setup import connect_teachers, load_models, place_teachers, resolve_auto_for_evaluation
from opsd.step import Models


@dataclass(frozen=True)
class EvalSetup:
    """Everything that `opsd eval` and `opsd probe` know before the weights load."""

    config: Config  # with its `auto` settings resolved by the memory planner
    world: World
    student: PretrainedModel
    teachers: Mapping[str, PretrainedModel]  # those that the command loads
    data: Dataset
    split: Split  # the held-out examples, up to `eval.limit`
    evaluator: Evaluator

    def load_models(self) -> Models:
        """Place and load the student and the teachers, for inference only. Every rank must call it."""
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
    """Read the held-out rows, plan the memory for the models, and yield the `EvalSetup`. Every rank must enter it.

    Args:
        config: The command's settings.
        world: The job's ranks.
        loads_all_teachers: If false, keep only the teachers that the divergence and the drift need.
        initial_role: The role of the teacher that is the initial student, if the drift is to be measured.
    """
    set_up_console_logging(world.is_main)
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
            needed_roles = {*data.scoring_teachers, initial_role}
            teachers = {role: teacher for role, teacher in inputs.teachers.items() if role in needed_roles}
            inputs = replace(inputs, teachers=teachers)
        split = limit_examples(data.held_out)
        config = resolve_auto_for_evaluation(config, inputs, world)
        evaluator = Evaluator(inputs.grader, config, world, inputs.environments)
        with explain_memory("sample", config):  # so that the message has the planner's values
            yield EvalSetup(config, world, inputs.student, inputs.teachers, data, split, evaluator)


def limit_examples(split: Split) -> Split:
    """Return at most `eval.limit` of a split's examples, chosen at random from the seed and kept in their order."""
    config = split.config
    shuffled_indices = np.random.default_rng(config.seed).permutation(len(split))
    chosen_indices = shuffled_indices[: config.eval.limit]
    return split.where(np.sort(chosen_indices))


def with_one_objective(config: Config, name: str) -> Config:
    """Return the config with its loss replaced by one built-in objective, so that only that one's inputs are needed.

    The settings that define the divergence are kept, so `eval/divergence` means the same as in the run.
    """
    simplified = config.with_objective(name)
    divergence_settings = config.loss.model_dump(include=set(DIVERGENCE_SETTINGS))
    loss = simplified.loss.model_copy(update=divergence_settings)
    return simplified.model_copy(update={"loss": loss})
