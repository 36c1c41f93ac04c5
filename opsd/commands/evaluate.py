"""`opsd eval`: a model's, adapter's or checkpoint's scores on the held-out rows, and its drift."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opsd.atomic_io import explaining_write_errors
from opsd.checkpoints import list_checkpoints
from opsd.commands.eval_setup import EvalSetup, eval_setup, with_one_objective
from opsd.config import Config, TeacherSettings
from opsd.distributed import World, join_world, leave_world
from opsd.errors import UserError
from opsd.evaluation import (
    GradedReply,
    pass_at,
    reply_metrics,
    sample_metrics,
    scores_of,
    student_metrics,
    write_predictions,
)
from opsd.plugins import TEACHER, role_of
from opsd.preprocessing import Split, initial_student_role
from opsd.reporting import PREDICTIONS_FILE, describe_accuracy
from opsd.resuming import stored_entries
from opsd.scores import DIVERGENCE, DRIFT
from opsd.step import Models

log = logging.getLogger(__name__)


def evaluate(config: Config, checkpoint: str | None) -> None:
    """Run `opsd eval`: join the other ranks, and score `checkpoint`, or `student.model` if that is None."""
    score_model(config, checkpoint, join_world())
    leave_world()


def score_model(config: Config, model: str | None, world: World) -> tuple[dict[str, float], Path | None]:
    """Score `model`, or `student.model` if that is None, and print the results. Every rank must call it.

    Returns:
        The metrics, and the file of the held-out replies. The file is None if there are no held-out rows.
    """
    _validate_eval_settings(config)
    initial_role = initial_student_role(config) if config.eval.retain else None
    eval_config = _with_scored_model(config, model, initial_role)
    if not config.data.eval_fraction:  # a share of data.train must be chosen among the rows that training would accept
        eval_config = with_one_objective(eval_config, "sft")
    with eval_setup(eval_config, world, loads_all_teachers=False, initial_role=initial_role) as setup:
        split = setup.split
        name = setup.student.source
        world.run_on_main(lambda: _check_rows_are_unseen(Path(name).expanduser(), split, config))
        models = setup.load_models()

        metrics: dict[str, float] = {}
        path = None
        if len(split):
            log.info(f"Scoring {name} on {len(split)} examples, on {world.size} rank(s).")
            replies = _generate_replies(setup, models)
            several_sources = len(split.names) > 1
            metrics |= reply_metrics(replies, student_metrics, several_sources)
            path = Path(config.output_dir, PREDICTIONS_FILE)
            with world.sync_errors(), explaining_write_errors(path.parent):
                if world.is_main:
                    write_predictions(path, replies, name, several_sources, config)
            _report_accuracy(replies, split.names, config.eval.samples)
            _report_metric(metrics, DIVERGENCE, "Divergence from the teacher")
            _report_metric(metrics, "eval/environment_reward", "The environment's reward")
            _report_metric(metrics, "eval/mean_turns", "Turns of an episode")
            log.info(f"The replies are in {path}")
        if setup.data.retained:
            metrics |= models.drift_meter(setup.data.retained, setup.config, world).metrics()
            _report_metric(metrics, DRIFT, f"Drift from {config.student.model}")
    return metrics, path


def _validate_eval_settings(config: Config) -> None:
    """Raise a `UserError` if there is nothing to evaluate on, or if `eval.samples` is set at temperature 0."""
    if not (config.data.eval or config.data.eval_fraction or config.eval.retain):
        raise UserError(
            "There are no held-out rows. Set data.eval or data.eval_fraction, or eval.retain for the drift."
        )
    if config.eval.samples and not config.eval_rollout.temperature:
        raise UserError(
            "eval.samples needs an eval.temperature or a rollout.temperature above 0, or all samples would be the same."
        )


def _with_scored_model(config: Config, model: str | None, initial_role: str | None) -> Config:
    """Return a config in which `model` is the student, and no teacher's weights depend on training.

    A `self` teacher stays the original `student.model`, and a `live` or `ema` teacher becomes `model`. `initial_role`
    is the role of the initial student, which is added to the teachers if the drift is measured.
    """
    student = config.student
    is_other_model = model is not None and model != student.model

    def frozen(teacher: TeacherSettings) -> TeacherSettings:
        """Return a teacher's settings with the weights that it has in this evaluation."""
        if teacher.update_rate:
            return teacher.model_copy(update={"model": "self", "ema_rate": None, "update_every": 1})
        if teacher.model != "self" or not is_other_model:
            return teacher
        original_student = {
            "model": student.model,
            "revision": teacher.revision or teacher.processor.get("revision") or student.revision,
            "processor": student.processor | teacher.processor,
            "chat_template_kwargs": student.chat_template_kwargs | teacher.chat_template_kwargs,
            "quantization": teacher.quantization or student.quantization,
        }
        return teacher.model_copy(update=original_student)

    named_roles = [role_of(name) for name in config.teachers]
    if initial_role:
        named_roles.append(initial_role)
    role_prefix = role_of("")
    changes = {
        "teacher": frozen(config.all_teachers[TEACHER]),
        "teachers": {role.removeprefix(role_prefix): frozen(config.all_teachers[role]) for role in named_roles},
        "student": student.model_copy(update={"model": model, "revision": None}) if is_other_model else student,
    }
    return config.model_copy(update=changes)


