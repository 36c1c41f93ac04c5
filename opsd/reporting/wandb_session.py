"""W&B's state in this process, which a caller of `opsd.train` may be using too."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any


class WandbSession:
    """Starts runs beside the caller's, and on closing leaves the process as it was found."""

    def __init__(self) -> None:
        # W&B sets this variable when it starts its service, and clears it when the service ends.
        self._is_shared = "WANDB_SERVICE" in os.environ
        self._exit = sys.exit
        self._excepthook = sys.excepthook
        self._raises_logging_errors = logging.raiseExceptions
        self._run: Any = None
        self._has_tried = False
        logging.raiseExceptions = False  # or each line that W&B's debug log cannot take prints a traceback

    def callers_run(self, run_id: str) -> Any:
        """Return the caller's open run if it has this id, as it does in a sweep. Two open runs cannot share one."""
        import wandb

        return wandb.run if wandb.run is not None and wandb.run.id == run_id else None

    def start(self, run_id: str, **options: Any) -> Any:
        import wandb

        # After a failed attempt to go online, W&B's service says that the id is in use for as long as it lives.
        if self._has_tried and self._is_shared:
            run_id = f"{run_id}-offline"
        elif self._has_tried:
            wandb.teardown()
        self._has_tried = True
        # Where the caller has no run, this one becomes `wandb.run`, so that a plug-in can call `wandb.log`.
        has_open_run = self._is_shared and wandb.setup().most_recent_active_run is not None
        self._run = wandb.init(id=run_id, reinit="create_new" if has_open_run else "default", **options)
        return self._run

    def close(self, failed: bool) -> None:
        """Finish the run that was started here, and end W&B's service unless someone else uses it."""
        try:
            if self._run is not None:
                self._run.finish(exit_code=int(failed))
            if not self._is_shared:
                self._end_service()
        finally:
            logging.raiseExceptions = self._raises_logging_errors

    def _end_service(self) -> None:
        """While the service lives, W&B ignores changes to its environment variables."""
        import wandb

        if "WANDB_SERVICE" in os.environ and wandb.setup().most_recent_active_run is not None:
            return  # a plug-in has opened a run of its own
        sys.exit = self._exit
        sys.excepthook = self._excepthook
        with suppress(SystemExit):  # W&B exits with its service's status, and a signal to the job ends that too
            wandb.teardown()
