"""The decision whether a job may resume a run whose inputs have changed, and the warnings if it does."""

import logging
from dataclasses import replace
from pathlib import Path

from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError
from opsd.identity import InputKind, changed_parts, read_identity
from opsd.resuming.earlier_scores import changed_scoring_settings, without_scores
from opsd.resuming.fork_checks import accept_fork, fork_advice_for_inputs, validate_fork_inputs
from opsd.resuming.input_checks import JobInputs
from opsd.resuming.resume_point import ResumePoint
from opsd.scores import is_evaluation
from opsd.version import VERSION

log = logging.getLogger(__name__)


def reject_changed_inputs(job: JobInputs, start: ResumePoint, config: Config, world: World) -> None:
    """Raise a `UserError` if the job's inputs differ from those of its checkpoint in a way that forbids resuming.

    Other model weights always do. Other rows, media, model files or evaluation settings do unless
    `train.allow_changed_inputs` is set. A new fork has rules of its own. Every rank must call it.
    """
    if start.manifest is None:
        return
    if start.parent:
        validate_fork_inputs(job, start, config)
        return
    weight_changes = job.changes(InputKind.WEIGHTS)
    changes = list(weight_changes)
    if not config.train.allow_changed_inputs:
        changes += job.changes(InputKind.CONTENT)
        scored_under = world.run_on_main(lambda: read_identity(Path(config.output_dir))) or start.manifest.run
        changes += changed_scoring_settings(scored_under, config, start.history)
    if not changes:
        return

    lines = "".join(f"\n  {change}" for change in changes)
    advice = "Put them back to go on with that run, or choose another --output_dir."
    if not weight_changes:
        advice += " To go on with these regardless, set --train.allow_changed_inputs true."
    if start.manifest.run.version != VERSION:
        advice += f" {start.version_notice} It may read the same files otherwise: see CHANGELOG.md."
    advice += fork_advice_for_inputs(job, start.manifest.run, config, start.step)
    raise UserError(f"output_dir {config.output_dir} holds a run of other inputs:{lines}\n{advice}")


def accept_inputs(job: JobInputs, start: ResumePoint, config: Config, world: World) -> ResumePoint:
    """Warn of the changed inputs that the run resumes with, and return `start` without any scores that they outdate.

    Every rank must call it, after `reject_changed_inputs`.
    """
    if start.manifest is None:
        return start
    if start.parent:
        return accept_fork(job, start, config)
    if start.manifest.run.version != VERSION:
        log.warning(f"{start.version_notice} CHANGELOG.md says where its results differ.")
    for change in job.changes(InputKind.CODE):
        sentence = change[0].upper() + change[1:]
        log.warning(
            f"{sentence} since step {start.step} was saved. The run goes on with the new code, so its results may "
            "differ from those it would have had."
        )
    for change in job.changes(InputKind.CONTENT):
        log.warning(f"{change}. The run goes on, since train.allow_changed_inputs is set.")

    if not any(is_evaluation(line) for line in start.history):
        return start
    # The last job may have evaluated without saving, so its record counts, and not the checkpoint's.
    scored_under = world.run_on_main(lambda: read_identity(Path(config.output_dir))) or start.manifest.run
    causes = [part.change for part in changed_parts(scored_under.fingerprints, job.parts) if part.decides_scores]
    causes += changed_scoring_settings(scored_under, config, start.history)
    if not causes:
        return start
    log.warning(f"The held-out scores so far cannot be compared with later ones: {causes[0]}.")
    return replace(start, history=without_scores(start.history), has_outdated_scores=True)
