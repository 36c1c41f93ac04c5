"""Console output: log messages and the progress bar.

Only the main rank prints, unless a log record has the attribute `any_rank`, which marks something that a single rank
may be alone in noticing.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from opsd.config import hide_url_credentials
from opsd.errors import as_plain_text

_PLAIN_LINE_SECONDS = 10  # the least time between two progress lines in a log file


class _Printer(logging.Handler):
    """A logging handler that prints plain messages to standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a record without credentials or control characters, prefixed if it is a warning."""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        message = as_plain_text(hide_url_credentials(record.getMessage()))
        # `sys.stdout` is looked up each time, since the progress bar redirects it to keep messages above the bar.
        print(prefix + message, file=sys.stdout, flush=True)


def set_up_console_logging(is_main: bool) -> None:
    """Send opsd's log messages to the console, and silence transformers' own warnings and progress bars.

    On a rank that is not the main one, only records with the attribute `any_rank` are printed.
    """
    import transformers

    logger = logging.getLogger("opsd")
    printer = _Printer()
    printer.addFilter(lambda record: is_main or hasattr(record, "any_rank"))
    logger.handlers = [printer]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # opsd checks for itself what transformers would report on loading a model, and prints its own messages.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextmanager
def restore_logging_on_exit() -> Iterator[None]:
    """Undo on exit what `set_up_console_logging` changes, for a caller whose process continues."""
    import transformers

    logger = logging.getLogger("opsd")
    handlers = list(logger.handlers)
    level = logger.level
    propagates = logger.propagate
    verbosity = transformers.logging.get_verbosity()
    shows_bars = transformers.logging.is_progress_bar_enabled()
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagates
        transformers.logging.set_verbosity(verbosity)
        if shows_bars:
            transformers.logging.enable_progress_bar()


class ProgressBar:
    """The progress of training: a live bar on a terminal, or a plain line every few seconds in a log file."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        # Early steps are slow while the vision tower's cache fills, so the time left is estimated from recent steps.
        self._recent_seconds: deque[float] = deque(maxlen=10)
        self._last_line_time = -float("inf")
        console = Console()
        columns = [BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")]
        self._bar = Progress(*columns, console=console) if console.is_terminal else None
        if self._bar is not None:
            self._task = self._bar.add_task("", total=steps)

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show a finished step with its main metrics and the estimated time left. The last step closes the bar."""
        self._recent_seconds.append(metrics["time/step"])
        seconds_left = fmean(self._recent_seconds) * (self._steps - step)
        time_left = timedelta(seconds=round(seconds_left))
        text = f"loss {metrics['loss']:.4f}  "
        if "kl/forward" in metrics:
            text += f"KL fwd {metrics['kl/forward']:.4f} rev {metrics['kl/reverse']:.4f}  "
        reward = metrics.get("reward/total", metrics.get("reward/environment"))
        if reward is not None:
            text += f"reward {reward:.3f}  "
        if "episode/mean_turns" in metrics:
            text += f"{metrics['episode/mean_turns']:.1f} turns  "
        text += f"{time_left} left"
        if self._bar is not None:
            self._bar.start()
            self._bar.update(self._task, completed=step, description=text)
        elif step == self._steps or time.monotonic() - self._last_line_time >= _PLAIN_LINE_SECONDS:
            self._last_line_time = time.monotonic()
            print(f"step {step}/{self._steps}  {text}", flush=True)
        if step == self._steps:
            self.close()

    def close(self) -> None:
        """Stop the live bar, if there is one, which also ends its redirection of standard output."""
        if self._bar is not None:
            self._bar.stop()
