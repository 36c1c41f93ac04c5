"""Assembly of a run's training and held-out examples from the validated rows, with warnings about what was found."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opsd.config import Config, LossSettings, TeacherSettings
from opsd.data import Source, Template, choose_held_out, describe_unread
from opsd.errors import UserError
from opsd.method import Method
from opsd.models import TRIAL_VIEW, PretrainedModel, render_prompt, takes_tools
from opsd.plugins import STUDENT, TEACHER, role_of
from opsd.preprocessing.held_out_rules import HeldOutRules, log_held_out_measures
from opsd.preprocessing.repeats import warn_of_repeats
from opsd.preprocessing.split import Split
from opsd.preprocessing.validation import Findings, RowValidator
from opsd.teacher import compile_teacher_template

log = logging.getLogger(__name__)

_BAD_ROWS_SHOWN = 5


@dataclass(frozen=True)
class Retained:
    """What `eval/drift` needs: the prompts of `eval.retain`, and the teacher that is the initial student."""

    prompts: Split
    initial: PretrainedModel


@dataclass(frozen=True)
class Dataset:
    """A run's validated examples, with what validation learned about them.

    A model is identified by its role: `student`, `teacher` or `teachers.NAME`.

    Attributes:
        train: The training examples.
        held_out: The examples to evaluate on.
        skipped: A message for each bad row, with its place and the cause.
        counts: The `data/` metrics: how many rows were skipped or shortened.
        used_roles: The models that have a prompt for at least one example.
        privileged: The teachers whose prompt differs from the student's for at least one example.
        lendable: The privileged teachers whose context comes from the rows, so that swapping it between rows is a
            meaningful control.
        teacher_is_student: Whether the teacher has the student's weights and prompts, so that the loss is zero.
        scoring_teachers: The teachers from which `eval/divergence` is measured.
        retained: The prompts of `eval.retain`, if it is set.
    """

    train: Split
    held_out: Split
    skipped: list[str]
    counts: dict[str, int]
    used_roles: Collection[str]
    privileged: Collection[str]
    lendable: Collection[str]
    teacher_is_student: bool
    scoring_teachers: Collection[str]
    retained: Retained | None = None


def build_dataset(
    train_sources: Sequence[Source],
    eval_sources: Sequence[Source],
    validator: RowValidator,
    rules: HeldOutRules,
    drift_roles: Collection[str],
    list_bad_rows: bool,
) -> Dataset:
    """Validate every row, divide the examples into training and held-out ones, and warn of likely mistakes.

    Every rank must call this.

    Args:
        rules: Decides what the held-out examples are measured by.
        drift_roles: The teachers that `eval/drift` uses. They get no row here, but are not reported as unused.
        list_bad_rows: Whether to log all bad rows and carry on, as `opsd check` does.

    Raises:
        UserError: If a row is bad and may not be skipped, or the settings cannot work with these rows.
    """
    config = validator.config
    teachers = {**validator.held_out_views.teachers, **validator.method.views.teachers}
    # Compile the templates first, so that no row is blamed for their syntax.
    templates = [compile_teacher_template(settings, role) for role, settings in teachers.items()]

    # Validate the rows.
    _log_row_counts(train_sources, eval_sources, config)
    train, train_findings = validator.scan(train_sources, held_out=False)
    will_stop = train_findings.bad_rows and validator.stop_at_bad_row
    held_out, eval_findings = validator.scan([] if will_stop else eval_sources, held_out=True)

    # Report what was found.
    unused_columns = _report_unread_columns(
        train_findings.unread_columns | eval_findings.unread_columns, templates, config
    )
    _warn_of_template_limits(train_findings, eval_findings, validator.models)
    bad_rows = train_findings.bad_rows + eval_findings.bad_rows
    if bad_rows:
        report_bad_rows(bad_rows, config, list_bad_rows)
    counts = _report_data_metrics(np.concatenate([train.entries, held_out.entries]), len(bad_rows), config)
    for description, row_count in (train_findings.overrides + eval_findings.overrides).items():
        log.warning(f"{row_count} row(s) {description}.")
    require_examples(train, "data.train")
    require_examples(held_out, "data.eval")

    # Hold out a share of the training examples, if the settings ask for that.
    train_keys = np.array(train_findings.repeat_keys, np.int64)  # [examples, 2]
    held_out_keys = np.array(eval_findings.repeat_keys, np.int64)
    if config.data.eval_fraction:
        links = np.concatenate(train_findings.links)
        is_held_out = choose_held_out(train.entries["answered"], links, config.data.eval_fraction, config.seed)
        held_out = train.where(is_held_out)
        held_out_keys = train_keys[is_held_out]
        train = train.where(~is_held_out)
        train_keys = train_keys[~is_held_out]
        _report_held_out_share(train, held_out)
        rules.check_share(held_out)

    # Decide how the held-out examples are measured.
    scoring_teachers = rules.scoring_teachers(held_out)
    if rules.trains and scoring_teachers and not held_out.entries["answered"].any():
        _require_informative_divergence(scoring_teachers, train_findings, eval_findings, validator)
    if len(held_out):
        held_out_findings = train_findings if config.data.eval_fraction else eval_findings
        possible_answers = [column for column in unused_columns if column in held_out_findings.unread_columns]
        log_held_out_measures(held_out, scoring_teachers, possible_answers)
    warn_of_repeats(train, train_keys, held_out, held_out_keys, list_all=list_bad_rows)

    # Check that the settings have an effect on these examples.
    teacher_is_student = len(train) > 0 and _teacher_is_student(train_findings, validator)
    if len(train):
        _warn_of_wasted_work(train, teacher_is_student, config)
        _warn_of_unused_settings(
            validator.method, {*train_findings.used_roles, *scoring_teachers, *drift_roles}, config
        )
    if shuffled_roles := _shuffled_teachers(teachers, train_findings, len(train)):
        train = train.with_shuffled_privilege(shuffled_roles)
        held_out = held_out.with_shuffled_privilege(shuffled_roles)

    return Dataset(
        train=train,
        held_out=held_out,
        skipped=bad_rows,
        counts=counts,
        used_roles=train_findings.used_roles | eval_findings.used_roles,
        privileged=train_findings.privileged | eval_findings.privileged,
        lendable=train_findings.lendable | eval_findings.lendable,
        teacher_is_student=teacher_is_student,
        scoring_teachers=scoring_teachers,
    )


def report_bad_rows(bad_rows: list[str], config: Config, list_all: bool) -> None:
    """Report the error messages of the rows that failed validation.

    With `list_all`, all are logged. Otherwise the first few are raised as a `UserError`, or only logged as a warning
    under `data.skip_bad_rows`.
    """
    if list_all:
        log.info("\n".join(bad_rows))
        return
    first_messages = "\n".join(bad_rows[:_BAD_ROWS_SHOWN])
    if not config.data.skip_bad_rows:
        raise UserError(
            f"{first_messages}\n`opsd check` lists every bad row, and data.skip_bad_rows trains without them."
        )
    log.warning(f"Skipping {len(bad_rows)} bad row(s); `opsd check` lists them all.\n{first_messages}")


def require_examples(split: Split, setting: str) -> None:
    """Raise a `UserError` that names `setting` if any source of the split has no valid example left."""
    for source, size in zip(split.sources, split.sizes, strict=True):
        if not size:
            raise UserError(f"{setting}: no usable row of {source.name} is left.")


def _log_row_counts(train_sources: Sequence[Source], eval_sources: Sequence[Source], config: Config) -> None:
    """Log how many rows are about to be validated."""
    train_rows = sum(len(source) for source in train_sources)
    eval_rows = sum(len(source) for source in eval_sources)
    if config.data.eval_fraction:
        log.info(f"Checking {train_rows} rows.")
    else:
        log.info(f"Checking {train_rows} training and {eval_rows} held-out rows.")


def _report_unread_columns(
    unread_columns: Collection[str], teacher_templates: Sequence[Template | None], config: Config
) -> list[str]:
    """Log the columns that reach neither the student's prompt nor the answer, and return those that nothing uses.

    It is a warning unless a teacher's template uses them all. A column that chooses a row's teacher or grader is used.
    """
    selector_columns = (config.data.teacher_column, config.reward.column)
    columns = [column for column in unread_columns if column not in selector_columns]
    templates = [template for template in teacher_templates if template]
    teacher_columns = [column for column in columns if any(template.uses_column(column) for template in templates)]
    unused_columns = [column for column in columns if column not in teacher_columns]
    if columns:
        level = logging.WARNING if unused_columns else logging.INFO
        log.log(level, describe_unread(columns, teacher_columns))
    return unused_columns


def _warn_of_template_limits(
    train_findings: Findings, eval_findings: Findings, models: Mapping[str, PretrainedModel]
) -> None:
    """Warn if a model's chat template has no place for the rows' tools, or the student's drops their thoughts."""
    if train_findings.has_tools or eval_findings.has_tools:
        for model in models.values():
            if not takes_tools(model.family):
                log.warning(
                    f"The {model.role}'s chat template has no place for `tools`, so its prompt lists them as JSON."
                )
    if train_findings.omitted_thoughts:
        log.warning(
            f"The student's prompt has thinking off, so {train_findings.omitted_thoughts} row(s) train their reply "
            "without its thought. Most templates turn it on if student.chat_template_kwargs is {enable_thinking: true}."
        )


