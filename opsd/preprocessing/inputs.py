"""The start-up that training, evaluation, checks and plans share: all that is opened before any weights load."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from opsd.alignment import scheme_of
from opsd.config import Config
from opsd.distributed import World
from opsd.episodes import Environments
from opsd.errors import UserError, blame
from opsd.holders import open_student, open_teacher, ready_to_train
from opsd.method import Method, load_method
from opsd.models import Family, PretrainedModel, check_calls_are_parsable, check_joins
from opsd.plugins import STUDENT
from opsd.preprocessing.dataset import Dataset, build_dataset
from opsd.preprocessing.held_out_rules import HeldOutRules, held_out_views
from opsd.preprocessing.retained import initial_student_role, with_retained
from opsd.preprocessing.split import open_retained_sources, open_sources
from opsd.preprocessing.validation import RowValidator
from opsd.rewards import Grader
from opsd.types import Example

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """Everything that a run is made from, opened and validated, but with no weights loaded yet.

    Attributes:
        student: The student's config, processor and files.
        teachers: The same for each teacher that has a prompt for any row, and for the initial student if `eval/drift`
            needs it, by role.
        method: The run's objectives, token weights and teacher contexts.
        grader: The answer check and the reward functions.
        data: The validated examples.
        environments: The tools and environments, in a run with episodes.
    """

    student: PretrainedModel
    teachers: dict[str, PretrainedModel]
    method: Method
    grader: Grader
    data: Dataset
    environments: Environments | None

    @property
    def models(self) -> tuple[PretrainedModel, ...]:
        """All of the run's models: the student, and then the teachers."""
        return self.student, *self.teachers.values()

    @property
    def evaluation_only(self) -> set[str]:
        """The roles of the teachers that only evaluation uses, and which therefore must not affect training."""
        return self.teachers.keys() - self.method.views.teachers.keys()


def open_inputs(
    config: Config,
    world: World,
    charts: Path,
    *,
    training_ranks: int | None = None,
    trains: bool = True,
    initial_role: str | None = None,
    list_bad_rows: bool = False,
    inspect: Callable[[Example, Sequence[Family]], None] = lambda *_: None,
) -> Inputs:
    """Open a config's data, plug-ins and models, without their weights, and validate every row against them.

    Every rank must call this. Each validates a share of the rows, and all get the same result or the same `UserError`.

    Args:
        charts: The folder in which to draw the built-in task, if the config uses it.
        training_ranks: The number of ranks that will train, against which to check `train.sequence_parallel_size`.
        trains: Pass `False` for a command that only evaluates. The training rows are then read only if
            `data.eval_fraction` needs them.
        initial_role: The teacher to use as the initial student for `eval.retain`, instead of the usual one.
        list_bad_rows: Whether to log all bad rows and carry on, as `opsd check` does.
        inspect: Is called with each valid example, and the families of the models that have a prompt for it.
    """
    # Open the data.
    with world.sync_errors():
        environments = Environments(config) if config.rollout.has_episodes else None
    train_sources = []
    if trains or config.data.eval_fraction:
        train_sources = open_sources("train", config, charts, world, environments)
    eval_sources = open_sources("eval", config, charts, world, environments)
    retained_sources = open_retained_sources(config, world)

    # Open the student and the plug-ins, which decide the teachers that are needed.
    with world.sync_errors():
        student = open_student(config)
        if trains:
            student = ready_to_train(student, config.student)
        open_teacher_once = cache(partial(open_teacher, student=student, config=config))
        method = load_method(config, student, train_sources or eval_sources, world.device, open_teacher_once)
        grader = _make_grader(config, environments)
    eval_views = held_out_views(method, eval_sources, grader, config, world)

    # Open the teachers.
    with world.sync_errors():
        drift_roles = []
        if retained_sources:
            drift_roles.append(initial_role or initial_student_role(config))
        teacher_roles = dict.fromkeys([*method.views.teachers, *eval_views.choices, *drift_roles])
        teachers = {role: open_teacher_once(role) for role in teacher_roles}
        models = {STUDENT: student, **teachers}
        _warn_of_missing_chat_templates(list(models.values()))
        for role in teacher_roles:
            if config.all_teachers[role].reads_spans:
                with blame(f"{role} cannot find a span among the student's tokens"):
                    scheme_of(student.tokenizer)  # raises if the tokens cannot be mapped to the text
        if training_ranks:
            _check_sequence_parallel_size(config.train.sequence_parallel_size, training_ranks, list(models.values()))

    # Validate the rows.
    stop_at_bad_row = not (list_bad_rows or config.data.skip_bad_rows)
    sample_dependent_roles = {*method.views.after_sampling, *eval_views.after_sampling}
    rules = HeldOutRules(models, sample_dependent_roles, grader, config, trains)
    validator = RowValidator(models, method, grader, config, world, eval_views, rules.check, stop_at_bad_row, inspect)
    data = build_dataset(train_sources, eval_sources, validator, rules, drift_roles, list_bad_rows)
    if environments:
        with world.sync_errors():
            _check_episode_templates(data, models)
    for role in drift_roles:
        data = with_retained(data, retained_sources, role, validator, list_bad_rows)

    used_roles = {*data.used_roles, *drift_roles}
    used_teachers = {role: teacher for role, teacher in teachers.items() if role in used_roles}
    return Inputs(student, used_teachers, method, grader, data, environments)


