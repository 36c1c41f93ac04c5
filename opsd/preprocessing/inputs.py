"""The start-up that all commands with a config share: everything that is opened and checked before any weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError
from opsd.holders import open_student, open_teacher
from opsd.method import Method, load_method
from opsd.models import Family, PretrainedModel
from opsd.plugins import STUDENT
from opsd.preprocessing.dataset import Dataset, check_dataset
from opsd.preprocessing.split import open_sources
from opsd.preprocessing.validation import RowValidator
from opsd.rewards import Grader
from opsd.types import Example


@dataclass(frozen=True)
class Inputs:
    student: PretrainedModel
    teachers: dict[str, PretrainedModel]  # by role, those that read any row
    method: Method
    grader: Grader
    data: Dataset

    @property
    def sides(self) -> tuple[PretrainedModel, ...]:
        return self.student, *self.teachers.values()


def open_inputs(
    config: Config,
    world: World,
    charts: Path,
    *,
    training_ranks: int | None = None,
    with_training_rows: bool = True,
    list_bad_rows: bool = False,
    inspect: Callable[[Example, Sequence[Family]], None] = lambda *_: None,
) -> Inputs:
    """`charts` is where the built-in task is drawn. `list_bad_rows` prints them all, and refuses none."""
    train = open_sources("train", config, charts, world) if with_training_rows else []
    held_out = open_sources("eval", config, charts, world)
    with world.sync_errors():
        student = open_student(config)
        method = load_method(config, student, train or held_out, world.device)
        teachers = {role: open_teacher(role, student, config) for role in method.views.teachers}
        grader, sides = Grader(config), {STUDENT: student, **teachers}
        if training_ranks:
            _check_sequence_size(config.train.sequence_parallel_size, training_ranks, [*sides.values()])
    stop_at_bad = not (list_bad_rows or config.data.skip_bad_rows)
    validator = RowValidator(sides, method, grader, config, world, stop_at_bad, inspect)
    data = check_dataset(train, held_out, validator, list_bad_rows)
    return Inputs(student, {role: each for role, each in teachers.items() if role in data.shown}, method, grader, data)


def _check_sequence_size(size: int, ranks: int, sides: Sequence[PretrainedModel]) -> None:
    divided = [side for side in sides if side.family.capabilities.divides_sequences]
    heads = {side.role: side.family.text_config.num_attention_heads for side in divided}
    counts = {f"the {role}'s {count} attention heads": count for role, count in heads.items()}
    counts[f"the {ranks} rank(s)"] = ranks
    for what, count in counts.items():
        if count % size:
            fitting = [each for each in range(1, ranks + 1) if not any(count % each for count in counts.values())]
            raise UserError(
                f"train.sequence_parallel_size is {size}, which does not divide {what}. "
                f"Here it can be {' or '.join(map(str, fitting))}."
            )
