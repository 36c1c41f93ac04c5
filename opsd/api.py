"""The Python functions `opsd.train` and `opsd.evaluate`, and their results."""

import gc
import os
import signal
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opsd.config import Config, override_config
from opsd.signals import Stopped, has_launcher, stop_with_launcher


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`. Every rank gets the same one."""

    output_dir: Path
    """The run folder."""
    model_dir: Path
    """The trained model or adapter, as a Hugging Face folder. It is `final/` in the run folder."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`, including those of earlier jobs. Each has its `step`, and metrics by name."""


@dataclass(frozen=True)
class EvalResult:
    """The result of `evaluate`."""

    metrics: dict[str, float]
    """The scores under the names that training logs, such as `eval/accuracy`, `eval/divergence` and `eval/drift`."""
    predictions: Path | None
    """The JSONL file of the model's held-out replies, or `None` if only the drift on `eval.retain` was measured."""


def train(config: str | os.PathLike[str] | Mapping[str, Any] | Config, **overrides: Any) -> TrainResult:
    """Train a student, as the command `opsd train` does.

    The call starts a run, resumes the one in `output_dir`, or finds that it has finished. Under `accelerate launch` or
    `torchrun`, every rank must make the same call. The run changes some of torch's global settings, such as turning
    TF32 off, and restores yours afterwards.

    Objectives, token weights, teacher contexts, rewards, tools, environments and callbacks may be passed as objects in
    place of their import paths, and data as a `datasets.Dataset` or a list of dictionaries. An objective that is a
    `torch.nn.Module` has its trained values afterwards.

    Args:
        config: A YAML file, a recipe's name, a mapping of settings, or a `Config`.
        **overrides: Settings that replace those of `config`. Each is one setting, as in `output_dir="runs/a"`, or
            some keys of a section, as in `train={"steps": 20}`.

    Returns:
        The run folder, the trained model's folder and the logged metrics.

    Raises:
        UserError: If a setting, a row, a model or a plug-in is at fault. The message says which.
        KeyboardInterrupt: On Ctrl-C, once the last completed step is saved. A second Ctrl-C ends the process at once.
        SystemExit: On SIGTERM or SIGUSR1, once the last completed step is saved.

    Example::

        result = opsd.train("opsd.yaml", output_dir="runs/a", train={"steps": 2})
        print(result.metrics[-1], result.model_dir)
    """
    settings = override_config(config, overrides)

    # Heavy imports wait until the settings are known to be valid.
    from opsd.commands.train import run
    from opsd.distributed import temporary_world
    from opsd.reporting import read_metrics

    if has_launcher(os.environ):
        stop_with_launcher()
    try:
        with temporary_world() as world, ExitStack() as cleanup:
            cleanup.callback(gc.collect)  # an engine's hooks form cycles, which would hold on to the models' memory
            folder = run(settings, world, cleanup)
            metrics = world.run_on_main(lambda: read_metrics(folder))
    except Stopped as stop:
        if stop.signal == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + stop.signal) from None
    return TrainResult(folder, folder / "final", [dict(line) for line in metrics])


def evaluate(
    config: str | os.PathLike[str] | Mapping[str, Any] | Config,
    model: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> EvalResult:
    """Score a model on the held-out rows and measure its drift on `eval.retain`, as the command `opsd eval` does.

    Under a launcher, every rank must make the same call. The models' memory is freed when it returns.

    Args:
        config: A YAML file, a recipe's name, a mapping of settings, or a `Config`.
        model: The model to score, which defaults to `student.model`. It is anything that this setting accepts, such as
            a run folder or a checkpoint. A `self` teacher, and the model from which the drift is measured, remain
            `student.model`.
        **overrides: Settings that replace those of `config`, as in `train`.

    Returns:
        The metrics, and the file of the model's replies.

    Raises:
        UserError: If there is nothing to evaluate on, or if a setting, a row, a model or a plug-in is at fault.

    Example::

        result = opsd.evaluate("opsd.yaml", "runs/a", output_dir="runs/a")
        print(result.metrics["eval/accuracy"])
    """
    settings = override_config(config, overrides)

    # Heavy imports wait until the settings are known to be valid.
    from opsd.commands.evaluate import score_model
    from opsd.distributed import temporary_world
    from opsd.reporting import restore_logging_on_exit

    if has_launcher(os.environ):
        stop_with_launcher()
    with temporary_world() as world, restore_logging_on_exit(), ExitStack() as cleanup:
        cleanup.callback(gc.collect)  # modules' hooks form cycles, which would hold on to the models' memory
        cleanup.callback(world.shards.close)
        model_name = None if model is None else os.fspath(model)
        metrics, predictions = score_model(settings, model_name, world)
    return EvalResult(metrics, predictions)
