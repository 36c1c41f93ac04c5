"""The check that a finished run's result is the one that the current inputs would give."""

import logging
from pathlib import Path

from opsd.checkpoints import OBJECTIVES_FILE, list_checkpoints
from opsd.config import Config
from opsd.distributed import World
from opsd.errors import UserError
from opsd.identity import InputKind, read_identity
from opsd.preprocessing import Inputs, open_inputs, scratch_charts
from opsd.reporting import read_metrics
from opsd.resuming.earlier_scores import changed_scoring_settings
from opsd.resuming.fork_checks import fork_advice_for_inputs
from opsd.resuming.input_checks import JobInputs, with_pinned_revisions
from opsd.resuming.objective_modules import load_final_values

log = logging.getLogger(__name__)


def require_same_inputs(config: Config, world: World) -> None:
    """Raise a `UserError` if a finished run's rows, media, models, code or evaluation settings have changed since.

    Every rank must call it, and no model's weights load. An objective module that was passed as an object receives the
    values that the run has trained.
    """
    folder = Path(config.output_dir)
    recorded = world.run_on_main(lambda: read_identity(folder))
    if recorded is None:
        log.warning(f"{folder} has no record of its inputs, so they may have changed since it finished.")
        if (folder / OBJECTIVES_FILE).exists():
            with scratch_charts(folder, world) as charts:
                _load_objective_modules(open_inputs(config, world, charts), config, world)
        return

    checkpoints = world.run_on_main(lambda: list_checkpoints(folder / "checkpoints"))
    last_checkpoint = checkpoints[max(checkpoints)] if checkpoints else None
    with scratch_charts(folder, world) as charts:
        inputs = open_inputs(with_pinned_revisions(config, recorded), world, charts)
        job = JobInputs(inputs, [], config, world, recorded, last_checkpoint)
        job.add_model_files()

    changes = job.changes(InputKind.WEIGHTS, InputKind.CONTENT, InputKind.CODE)
    history = world.run_on_main(lambda: read_metrics(folder))
    changes += changed_scoring_settings(recorded, config, history)
    if changes:
        lines = "".join(f"\n  {change}" for change in changes)
        advice = fork_advice_for_inputs(job, recorded, config, max(checkpoints, default=None))
        raise UserError(
            f"output_dir {folder} holds a finished run of other inputs:{lines}\n"
            "Choose another --output_dir to train on these. `opsd eval --checkpoint` scores the finished model anew."
            f"{advice}"
        )
    _load_objective_modules(inputs, config, world)


def _load_objective_modules(inputs: Inputs, config: Config, world: World) -> None:
    """Load a finished run's final values into the objective modules that were passed as objects, on every rank."""
    with world.sync_errors():
        load_final_values(inputs.method.modules, config)
