"""`opsd eval`: scores a model, an adapter or a training checkpoint on the held-out rows."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import GenerationConfig

from opsd.atomic_io import writing_to
from opsd.checkpoints import is_checkpoint, list_checkpoints, load_trained, read_manifest
from opsd.commands.eval_setup import eval_setup
from opsd.config import Config
from opsd.errors import UserError, as_user_error
from opsd.evaluation import Reply, pass_at, sample_metrics, write_predictions
from opsd.identity import base_of_adapter, require_same_base
from opsd.models import PretrainedModel, is_adapter
from opsd.preprocessing import Split
from opsd.reporting import PREDICTIONS_FILE, describe_accuracy
from opsd.resuming import stored_entries
from opsd.setup import inference_engine, load_for_inference, student_dtype

log = logging.getLogger(__name__)

Finish = Callable[[Any, PretrainedModel], Any]  # puts what was trained into the loaded base model


def evaluate(config: Config, checkpoint: str | None) -> None:
    if config.eval.samples and not config.eval_rollout.temperature:
        raise UserError(
            "eval.samples needs an eval.temperature or a rollout.temperature above 0, or all samples would be the same."
        )
    name = _choose(checkpoint or config.student.model)
    base, revision, finish = _base_of(name)
    place = {"model": base, "revision": revision or (config.student.revision if base == config.student.model else None)}
    config = config.model_copy(update={"student": config.student.model_copy(update=place)})
    if config.data.eval:  # a share of data.train must be chosen among the rows that training would accept
        config = config.with_objective("sft")
    with eval_setup(config, loads_teachers=False) as setup:
        world, split = setup.world, setup.split
        world.run_on_main(lambda: _check_rows_are_unseen(Path(name).expanduser(), split, config))
        with world.sync_errors():
            model = load_for_inference(setup.student, student_dtype(config, world.device), world.device)
            if world.is_main:
                _require_its_base(Path(name).expanduser(), setup.student, model)
            finish(model, setup.student)
        log.info(f"Scoring {name} on {len(split)} examples, on {world.size} rank(s).")
        rollout_engine = inference_engine(model, setup.student, setup.config)
        replies = setup.evaluator.replies(rollout_engine, "student", split.at_sharpest, len(split), config.eval.samples)
        path = Path(config.output_dir, PREDICTIONS_FILE)
        with world.sync_errors(), writing_to(path.parent):
            if world.is_main:
                write_predictions(path, replies, name, len(split.names) > 1, config)
        _report(replies, split.names, config.eval.samples)
        log.info(f"The replies are in {path}")


def _choose(name: str) -> str:
    """A run's folder stands for its final model, or else for its newest checkpoint."""
    folder = Path(name).expanduser()
    if (folder / "final").is_dir():
        return str(folder / "final")
    saved = list_checkpoints(folder / "checkpoints")
    return str(saved[max(saved)]) if saved else name


def _base_of(name: str) -> tuple[str, str | None, Finish]:
    """Its name, its revision, and what makes it the model that `name` holds."""
    folder = Path(name).expanduser()
    if is_checkpoint(folder):
        manifest = read_manifest(folder)
        finish = partial(load_trained, folder=folder, manifest=manifest)
        return manifest.run.base_model, manifest.run.base_revision, finish
    if is_adapter(folder):
        from peft import PeftConfig, PeftModel  # slow to import

        def adapt(model: Any, _: PretrainedModel) -> Any:
            with as_user_error(f"Cannot load the adapter {folder}"):
                if (folder / "generation_config.json").is_file():  # it lists the ids at which the run's samples ended
                    model.generation_config = GenerationConfig.from_pretrained(folder)
                return PeftModel.from_pretrained(model, folder, torch_device="cpu", autocast_adapter_dtype=False)

        with as_user_error(f"Cannot read {folder / 'adapter_config.json'}", OSError, ValueError, KeyError, TypeError):
            settings = PeftConfig.from_pretrained(folder)
            return settings.base_model_name_or_path, settings.revision, adapt
    return name, None, lambda model, _: model


def _require_its_base(folder: Path, base: PretrainedModel, model: Any) -> None:
    """Refuse a checkpoint or an adapter whose base, loaded as `model`, has changed since it was trained."""
    recorded: dict[str, str] = {}
    if is_checkpoint(folder):
        recorded = read_manifest(folder).run.fingerprints
    elif is_adapter(folder):
        recorded = base_of_adapter(folder)
    if recorded:
        require_same_base(recorded, folder, base, model)


def _check_rows_are_unseen(folder: Path, held_out: Split, config: Config) -> None:
    """Look for held-out rows among those that a run's checkpoint or final model was trained on."""
    checkpoint: Path | None = folder
    if folder.resolve().name.startswith("final"):
        saved = list_checkpoints(folder.resolve().parent / "checkpoints")
        checkpoint = saved[max(saved)] if saved else None
    trained = stored_entries(checkpoint).get("data.train")
    if trained is None:
        return
    seen = np.flatnonzero(np.isin(held_out.entries["digest"], trained["digest"]))
    if not len(seen):
        return
    problem = (
        f"{len(seen)} of the {len(held_out)} held-out example(s) are training rows of {folder}, first "
        f"{held_out.origin(int(seen[0]))}."
    )
    if config.data.eval:  # the user chose these rows
        log.warning(problem)
        return
    raise UserError(
        f"{problem} data.eval_fraction now holds out other rows than it did for that run, since data.train, the "
        "fraction or the seed has changed. Put that back, or name the rows to score as data.eval."
    )


def _report(replies: Sequence[Reply], sources: Sequence[str], samples: int) -> None:
    log.info(f"Accuracy, with its 95% interval: {describe_accuracy([reply.score for reply in replies])}")
    for source in sources if len(sources) > 1 else ():
        if own := [reply for reply in replies if reply.source == source]:
            sampled = "".join(f", {name} {value:.1%}" for name, value in sample_metrics(own).items())
            log.info(f"  {source}: {describe_accuracy([reply.score for reply in own])}{sampled}")
    if samples:
        log.info(f"mean@{samples}: {sample_metrics(replies)[f'mean@{samples}']:.1%}")
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))} - {0}):
        log.info(f"pass@{k}: {pass_at(k, [reply.samples_correct for reply in replies]):.1%}")