def _report_data_metrics(entries: np.ndarray, bad_row_count: int, config: Config) -> dict[str, int]:
    """Return the `data/` metrics, which count the skipped rows and the shortened examples, and log the latter.

    `entries` has every example's `EXAMPLE_RECORD`. A metric is present only if its setting is on.
    """
    counts = {}
    if config.data.skip_bad_rows:
        counts["data/skipped_rows"] = bad_row_count

    truncations = entries["fit"]  # [examples, 3], in the order of the fields of `Truncation`
    if "drop_turns" in config.data.overlong:
        dropped_exchanges = truncations[:, 0]
        shortened_count = int(np.count_nonzero(dropped_exchanges))
        counts["data/shortened_examples"] = shortened_count
        log.info(f"{shortened_count} example(s) lose their oldest turns: {dropped_exchanges.sum()} exchange(s).")
    if "shrink_images" in config.data.overlong:
        has_image_budget = truncations[:, 1:].any(axis=1)
        shrunk_count = int(has_image_budget.sum())
        counts["data/shrunk_examples"] = shrunk_count
        log.info(f"{shrunk_count} example(s) have their images scaled down to fit.")
    return counts


def _report_held_out_share(train: Split, held_out: Split) -> None:
    """Log what `data.eval_fraction` has held out, and raise a `UserError` if a source has nothing left to train on."""
    image_note = ", none with an image that is trained on" if held_out.entries["media"].any() else ""
    log.info(f"Holding out {len(held_out)} of {len(train) + len(held_out)} examples{image_note}.")
    require_examples(train, "data.train")
    if held_out.entries["answered"].all() and not train.entries["answered"].all():
        log.info("Only examples that have answers are held out.")


