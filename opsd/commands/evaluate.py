"""`opsd eval`: scores anything that holds a model on the held-out rows, and measures its drift."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opsd.atomic_io import writing_to
from opsd.checkpoints import list_checkpoints
from opsd.commands.eval_setup import EvalSetup, eval_setup, with_one_objective
from opsd.config import Config, TeacherSettings
from opsd.distributed import World, join_world, leave_world
from opsd.errors import UserError
from opsd.evaluation import Reply, pass_at, reply_metrics, sample_metrics, scores_of, student_metrics, write_predictions
from opsd.plugins import TEACHER, role_of
from opsd.preprocessing import Split, initial_student_role
from opsd.reporting import PREDICTIONS_FILE, describe_accuracy
from opsd.resuming import stored_entries
from opsd.scores import DIVERGENCE, DRIFT
from opsd.step import Models

log = logging.getLogger(__name__)


def evaluate(config: Config, checkpoint: str | None) -> None:
    score_model(config, checkpoint, join_world())
    leave_world()


def score_model(config: Config, model: str | None, world: World) -> tuple[dict[str, float], Path | None]:
    """Score `model`, or else `student.model`. Return the metrics, and the file of any held-out replies."""
    _require_work(config)
    initial_role = initial_student_role(config) if config.eval.retain else None
    scored = _with_scored_model(config, model, initial_role)
    if not config.data.eval_fraction:  # a share of data.train must be chosen among the rows that training would accept
        scored = with_one_objective(scored, "sft")
    with eval_setup(scored, world, loads_all_teachers=False, initial_role=initial_role) as setup:
        split = setup.split
        name = setup.student.source
        world.run_on_main(lambda: _check_rows_are_unseen(Path(name).expanduser(), split, config))
        models = setup.load_models()
        metrics: dict[str, float] = {}
        path = None
        if len(split):
            log.info(f"Scoring {name} on {len(split)} examples, on {world.size} rank(s).")
            replies = _answer(setup, models)
            several_sources = len(split.names) > 1
            metrics |= reply_metrics(replies, student_metrics, several_sources)
            path = Path(config.output_dir, PREDICTIONS_FILE)
            with world.sync_errors(), writing_to(path.parent):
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


def _require_work(config: Config) -> None:
    if not (config.data.eval or config.data.eval_fraction or config.eval.retain):
        raise UserError(
            "There are no held-out rows. Set data.eval or data.eval_fraction, or eval.retain for the drift."
        )
    if config.eval.samples and not config.eval_rollout.temperature:
        raise UserError(
            "eval.samples needs an eval.temperature or a rollout.temperature above 0, or all samples would be the same."
        )


def _with_scored_model(config: Config, model: str | None, initial_role: str | None) -> Config:
    """Make `model` the student. A `self` teacher stays `student.model`, and a `live` or `ema` one becomes `model`."""
    student = config.student
    is_other_model = model is not None and model != student.model

    def fixed(teacher: TeacherSettings) -> TeacherSettings:
        if teacher.update_rate:
            return teacher.model_copy(update={"model": "self", "ema_rate": None, "update_every": 1})
        if teacher.model != "self" or not is_other_model:
            return teacher
        initial = {
            "model": student.model,
            "revision": teacher.revision or teacher.processor.get("revision") or student.revision,
            "processor": student.processor | teacher.processor,
            "chat_template_kwargs": student.chat_template_kwargs | teacher.chat_template_kwargs,
            "quantization": teacher.quantization or student.quantization,
        }
        return teacher.model_copy(update=initial)

    named_roles = [*map(role_of, config.teachers), *filter(None, [initial_role])]
    changes = {
        "teacher": fixed(config.all_teachers[TEACHER]),
        "teachers": {role.removeprefix(role_of("")): fixed(config.all_teachers[role]) for role in named_roles},
        "student": student.model_copy(update={"model": model, "revision": None}) if is_other_model else student,
    }
    return config.model_copy(update=changes)


def _answer(setup: EvalSetup, models: Models) -> list[Reply]:
    """Return the student's graded replies, with their divergences if a teacher is there to score them."""
    split = setup.split
    example_at = split.without_row_contexts().at_sharpest
    replies = setup.evaluator.replies(
        models.rollout_engine, "student", example_at, len(split), setup.config.eval.samples
    )
    if not setup.data.scoring_teachers:
        return replies
    meter = models.divergence_meter(setup.data.scoring_teachers, setup.config, setup.world)
    return meter.with_divergences(replies, split.at_sharpest)


def _check_rows_are_unseen(folder: Path, held_out: Split, config: Config) -> None:
    """Look for held-out rows among those that a run's checkpoint or final model was trained on."""
    checkpoint: Path | None = folder
    if folder.resolve().name.startswith("final"):
        saved = list_checkpoints(folder.resolve().parent / "checkpoints")
        checkpoint = saved[max(saved)] if saved else None
    trained = stored_entries(checkpoint).get("data.train")
    if trained is None:
        return
    seen = np.flatnonzero(np.isin(held_out.entries["digest"], trained["digest"]))
    if not len(seen):
        return
    problem = (
        f"{len(seen)} of the {len(held_out)} held-out example(s) are training rows of {folder}, first "
        f"{held_out.origin(int(seen[0]))}."
    )
    if config.data.eval:  # the user chose these rows
        log.warning(problem)
        return
    raise UserError(
        f"{problem} data.eval_fraction now holds out other rows than it did for that run, since data.train, the "
        "fraction or the seed has changed. Put that back, or name the rows to score as data.eval."
    )


def _report_accuracy(replies: Sequence[Reply], sources: Sequence[str], samples: int) -> None:
    graded = [reply for reply in replies if reply.score is not None]
    if not graded:
        return
    log.info(f"Accuracy, with its 95% interval: {describe_accuracy(scores_of(graded))}")
    for source in sources if len(sources) > 1 else ():
        if of_source := [reply for reply in graded if reply.source == source]:
            sampled = "".join(f", {name} {value:.1%}" for name, value in sample_metrics(of_source).items())
            log.info(f"  {source}: {describe_accuracy(scores_of(of_source))}{sampled}")
    if samples:
        log.info(f"mean@{samples}: {sample_metrics(graded)[f'mean@{samples}']:.1%}")
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))} - {0}):
        log.info(f"pass@{k}: {pass_at(k, [reply.samples_correct for reply in graded]):.1%}")


def _report_metric(metrics: Mapping[str, float], metric: str, title: str) -> None:
    """Print a mean, if it was measured, and below it that of each source."""
    if metric in metrics:
        log.info(f"{title}: {metrics[metric]:.4g}")
    for name, value in metrics.items():
        if name.endswith(f"/{metric}"):
            log.info(f"  {name.removeprefix('source/').removesuffix(f'/{metric}')}: {value:.4g}")