def _generate_replies(setup: EvalSetup, models: Models) -> list[GradedReply]:
    """Generate and grade the student's held-out replies, and add their divergences if a teacher can score them."""
    split = setup.split
    example_at = split.without_row_contexts().at_largest_image_budget
    replies = setup.evaluator.replies(
        models.rollout_engine, "student", example_at, len(split), setup.config.eval.samples
    )
    if not setup.data.scoring_teachers:
        return replies
    meter = models.divergence_meter(setup.data.scoring_teachers, setup.config, setup.world)
    return meter.with_divergences(replies, split.at_largest_image_budget)


def _check_rows_are_unseen(folder: Path, held_out: Split, config: Config) -> None:
    """Check that the checkpoint or final model in `folder` was not trained on any of the held-out rows.

    An overlap is a warning if the user named the rows in `data.eval`, and a `UserError` under `data.eval_fraction`. A
    model with no record of its training rows passes.
    """
    checkpoint: Path | None = folder
    if folder.resolve().name.startswith("final"):
        checkpoints = list_checkpoints(folder.resolve().parent / "checkpoints")
        checkpoint = checkpoints[max(checkpoints)] if checkpoints else None
    train_entries = stored_entries(checkpoint).get("data.train")
    if train_entries is None:
        return
    was_trained_on = np.isin(held_out.entries["digest"], train_entries["digest"])
    seen_indices = np.flatnonzero(was_trained_on)
    if not len(seen_indices):
        return
    problem = (
        f"{len(seen_indices)} of the {len(held_out)} held-out example(s) are training rows of {folder}, first "
        f"{held_out.origin(int(seen_indices[0]))}."
    )
    if config.data.eval:  # the user chose these rows
        log.warning(problem)
        return
    raise UserError(
        f"{problem} data.eval_fraction now holds out other rows than it did for that run, since data.train, the "
        "fraction or the seed has changed. Put that back, or name the rows to score as data.eval."
    )


def _report_accuracy(replies: Sequence[GradedReply], sources: Sequence[str], samples: int) -> None:
    """Print the accuracy, overall and by source, and mean@k and pass@k if `samples` further replies were sampled."""
    graded = [reply for reply in replies if reply.score is not None]
    if not graded:
        return
    log.info(f"Accuracy, with its 95% interval: {describe_accuracy(scores_of(graded))}")
    if len(sources) > 1:
        for source in sources:
            source_replies = [reply for reply in graded if reply.source == source]
            if source_replies:
                sampled = "".join(f", {name} {value:.1%}" for name, value in sample_metrics(source_replies).items())
                log.info(f"  {source}: {describe_accuracy(scores_of(source_replies))}{sampled}")
    if not samples:
        return

    mean_score = sample_metrics(graded)[f"mean@{samples}"]
    log.info(f"mean@{samples}: {mean_score:.1%}")
    groups = [reply.samples_correct for reply in graded]
    powers_of_two = {2**power for power in range(samples.bit_length())}
    for k in sorted(powers_of_two | {samples}):
        log.info(f"pass@{k}: {pass_at(k, groups):.1%}")


def _report_metric(metrics: Mapping[str, float], metric: str, title: str) -> None:
    """Print `metric` under `title` if it was measured, and below it the metric's value for each data source."""
    if metric in metrics:
        log.info(f"{title}: {metrics[metric]:.4g}")
    for name, value in metrics.items():
        if name.endswith(f"/{metric}"):
            source = name.removeprefix("source/").removesuffix(f"/{metric}")
            log.info(f"  {source}: {value:.4g}")
