"""The training loop."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opsd.assembly import Run, assemble
from opsd.config.schema import Config
from opsd.evaluation.accuracy import accuracy
from opsd.reporting.console import set_up_messages
from opsd.reporting.run_log import RunLog
from opsd.reporting.step_report import Rollout
from opsd.runtime.export import export_model
from opsd.runtime.launcher import reconcile
from opsd.runtime.world import join_world, leave_world
from opsd.step import train_step


def train(config: Config) -> None:
    world = join_world()
    set_up_messages(world.is_main)
    config, launcher_options = reconcile(config, os.environ)
    run = assemble(config, world, launcher_options)
    with world.together():
        log = RunLog(config, run.order.steps) if world.is_main else None
    failed = True
    try:
        _loop(run, log)
        failed = False
    finally:
        if log:
            log.close(failed)
    leave_world()


def _loop(run: Run, log: RunLog | None) -> None:
    config = run.config
    _evaluate(run, 0, log)
    for step in range(1, run.order.steps + 1):
        metrics, rollouts = train_step(run, step)
        if log:
            logged = rollouts if _is_due(step, config.logging.rollouts_every) else []
            log.record_step(step, metrics, _rollout_records(run, step, logged))
        if step < run.order.steps and _is_due(step, config.train.eval_every):
            _evaluate(run, step, log)
    # Saved before the last evaluation, so that a failure there costs no training.
    with run.engine.whole_weights(), run.world.together():
        if run.world.is_main:
            processor = run.models.student.network.family.processor
            export_model(run.models.exported, processor, Path(config.output_dir, "final"))
    _evaluate(run, run.order.steps, log)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _evaluate(run: Run, step: int, log: RunLog | None) -> None:
    """The frozen teacher is measured once, at step 0."""
    if not run.data.held_out:
        return
    start = time.perf_counter()
    task = run.data.held_out, run.config, run.world
    with run.engine.whole_weights():
        metrics = {"eval/accuracy": accuracy(run.models.sampler, "student", *task)}
    if step == 0:
        metrics["eval/teacher_accuracy"] = accuracy(run.models.teacher_sampler, "teacher", *task)
    if log:
        log.record_evaluation(step, metrics | {"time/eval": time.perf_counter() - start})


def _rollout_records(run: Run, step: int, rollouts: Sequence[Rollout]) -> list[dict[str, Any]]:
    decode = run.models.student.network.family.processor.tokenizer.decode
    return [
        {"step": step, "id": rollout.id, "completion_ids": ids, "text": decode(ids, skip_special_tokens=True)}
        for rollout in rollouts
        for ids in rollout.completions
    ]
