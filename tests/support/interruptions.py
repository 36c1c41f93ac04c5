"""Sends a rank a signal at an exact moment: the n-th event of a kind. Each rank of `train` calls `arm` first."""

import json
import os
import signal
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support.ranks import train
from tests.support.steps import around_each_step


def arm(folder, moment=None, number=signal.SIGKILL):
    """`moment` is (rank, kind, n). Without one, the rank counts its events into a file."""
    from opsd.commands import train as command
    from opsd.training.trainer import Trainer

    rank, counts = int(os.environ.get("RANK", 0)), Counter()

    def event(kind):
        counts[kind] += 1
        if moment == (rank, kind, counts[kind]):
            os.kill(os.getpid(), number)

    def on_file(name, arguments):
        if name == "open" and isinstance(arguments[0], str | Path) and str(arguments[0]).startswith(f"{folder}/run/"):
            path, writes = str(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if "/checkpoints/" in path:
                event("save" if ".partial" in path else "load")
            elif "/final" in path or writes:
                event("final" if "/final" in path else "log")
        elif name == "os.rename" and "/checkpoints/" in str(arguments[0]):
            event("rename")
        elif name == "os.remove" and str(arguments[0]).endswith(".pt"):
            event("delete")

    def on_module(module, inputs, output):
        event("forward" if torch.is_grad_enabled() else "inference")
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: event("backward"))

    def leave_world(leave=command.leave_world):
        (folder / f"events-{rank}.json").write_text(json.dumps(counts))
        leave()

    def take_steps(trainer, take=Trainer.train):
        torch.nn.modules.module.register_module_forward_hook(on_module)  # not for the trial, which is start-up
        take(trainer)

    sys.addaudithook(on_file)
    register_optimizer_step_post_hook(lambda *_: event("optimizer"))
    command.leave_world, Trainer.train = leave_world, take_steps


def event_counts(folder, rank):
    return json.loads((folder / f"events-{rank}.json").read_text())


def signal_after(step, rank, number):
    def wrapper(pipeline, take, current):
        result = take()
        if current == step and pipeline.world.rank == rank:
            os.kill(os.getpid(), number)
        return result

    around_each_step(wrapper)


def train_until(step, folder, settings, ranks=1, number=signal.SIGTERM):
    """Its last rank gets the signal as `step` ends, before that step is logged."""
    result = train(folder, settings, ranks, prepare=partial(signal_after, step, ranks - 1, number))
    assert result.status in (128 + number, -number), result.output
    return result


def script_accuracies(values):
    """Has each evaluation report the next of `values` as its accuracy."""
    from opsd.training import trainer

    remaining = list(values)

    def evaluate(*arguments, real=trainer.evaluate_held_out, **options):
        return replace(real(*arguments, **options), metrics={"eval/accuracy": remaining.pop(0)})

    trainer.evaluate_held_out = evaluate