def _make_grader(config: Config, environments: Environments | None) -> Grader:
    """Create the run's grader. With episodes it can use the environments' rewards, and shares their event loop."""
    if not environments:
        return Grader(config, has_environment_reward=None, run_async=None)
    run_async = environments.run_async if environments.has_async_code else None
    return Grader(config, has_environment_reward=environments.has_reward, run_async=run_async)


def _warn_of_missing_chat_templates(models: Sequence[PretrainedModel]) -> None:
    """Warn once for each model that has no chat template and so gets a plain one, however many roles it has."""
    first_roles: dict[str, str] = {}
    for model in models:
        if model.has_plain_template and "chat_template" not in model.family.template_kwargs:
            first_roles.setdefault(model.name, model.role)
    for name, role in first_roles.items():
        log.warning(
            f"{name} has no chat template, so it gets a plain one, with `User:` and `Assistant:`. "
            f"Give it another as {role}.processor.chat_template."
        )


def _check_episode_templates(data: Dataset, models: Mapping[str, PretrainedModel]) -> None:
    """Raise a `UserError` if a model's chat template cannot be used for episodes, before the first one is sampled.

    The template must let a turn be appended to earlier ones, and write tool calls in a form that opsd can parse. It is
    tried on the first example of each split.
    """
    for split in (data.train, data.held_out):
        if not len(split):
            continue
        first_example = split.without_row_contexts()[0]
        for role, view in first_example.views.items():
            with blame(f"The {role} cannot read episodes"):
                check_joins(models[role].family, view)
                check_calls_are_parsable(models[role].family, view)


def _check_sequence_parallel_size(size: int, ranks: int, models: Sequence[PretrainedModel]) -> None:
    """Raise a `UserError` unless `size` divides the number of ranks and each sequence-parallel model's head count.

    The message lists the sizes that would work.
    """
    counts = {}  # the numbers that `size` must divide, by their description in the message
    for model in models:
        if model.family.capabilities.divides_sequences:
            head_count = model.family.text_config.num_attention_heads
            counts[f"the {model.role}'s {head_count} attention heads"] = head_count
    counts[f"the {ranks} rank(s)"] = ranks

    common_divisor = math.gcd(*counts.values())
    valid_sizes = [str(divisor) for divisor in range(1, ranks + 1) if common_divisor % divisor == 0]
    for description, count in counts.items():
        if count % size:
            raise UserError(
                f"train.sequence_parallel_size is {size}, which does not divide {description}. "
                f"Here it can be {' or '.join(valid_sizes)}."
            )
