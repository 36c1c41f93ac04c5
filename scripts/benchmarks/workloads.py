"""The work that a step does, and all that a measurement of it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from scripts.benchmarks.processes import Workers
from scripts.benchmarks.rows import write_charts

T = TypeVar("T")

USERS_JSD = "examples.jsd:jsd"
WARM_UP_STEPS = 1


class Profiling(Enum):
    NONE = auto()
    WITHOUT_SWITCHES = auto()
    WHOLE = auto()


@dataclass(frozen=True)
class TrlSetup:
    """How TRL takes a step's samples. Its micro-batches are small enough that it needs no activation checkpointing."""

    micro_batches: int = 1
    parts: int = 1  # where its cache would not hold all samples, one part is timed and counts so many times
    most_steps: int | None = None  # that are timed


@dataclass(frozen=True)
class Targets:
    """What opsd aims for. In the full workloads, that is on an H100."""

    speedup: float | None = None  # over TRL
    flops_share: float | None = None  # of the student's pass
    bandwidth_share: float | None = None  # of decoding


@dataclass(frozen=True)
class Workload:
    prompts: int = 1
    samples: int = 8
    new_tokens: int = 32
    stops_early: bool = False
    dtype: str = "float32"
    rows: Callable[[Path, int], str] = write_charts
    tool: str | None = None  # as module:function. It makes each sample an episode
    script: Callable[[str, int], Sequence[str]] | None = None  # the turns that are forced on both trainers
    processor: Mapping[str, Any] = field(default_factory=dict)
    steps: int = 3  # that are timed
    warm_up_tokens: int | None = None  # shortens the completions of the step that is not, in both trainers
    trl: TrlSetup = field(default_factory=TrlSetup)
    targets: Targets = field(default_factory=Targets)
    student: str = ""  # known once the checkpoints are written
    teacher: str = ""
    overrides: Mapping[str, Any] = field(default_factory=dict)  # opsd's settings from the command line

    @property
    def least_tokens(self) -> int:
        return 0 if self.stops_early else self.new_tokens

    def write_rows(self, folder: Path) -> str:
        """Write rows for one step more than is taken, since a run's last step does extra work for the report."""
        return self.rows(folder, (WARM_UP_STEPS + self.steps + 1) * self.prompts)

    def settings(self, folder: Path, rows: str) -> dict[str, Any]:
        """Return opsd's settings. Its defaults apply to the rest, and so to all that bounds memory."""
        # Episodes are compared with TRL's step by step, so both take the rows in the file's order.
        episodes = {"rollout.tools": [self.tool], "data.shuffle": False} if self.tool else {}
        return {
            "output_dir": str(folder),
            "student.model": self.student,
            "student.dtype": self.dtype,
            "student.processor": dict(self.processor),
            "teacher.model": "self" if self.teacher == self.student else self.teacher,
            "data.train": rows,
            "rollout.samples_per_prompt": self.samples,
            "rollout.min_new_tokens": self.least_tokens,
            "rollout.max_new_tokens": self.new_tokens,
            "train.prompts_per_step": self.prompts,
            "train.epochs": 1,
            "train.save_every": 0,
            "logging.wandb": "disabled",
            **episodes,
            **self.overrides,
        }


@dataclass(frozen=True)
class Job:
    """One named benchmark of one invocation."""

    workload: Workload
    folder: Path
    workers: Workers
    profiling: Profiling = Profiling.NONE
    with_trl: bool = True

    def apart(self, task: Callable[..., T], *arguments: Any) -> T:
        """Run the task in a new process."""
        return self.workers.take().result(task, *arguments)


def aim(target: float | None, form: str) -> str:
    """Return the words that follow a figure which has a target."""
    return "" if target is None else f" The target is {form.format(target)}."
