"""The run folder's tensorboard/, which has an event file that mirrors metrics.jsonl."""

import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from opsd.config import Config
from opsd.errors import UserError
from opsd.reporting.records import Record

TENSORBOARD_FOLDER = "tensorboard"
_SUFFIX = ".opsd"  # distinguishes these files from those that a user's callback writes beside them


def require_tensorboard(config: Config) -> None:
    """Raise a `UserError` if a run asks for TensorBoard and the package is not installed."""
    if config.logging.tensorboard and find_spec("tensorboard") is None:
        raise UserError("logging.tensorboard needs the package tensorboard. Run `pip install tensorboard`.")


class EventFile:
    """One job's TensorBoard event file, which starts with the metrics of the run's earlier jobs.

    Those jobs' files are emptied, since they may hold steps and scores that a resumed run has discarded. The file is
    open only during a write, so a kill loses no buffer and there is nothing to close.
    """

    def __init__(self, run_folder: Path, history: Sequence[Record]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        folder = run_folder / TENSORBOARD_FOLDER
        folder.mkdir(exist_ok=True)
        for earlier_file in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier_file.write_bytes(b"")  # if it were deleted, a running TensorBoard would never go on to the next
        self._path = folder / f"events.out.tfevents.{time.time():.6f}{_SUFFIX}"

        # metrics.jsonl has durations and no clock times, so the earlier steps are laid out to end now.
        wall_time = time.time() - sum(_duration(line) for line in history)
        events = [
            Event(wall_time=wall_time, file_version="brain.Event:2"),
            # On this, a TensorBoard that is already running forgets what it read from the earlier files.
            Event(wall_time=wall_time, step=0, session_log=SessionLog(status=SessionLog.START)),
        ]
        for line in history:
            wall_time += _duration(line)
            events.append(_scalar_event(line, wall_time))
        self._append(events)

    def add(self, line: Record) -> None:
        """Append the metrics of one line of metrics.jsonl, stamped with the current time."""
        self._append([_scalar_event(line, time.time())])

    def _append(self, events: Iterable[Any]) -> None:
        """Append `Event` protobufs to the file, in TensorBoard's record format."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())


def _duration(line: Record) -> float:
    """Return how long the step or the evaluation on a line of metrics.jsonl took."""
    return line.get("time/step", 0) + line.get("time/eval", 0)


def _scalar_event(line: Record, wall_time: float) -> Any:
    """Convert a line of metrics.jsonl to a TensorBoard event with a scalar for each metric."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    values = [Summary.Value(tag=name, simple_value=value) for name, value in line.items() if name != "step"]
    return Event(wall_time=wall_time, step=line["step"], summary=Summary(value=values))