def _shuffled_teachers(
    teachers: Mapping[str, TeacherSettings], train_findings: Findings, example_count: int
) -> list[str]:
    """Return and log the roles of the teachers in training that get another row's privileged context, as a control.

    Raises:
        UserError: If such a teacher gets no privileged context from the rows, or there is only one example.
    """
    roles = [
        role for role, teacher in teachers.items() if teacher.shuffle_privilege and role in train_findings.used_roles
    ]
    for role in roles:
        if role not in train_findings.lendable or example_count < 2:
            raise UserError(f"{role}.shuffle_privilege needs two or more rows with a hint, a crop or teacher images.")
    if roles:
        log.info(f"This is the shuffled control: each {' and '.join(roles)} gets another row's privilege.")
    return roles


def _teacher_is_student(train_findings: Findings, validator: RowValidator) -> bool:
    """Return whether the run only distils from one teacher that equals the student, so that its loss is zero."""
    method = validator.method
    only_distils = all(term.is_divergence for term in method.terms.values())
    has_single_teacher = train_findings.used_roles == {STUDENT, TEACHER}
    # A context that is built from a step's samples gives privilege that the rows do not show.
    if not only_distils or not has_single_teacher or method.views.after_sampling:
        return False
    return _starts_as_student(TEACHER, train_findings, validator)


