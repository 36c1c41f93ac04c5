"""Restoration of the objectives that are torch modules, from a checkpoint or from a finished run."""

import logging
from pathlib import Path

from opsd.checkpoints import OBJECTIVES_FILE, SavedModule, changed_modules, read_final_modules, read_saved_modules
from opsd.config import Config, build_config
from opsd.errors import UserError
from opsd.objectives import ObjectiveModules
from opsd.resuming.resume_point import ResumePoint
from opsd.resuming.run_settings import fork_advice

log = logging.getLogger(__name__)


def modules_to_restore(modules: ObjectiveModules, start: ResumePoint, config: Config) -> dict[str, SavedModule]:
    """Return the saved state to load into each objective's module, from the checkpoint that the job starts at.

    If a module's parameters have other names or shapes than the saved ones, a resumed run raises a `UserError`. A fork
    warns, and that module starts from its initial values.
    """
    if start.checkpoint is None or start.manifest is None:
        return {}
    saved = read_saved_modules(start.checkpoint)
    changes = changed_modules(saved, modules)
    if changes and not start.parent:
        lines = "".join(f"\n  {change}" for change in changes.values())
        advice = fork_advice(build_config(start.manifest.run.settings, {}), config, start.step)
        raise UserError(
            f"output_dir {config.output_dir} holds a run whose objectives had other parameters:{lines}\n"
            f"Put them back to go on with that run, or choose another --output_dir.{advice}"
        )
    for change in changes.values():
        sentence = change[0].upper() + change[1:]
        log.warning(f"{sentence}, so the fork takes nothing of it from its parent.")
    return {objective: module for objective, module in saved.items() if objective not in changes}


def load_final_values(modules: ObjectiveModules, config: Config) -> None:
    """Load a finished run's final values into the objective modules that were passed to `opsd.train` as objects.

    If the values do not fit one of them, a `UserError` is raised before any is changed.
    """
    passed_modules = {objective: entry for objective, entry in modules.by_objective.items() if entry.is_given}
    if not passed_modules:
        return
    folder = Path(config.output_dir)
    final = read_final_modules(folder, passed_modules)
    for objective, entry in passed_modules.items():
        if difference := final[objective].difference_from(entry):
            raise UserError(
                f"output_dir {folder} holds a finished run, but its {OBJECTIVES_FILE} is missing or does not fit: "
                f"the objective {objective} {difference}. Choose another --output_dir to train this one."
            )
    for objective, entry in passed_modules.items():
        final[objective].load_into(entry)
