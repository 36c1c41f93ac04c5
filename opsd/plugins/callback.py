"""The base class of a user's callback, and the event that its hooks receive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOOKS = ("on_step_end", "on_evaluate", "on_save", "on_train_end")


@dataclass
class Event:
    """The argument of every `Callback` hook. A field that does not apply to the hook keeps its default."""

    step: int
    """The number of the last completed step, which is 0 before training."""
    steps: int
    """The total number of steps in the run."""
    output_dir: Path
    """The run folder."""
    metrics: dict[str, float] = field(default_factory=dict)
    """In `on_step_end` and `on_evaluate`, the metrics, by name. Numbers that a hook adds are logged with them."""
    rollouts: Sequence[Mapping[str, Any]] = ()
    """In `on_step_end`, the step's samples, as the lines of `rollouts.jsonl`."""
    explanation: dict[str, Any] | None = None
    """In `on_step_end`, the content of the step's file in `samples/`, or `None` if the step has no such file."""
    verdicts: Sequence[Mapping[str, Any]] = ()
    """In `on_evaluate`, the held-out questions and their replies, as the lines of the file in `verdicts/`.

    The verdict of a row without a gold answer has no `correct` or `score`.
    """
    checkpoint: Path | None = None
    """In `on_save`, the folder of the new checkpoint."""
    finished: bool = False
    """In `on_train_end`, whether `final/` was written. It is false if the job failed or was stopped."""
    should_stop: bool = False
    """Set this to true to end the run after this step, as if it were the last."""


class Callback:
    """The base class for code that runs between training steps.

    Override the hooks that you need, and name the class in the setting `callbacks`. A plain function there stands for
    `on_step_end`. Hooks run on the main rank while the other ranks wait. They run before the built-in loggers, which
    write to the run folder, W&B and the console.

    Example::

        class StopAtLowLoss(opsd.Callback):
            def on_step_end(self, event: opsd.Event):
                event.should_stop = event.metrics["loss"] < 0.01

        opsd.train("opsd.yaml", callbacks=[StopAtLowLoss()])
    """

    def on_step_end(self, event: Event) -> None:
        """Handle the end of a training step.

        Args:
            event: Has the step's `metrics`, `rollouts` and `explanation`.
        """

    def on_evaluate(self, event: Event) -> None:
        """Handle the end of an evaluation.

        Args:
            event: Has the evaluation's `metrics` and `verdicts`.
        """

    def on_save(self, event: Event) -> None:
        """Handle a checkpoint that has just been written.

        Args:
            event: Has the folder in `checkpoint`.
        """

    def on_train_end(self, event: Event) -> None:
        """Handle the end of the job, whether it finished, failed or was stopped.

        Args:
            event: Has `finished`, which is true if the final model was written.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state that checkpoints should keep. opsd calls this method after each hook.

        Returns:
            A dictionary of numbers, strings, tensors, lists and dictionaries.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the callback's state when a run resumes, before the job's first hook.

        The hooks that ran after the checkpoint was written are then repeated, from its `on_save` on.

        Args:
            state: What `state_dict` had last returned when the checkpoint was written.
        """
