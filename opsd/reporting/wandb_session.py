"""W&B's process-wide state, which a caller of `opsd.train` may be using too."""

import logging
import os
import sys
from contextlib import suppress
from typing import Any


class WandbSession:
    """A scope in which opsd starts its W&B run beside any of the caller's, and then restores the process's state."""

    def __init__(self) -> None:
        # W&B sets this variable when it starts its service, and clears it when the service ends.
        self._is_service_shared = "WANDB_SERVICE" in os.environ
        self._exit = sys.exit
        self._excepthook = sys.excepthook
        self._raises_logging_errors = logging.raiseExceptions
        self._run: Any = None
        self._has_tried_to_start = False
        logging.raiseExceptions = False  # or each failed write to W&B's debug log would print a traceback

    def callers_run(self, run_id: str) -> Any:
        """Return the caller's open run if it has this id, as in a sweep, and otherwise None.

        Two open runs cannot share an id, so such a run has to be joined rather than started.
        """
        import wandb

        return wandb.run if wandb.run is not None and wandb.run.id == run_id else None

    def start(self, run_id: str, **options: Any) -> Any:
        """Start a run with `wandb.init`, beside any open run of the caller's. It may be retried after a failure."""
        import wandb

        # After a failed attempt to go online, W&B's service says that the id is in use for as long as it lives.
        if self._has_tried_to_start and self._is_service_shared:
            run_id = f"{run_id}-offline"
        elif self._has_tried_to_start:
            wandb.teardown()
        self._has_tried_to_start = True
        # Where the caller has no run, this one becomes `wandb.run`, so that a plug-in can call `wandb.log`.
        has_open_run = self._is_service_shared and wandb.setup().most_recent_active_run is not None
        self._run = wandb.init(id=run_id, reinit="create_new" if has_open_run else "default", **options)
        return self._run

    def close(self, failed: bool) -> None:
        """Finish the run that was started here, and end W&B's service unless the caller had started that."""
        try:
            if self._run is not None:
                self._run.finish(exit_code=int(failed))
            if not self._is_service_shared:
                self._end_service()
        finally:
            logging.raiseExceptions = self._raises_logging_errors

    def _end_service(self) -> None:
        """Shut down W&B's service and restore the exit hooks that it replaced, unless a plug-in has a run open.

        While the service lives, W&B ignores changes to its environment variables, which a later run may need.
        """
        import wandb

        if "WANDB_SERVICE" in os.environ and wandb.setup().most_recent_active_run is not None:
            return  # a plug-in has opened a run of its own
        sys.exit = self._exit
        sys.excepthook = self._excepthook
        with suppress(SystemExit):  # W&B exits with its service's status, and a signal to the job ends that too
            wandb.teardown()