def _starts_as_student(role: str, findings: Findings, validator: RowValidator) -> bool:
    """Return whether the teacher `role` has the student's initial weights, and the same inputs for the scanned rows."""
    student = validator.models[STUDENT]
    teacher = validator.models[role]
    if not student.same_weights(teacher) or not student.same_media_settings(teacher):
        return False
    has_same_template = render_prompt(student.family, TRIAL_VIEW) == render_prompt(teacher.family, TRIAL_VIEW)
    if not has_same_template:
        return False

    config = validator.config
    settings = config.all_teachers[role]
    has_sharper_images = config.data.image_token_budgets and settings.resolution == "full"
    return not (role in findings.privileged or has_sharper_images or settings.span)


def _require_informative_divergence(
    roles: Collection[str], train_findings: Findings, eval_findings: Findings, validator: RowValidator
) -> None:
    """Raise a `UserError` if the held-out divergence from the teachers `roles` could not show that the run learns.

    That is so if they equal the initial student on the held-out rows, although the run trains towards something else.
    The divergence then starts at zero, and would rank the least trained checkpoint best.
    """
    if validator.config.data.eval_fraction:
        return  # the held-out rows then have the same privileged context as the training rows
    if not all(_starts_as_student(role, eval_findings, validator) for role in roles):
        return
    if any(role in train_findings.used_roles and role not in train_findings.privileged for role in roles):
        return  # the run trains towards that very teacher
    raise UserError(
        "data.eval has no answers, and on its rows the teacher is the student with the same prompt, so nothing could "
        "show that the run learns. Give the rows answers or the teacher's privilege, or set teacher.model to the model "
        "to compare with. To measure how far the student moves from its start, give the rows as eval.retain instead."
    )


def _warn_of_wasted_work(train: Split, teacher_is_student: bool, config: Config) -> None:
    """Warn of prompts that fill a whole micro-batch, and of a teacher from which there is nothing to learn."""
    lengths = np.maximum(train.entries["student_length"], train.entries["teacher_length"])
    budget = config.train.max_tokens_per_micro_batch
    if isinstance(budget, int):  # otherwise it depends on the job's devices, and is not known yet
        long_prompt_count = (lengths >= budget).sum()
        if long_prompt_count:
            log.warning(
                f"{long_prompt_count} prompt(s) of up to {lengths.max()} tokens fill "
                f"train.max_tokens_per_micro_batch ({budget}). "
                "Each of their samples runs alone, and reads the prompt again."
            )
    if teacher_is_student:
        log.warning(
            "The teacher is the student and is shown the same prompts and images, so there is nothing to learn. "
            "Set teacher.model, teacher.prompt_template, teacher.system_prompt or teacher.crop, or give rows a "
            "teacher_prompt."
        )


def _warn_of_unused_settings(method: Method, used_roles: Collection[str], config: Config) -> None:
    """Warn of each setting that has no effect, given the run's objectives and the roles of the models that it uses."""
    if config.reward.lists_functions and not method.needs_rewards:
        log.warning("reward.functions is not used: no objective reads rewards.")
    if TEACHER not in used_roles and config.teacher != TeacherSettings():
        log.warning("The teacher's settings are not used: no objective reads `teacher`.")
    for name in config.teachers:
        if role_of(name) not in used_roles:
            log.warning(f"{role_of(name)} is not used: no objective reads it, and no row chooses it.")
    for name in config.loss.objectives:
        if name not in method.terms:
            log.warning(f"loss.objectives.{name} is not used: loss.routing does not name it.")
    if config.data.teacher_column and not method.views.choices:
        log.warning("data.teacher_column is not used: no objective reads a row's teacher.")

    has_ratio_setting = config.loss.ratio_cap or config.loss.ratio_clip != LossSettings().ratio_clip
    if has_ratio_setting and config.train.updates_per_step == 1:
        log.warning("loss.ratio_clip and loss.ratio_cap are not used: with one update a step, the ratio is 1.")
    for role, settings in method.views.teachers.items():
        if settings.prefix_cache_mb and settings.update_rate:
            log.warning(f"{role}.prefix_cache_mb is not used: a {role}.model of {settings.model} keeps changing.")
