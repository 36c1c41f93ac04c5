"""What a fork may change of its parent run, and what that means for its place in the data and its earlier scores."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opsd.checkpoints import Manifest, RunIdentity
from opsd.config import DEFAULT_STEPS, DIVERGENCE_SETTINGS, Config, build_config
from opsd.errors import UserError
from opsd.identity import InputKind, InputPart, changed_parts
from opsd.plugins import STUDENT
from opsd.reporting import Record
from opsd.resuming.earlier_scores import changed_scoring_settings, without_scores
from opsd.resuming.input_checks import JobInputs
from opsd.resuming.lost_rows import stored_entries
from opsd.resuming.resume_point import ResumePoint
from opsd.resuming.run_settings import (
    FREE_SETTINGS,
    SOURCE_SETTINGS,
    changed_settings,
    changed_weight_settings,
    fork_advice,
)
from opsd.scores import DIVERGENCE, TEACHER_ACCURACY, HeldOutScores, is_evaluation
from opsd.version import VERSION

log = logging.getLogger(__name__)

# These change how a held-out row is encoded for the student. A fork may change them, but a resumed run may not.
_ENCODING_SETTINGS = ("student.processor", "data.media_markers")
_TEACHER_SETTINGS = ("teacher.", "teachers", "data.teacher_column")
_DIVERGENCE_SETTINGS = tuple(f"loss.{name}" for name in DIVERGENCE_SETTINGS)


def validate_fork_settings(manifest: Manifest, config: Config) -> None:
    """Raise a `UserError` if a fork's settings train other weights than its parent's, or leave it no steps to make.

    `manifest` is that of the parent's checkpoint. This needs no rows and no model.
    """
    parent_config = build_config(manifest.run.settings, {})
    changes = changed_weight_settings(parent_config, config)
    if config.student.dtype == manifest.run.dtype:  # which `auto` stood for
        changes.pop("student.dtype", None)
    _reject_other_student(list(changes.values()), config)
    steps = config.train.steps or DEFAULT_STEPS
    if config.train.epochs is None and steps <= manifest.step:
        raise UserError(
            f"train.fork_from goes on after step {manifest.step}, and train.steps is {steps}. It counts the parent's "
            f"steps too, so raise it above {manifest.step}, or fork an earlier checkpoint."
        )


def validate_fork_inputs(job: JobInputs, start: ResumePoint, config: Config) -> None:
    """Raise a `UserError` if a fork has another student than its parent, or may hold out rows that were trained on.

    `train.allow_changed_inputs` permits changes to the student's config and processor files, but not to its weights.
    """
    student_parts = [part for part in _changed_parts(job, start) if part.key.startswith(f"{STUDENT}.")]
    weight_changes = _describe_changes([part for part in student_parts if part.kind is InputKind.WEIGHTS])
    _reject_other_student(weight_changes, config)
    file_changes = _describe_changes([part for part in student_parts if part.kind is InputKind.CONTENT])
    if file_changes and not config.train.allow_changed_inputs:
        lines = _as_indented_lines(file_changes)
        raise UserError(
            f"train.fork_from {config.train.fork_from} was trained with other files of the student:{lines}\n"
            "Put them back, or set --train.allow_changed_inputs true to fork with these regardless."
        )
    if config.data.eval_fraction:
        _reject_trained_rows(job, start, config)


def fork_advice_for_inputs(job: JobInputs, recorded: RunIdentity, config: Config, step: int | None) -> str:
    """Return a line for an error about changed inputs that suggests a fork, or "" if a fork would be rejected too.

    `step` is that of the run's last checkpoint, or None if it has none.
    """
    changed_keys = [part.key for part in changed_parts(recorded.fingerprints, job.parts)]
    has_other_student = any(key.startswith(f"{STUDENT}.") for key in changed_keys)
    has_other_held_out_share = config.data.eval_fraction and "data.eval" in changed_keys
    if has_other_student or has_other_held_out_share:
        return ""
    return fork_advice(build_config(recorded.settings, {}), config, step)


def with_place_in_data(job: JobInputs, start: ResumePoint) -> ResumePoint:
    """Return a fork's `start`, with its place in the data reset to the first row if its rows are not the parent's."""
    assert start.manifest
    if not _has_changed("data.train", job, start):
        return start
    parent_entries = stored_entries(start.checkpoint).get("data.train")
    fork_entries = job.splits["data.train"].entries
    if parent_entries is not None and np.array_equal(parent_entries["digest"], fork_entries["digest"]):
        return start  # the rows are the same: only their sources' weights have changed, or how they are read
    log.warning("The training rows are not the parent's, so the fork starts at their beginning.")
    return replace(start, manifest=start.manifest.model_copy(update={"rows_drawn": 0}))


def accept_fork(job: JobInputs, start: ResumePoint, config: Config) -> ResumePoint:
    """Log what a fork changes, and return its `start` with only those of the parent's scores that stay comparable.

    The result also has the step from which `train.patience` counts.
    """
    assert start.manifest and start.parent
    recorded = start.manifest.run
    parent_config = build_config(recorded.settings, {})
    setting_changes = changed_settings(parent_config, config)
    parts = [part for part in _changed_parts(job, start) if part.kind is not InputKind.DERIVED]
    changes = [*setting_changes.values(), *_describe_changes(parts)]
    summary = "It changes nothing that decides the weights."
    if changes:
        summary = f"It changes this:{_as_indented_lines(changes)}"
    log.info(f"Forking after step {start.step}, from {start.parent.origin.checkpoint}. {summary}")

    if recorded.version != VERSION:
        log.warning(f"{start.version_notice} CHANGELOG.md says where its results differ.")
    if start.manifest.rows_drawn and setting_changes.keys() & {"seed", "data.shuffle"}:
        log.warning("The rows are now in another order, so this epoch may repeat some of them and miss others.")
    _warn_of_trained_rows(job, start)
    history = _comparable_history(job, start, config)

    # A fork that changes nothing keeps its parent's count of patience, unless that would end it at once.
    is_unchanged = not parts and not changed_settings(parent_config, config, [*FREE_SETTINGS, *SOURCE_SETTINGS])
    scores = HeldOutScores.of(history)
    best_step = scores.best_step(scores.by_step) or 0
    counted_from = max(best_step, recorded.patience_from)
    evaluations_without_gain = sum(step > counted_from for step in scores.by_step)
    has_patience_left = config.train.patience is None or evaluations_without_gain < config.train.patience
    patience_from = recorded.patience_from if is_unchanged and has_patience_left else start.step
    return replace(start, history=history, patience_from=patience_from)


def _comparable_history(job: JobInputs, start: ResumePoint, config: Config) -> Sequence[Record]:
    """Return the parent's lines of metrics.jsonl, without the scores that the fork measures in another way.

    A change to the student's evaluation drops all scores. Another teacher drops the teacher's accuracy and the
    divergence, and another definition of the divergence drops only that.
    """
    assert start.manifest and start.parent
    if not any(is_evaluation(line) for line in start.history):
        return start.history
    scored_under = start.parent.scored_under
    parent_config = build_config(start.manifest.run.settings, {})
    settings = changed_settings(parent_config, config)
    parts = changed_parts(scored_under.fingerprints, job.parts)

    causes = [part.change for part in parts if part.decides_scores]
    causes += changed_scoring_settings(scored_under, config, start.history)
    causes += [change for key, change in settings.items() if key.startswith(_ENCODING_SETTINGS)]
    if causes:
        log.warning(f"The fork leaves out its parent's held-out scores, which it measures otherwise: {causes[0]}.")
        return without_scores(start.history)

    # A teacher whose files have only moved is the same, so its parts decide, and not its name.
    known_by_content = {part.key for part in job.parts} & start.manifest.run.fingerprints.keys()
    teacher_causes = [part.change for part in parts if part.key.startswith(_TEACHER_SETTINGS)]
    for key, change in settings.items():
        if key.startswith(_TEACHER_SETTINGS) and key not in known_by_content:
            teacher_causes.append(change)
    loss_causes = [change for key, change in settings.items() if key.startswith(_DIVERGENCE_SETTINGS)]
    history = _without_metric(start.history, TEACHER_ACCURACY, teacher_causes)
    return _without_metric(history, DIVERGENCE, teacher_causes + loss_causes)


def _without_metric(history: Sequence[Record], metric: str, causes: Sequence[str]) -> Sequence[Record]:
    """Remove `metric` and its per-source values from `history` with a warning, unless `causes` is empty.

    `causes` are sentences on why the metric is no longer comparable. An evaluation with no score left is dropped.
    """
    if not causes or not any(metric in line for line in history):
        return history
    log.warning(f"The fork leaves out its parent's {metric}, which it measures otherwise: {causes[0]}.")
    new_history = []
    for line in history:
        new_line = {name: value for name, value in line.items() if not name.endswith(metric)}
        has_lost_all_scores = is_evaluation(line) and not is_evaluation(new_line)
        if not has_lost_all_scores:
            new_history.append(new_line)
    return new_history


def _reject_trained_rows(job: JobInputs, start: ResumePoint, config: Config) -> None:
    """Raise a `UserError` if a fork's `data.eval_fraction` would hold out rows that its parent did not.

    Rows that the parent trained on are always rejected. Rows unknown to it pass under `train.allow_changed_inputs`.
    """
    assert start.manifest
    parent_config = build_config(start.manifest.run.settings, {})
    if parent_config.data.eval_fraction and not _has_changed("data.eval", job, start):
        return
    advice = "Keep the parent's seed, data.train and data.eval_fraction, or give held-out rows in data.eval."
    stored = stored_entries(start.checkpoint)
    if stored:
        held_out = job.splits["data.eval"]
        digests = held_out.entries["digest"]  # [held-out examples]
        trained_indices = np.flatnonzero(np.isin(digests, stored["data.train"]["digest"]))
        if len(trained_indices):
            raise UserError(
                f"data.eval_fraction would hold out {len(trained_indices)} of the training examples of "
                f"{config.train.fork_from}, such as {held_out.origin(int(trained_indices[0]))}. {advice}"
            )
        if np.isin(digests, stored["data.eval"]["digest"]).all():
            return
    # A row that was edited looks new, and so does one that only the parent's own parent had.
    if not config.train.allow_changed_inputs:
        raise UserError(
            f"data.eval_fraction would hold out rows that {config.train.fork_from} did not, so they may have been "
            f"trained on. {advice} If all rows are new to the student, set --train.allow_changed_inputs true."
        )


def _warn_of_trained_rows(job: JobInputs, start: ResumePoint) -> None:
    """Warn of held-out rows that the parent trained on. Those that the fork trains on too get another warning."""
    parent_entries = stored_entries(start.checkpoint).get("data.train")
    if parent_entries is None:
        return
    parent_only_digests = np.setdiff1d(parent_entries["digest"], job.splits["data.train"].entries["digest"])
    held_out = job.splits["data.eval"]
    trained_indices = np.flatnonzero(np.isin(held_out.entries["digest"], parent_only_digests))
    if len(trained_indices):
        log.warning(
            f"{len(trained_indices)} held-out example(s) were training examples of the parent, such as "
            f"{held_out.origin(int(trained_indices[0]))}. Their scores will be too good."
        )


def _reject_other_student(changes: Sequence[str], config: Config) -> None:
    """Raise a `UserError` if there are any `changes`, which say how a fork's student differs from its parent's."""
    if changes:
        parent = config.train.fork_from
        lines = _as_indented_lines(changes)
        raise UserError(
            f"train.fork_from {parent} has weights and an optimizer that belong to another student:{lines}\n"
            f"Put that back to fork it. To start at step 0 from its weights alone, give {parent} as student.model, "
            "in place of train.fork_from."
        )


def _changed_parts(job: JobInputs, start: ResumePoint) -> list[InputPart]:
    """Return the job's inputs whose digests differ from those in the checkpoint that it starts from."""
    assert start.manifest
    return changed_parts(start.manifest.run.fingerprints, job.parts)


def _has_changed(key: str, job: JobInputs, start: ResumePoint) -> bool:
    """Return whether the input with `key`, such as `data.train`, differs from that of the starting checkpoint."""
    return any(part.key == key for part in _changed_parts(job, start))


def _describe_changes(parts: Sequence[InputPart]) -> list[str]:
    """Return the sentences that tell the user of these changed inputs, without repeats."""
    return list(dict.fromkeys(part.change for part in parts))


def _as_indented_lines(changes: Sequence[str]) -> str:
    """Format sentences for the end of a message, each on a new, indented line."""
    return "".join(f"\n  {change}" for change in changes)
