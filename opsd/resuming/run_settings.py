"""Which settings may change when a run is resumed, and the error for those that may not."""

import json
import shlex
from collections.abc import Collection, Iterable
from pathlib import Path

from opsd.config import DEFAULT_STEPS, Config, differing_settings
from opsd.errors import UserError

# These change where and how fast a run computes, or what it reports, and never what it learns.
# Those of `teacher` stand for each of `teachers` too.
FREE_SETTINGS = (
    "output_dir",
    "student.lora.merge",
    "teacher.placement",
    "teacher.offload",
    "teacher.url",
    "teacher.timeout",
    "teacher.retries",
    "teacher.prefix_cache_mb",
    "data.media_root",
    "data.max_prompt_tokens",
    "data.skip_bad_rows",
    "data.allow_urls",
    "data.workers",
    "rollout.tool_timeout",
    "rollout.environment_timeout",
    "rollout.max_concurrent_calls",
    "rollout.wait_for_slow_tools",
    "rollout.max_cache_tokens",
    "rollout.cuda_graphs",
    "rollout.merge_weights",
    "rollout.engine",
    "rollout.url",
    "rollout.timeout",
    "rollout.retries",
    "rollout.weight_transfer",
    "rollout.max_logprob_gap",
    "reward.timeout",
    "reward.already_sandboxed",
    "loss.chunk_tokens",
    "loss.compile",
    "train.max_tokens_per_micro_batch",
    "train.gradient_accumulation_steps",
    "train.zero_stage",
    "train.offload_optimizer",
    "train.sequence_parallel_size",
    "train.activation_checkpointing",
    "train.backbone",
    "train.compile",
    "train.reuse_prompt_pass",
    "train.vision_cache_mb",
    "train.vision_cache_dir",
    "train.cpu_threads",
    "train.save_every",
    "train.keep_checkpoints",
    "train.keep_best",
    "train.eval_every",
    "train.patience",
    "train.min_teacher_lead",
    "train.rank_timeout",
    "train.allow_changed_inputs",
    "train.fork_from",  # but see `check_fork_folders`
    "eval",  # but see `changed_scoring_settings`
    "logging",
    "callbacks",
)
# A checkpoint knows these by their content, so the files can move.
SOURCE_SETTINGS = ("student.model", "student.revision", "teacher.model", "teacher.revision", "data.train", "data.eval")
LENGTH_SETTINGS = ("train.steps", "train.epochs")
# These decide which weights train and what they are added to, so not even a fork can change them.
WEIGHT_SETTINGS = ("student.lora", "student.freeze", "student.quantization", "student.dtype")


def changed_settings(earlier: Config, config: Config, ignored: Collection[str] = FREE_SETTINGS) -> dict[str, str]:
    """Return a sentence such as "seed was 0 and is now 1" for each setting that differs, by its key.

    The keys in `ignored` are skipped. By default they are those that do not affect what a run learns.
    """
    differences = differing_settings([earlier, config], ignored)
    return {key: f"{key} was {json.dumps(old)} and is now {json.dumps(new)}" for key, (old, new) in differences.items()}


def changed_weight_settings(earlier: Config, config: Config) -> dict[str, str]:
    """Return a sentence about each changed setting that decides which weights train, such as `student.lora`, by key."""
    changes = changed_settings(earlier, config)
    return {key: change for key, change in changes.items() if key.startswith(WEIGHT_SETTINGS)}


def changes_held_out_share(earlier: Config, config: Config) -> bool:
    """Return whether `data.eval_fraction` would hold out other rows of the same data, since it or the seed changed."""
    is_same_choice = (earlier.seed, earlier.data.eval_fraction) == (config.seed, config.data.eval_fraction)
    return bool(earlier.data.eval_fraction or config.data.eval_fraction) and not is_same_choice


def fork_advice(earlier: Config, config: Config, step: int | None) -> str:
    """Return a line for an error message that tells how to go on from a run in a new folder, under changed settings.

    It suggests a fork, or starting from the run's weights if other weights are to train. It is empty if neither would
    work. `step` is that of the run's last checkpoint, or None if it has none.
    """
    if step is None:
        return ""
    folder = Path(config.output_dir)
    if folder.name in ("", ".."):
        folder = folder.resolve()
    new_folder = _unused_fork_folder(folder)
    run = shlex.quote(str(folder))
    if changed_weight_settings(earlier, config):
        return f"\nTo start at step 0 from its weights alone, give {run} as student.model, with another --output_dir."
    if config.data.eval_fraction and changes_held_out_share(earlier, config):
        return ""  # a fork would hold out rows that were trained on

    advice = f"To go on after its step {step} with these, in a new folder,"
    steps = config.train.steps or DEFAULT_STEPS
    if config.train.epochs is None and steps <= step:
        advice += f" raise train.steps above {step} and"
    return f"\n{advice} add: --train.fork_from {run} --output_dir {shlex.quote(str(new_folder))}"


def _unused_fork_folder(folder: Path) -> Path:
    """Return the first of `FOLDER-fork`, `FOLDER-fork2` and so on that does not exist."""
    new_folder = folder.with_name(f"{folder.name}-fork")
    number = 1
    while new_folder.exists():
        number += 1
        new_folder = folder.with_name(f"{folder.name}-fork{number}")
    return new_folder


def reject_changed_settings(changes: Iterable[str], config: Config, advice: str = "") -> None:
    """Raise a `UserError` that lists `changes`, the sentences about changed settings, if there are any."""
    lines = "".join(f"\n  {change}" for change in changes)
    if lines:
        raise UserError(
            f"output_dir {config.output_dir} holds a run with other settings:{lines}\n"
            f"Put them back to go on with that run, or choose another --output_dir.{advice}"
        )
