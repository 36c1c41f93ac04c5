"""Which settings may change when a run is resumed, and the error for those that may not."""

import json
from collections.abc import Collection, Iterable

from opsd.config import Config, differing_settings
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
    "eval",  # but see `changed_scoring_settings`
    "logging",
    "callbacks",
)
# A checkpoint knows these by their content, so the files can move.
SOURCE_SETTINGS = ("student.model", "student.revision", "teacher.model", "teacher.revision", "data.train", "data.eval")
LENGTH_SETTINGS = ("train.steps", "train.epochs")


def changed_settings(earlier: Config, config: Config, ignored: Collection[str] = FREE_SETTINGS) -> dict[str, str]:
    """A sentence about each setting that differs, by its key."""
    changes = differing_settings([earlier, config], ignored).items()
    return {key: f"{key} was {json.dumps(old)} and is now {json.dumps(new)}" for key, (old, new) in changes}


def refuse_changes(changes: Iterable[str], config: Config) -> None:
    if lines := "".join(f"\n  {change}" for change in changes):
        raise UserError(
            f"output_dir {config.output_dir} holds a run with other settings:{lines}\n"
            "Put them back to go on with that run, or choose another --output_dir."
        )
