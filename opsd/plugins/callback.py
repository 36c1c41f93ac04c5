"""What happens after a step, an evaluation or a save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOOKS = ("on_step_end", "on_evaluate", "on_save", "on_train_end")


@dataclass
class Event:
    """What a callback is told."""

    step: int
    """The last step that is complete."""
    steps: int
    """The run's length."""
    output_dir: Path
    metrics: dict[str, float] = field(default_factory=dict)
    """Of the step or the evaluation. Numbers that a callback adds are logged with them."""
    rollouts: Sequence[Mapping[str, Any]] = ()
    """After a step: its samples, as the lines of rollouts.jsonl."""
    explanation: dict[str, Any] | None = None
    """After a step that the report explains: its file in samples/."""
    verdicts: Sequence[Mapping[str, Any]] = ()
    """After an evaluation: its questions and replies, as the lines of its file in verdicts/."""
    checkpoint: Path | None = None
    """After a save: the checkpoint's folder."""
    finished: bool = False
    """At the end: whether final/ was written. It was not if the job failed or was stopped."""
    should_stop: bool = False
    """Set it to end the run after this step, as if it were the last."""


class Callback:
    """Override the hooks that you need. They run on the main rank, while the others wait."""

    def on_step_end(self, event: Event) -> None: ...

    def on_evaluate(self, event: Event) -> None: ...

    def on_save(self, event: Event) -> None: ...

    def on_train_end(self, event: Event) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Kept in checkpoints. It may hold numbers, text, tensors, lists and dictionaries."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before the first hook of a job that resumes."""
