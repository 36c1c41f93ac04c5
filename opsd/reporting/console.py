"""What a run prints. Only the main rank prints, unless a message has `any_rank`: what one rank alone can notice."""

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

_PLAIN_LINE_SECONDS = 10


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks up sys.stdout each time: the bar redirects it, so that messages land above the bar.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + as_plain_text(hide_url_credentials(record.getMessage())), file=sys.stdout, flush=True)


def set_up_messages(is_main: bool) -> None:
    import transformers

    logger = logging.getLogger("opsd")
    printer = _Printer()
    printer.addFilter(lambda record: is_main or hasattr(record, "any_rank"))
    logger.handlers = [printer]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # What its load reports would say is checked and reported in our own words.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@contextmanager
def restoring_messages() -> Iterator[None]:
    """Undo `set_up_messages` at the end, for a caller whose process goes on."""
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
    """A live bar on a terminal. In a job's log file, a plain line every few seconds."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        # Early steps are slow while the tower cache fills, so the estimate follows recent ones.
        self._recent_seconds: deque[float] = deque(maxlen=10)
        self._last_line = -float("inf")
        console = Console()
        columns = BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=console) if console.is_terminal else None
        if self._bar is not None:
            self._task = self._bar.add_task("", total=steps)

    def update(self, step: int, metrics: Mapping[str, float]) -> None:
        self._recent_seconds.append(metrics["time/step"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - step)))
        text = f"loss {metrics['loss']:.4f}  "
        if "kl/forward" in metrics:
            text += f"KL fwd {metrics['kl/forward']:.4f} rev {metrics['kl/reverse']:.4f}  "
        reward = metrics.get("reward/total", metrics.get("reward/environment"))
        if reward is not None:
            text += f"reward {reward:.3f}  "
        if "episode/mean_turns" in metrics:
            text += f"{metrics['episode/mean_turns']:.1f} turns  "
        text += f"{left} left"
        if self._bar is not None:
            self._bar.start()
            self._bar.update(self._task, completed=step, description=text)
        elif step == self._steps or time.monotonic() - self._last_line >= _PLAIN_LINE_SECONDS:
            self._last_line = time.monotonic()
            print(f"step {step}/{self._steps}  {text}", flush=True)
        if step == self._steps:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
