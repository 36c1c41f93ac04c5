"""Turns the two faults of a large run, no memory and a lost rank, into messages that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from opsd.config import Config
from opsd.errors import SharedError, SharedOutOfMemory, UserError, first_line, is_out_of_memory


@contextmanager
def explain_memory(phase: str, config: Config) -> Iterator[None]:
    try:
        yield
    except SharedOutOfMemory as error:
        raise SharedError(f"Out of memory {_remedies(config)[phase]}.\n{error}") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        # Other ranks may be waiting inside a collective call, where they cannot be told to save.
        resumes = "" if phase == "load" else " The run then resumes from its last checkpoint."
        raise UserError(f"Out of memory {_remedies(config)[phase]}.{resumes}\n{first_line(error)}") from None


def _remedies(config: Config) -> dict[str, str]:
    train = config.train
    batch = f"Lower train.max_tokens_per_micro_batch ({train.token_budget})"
    if train.gradient_accumulation_steps is not None:
        batch = f"Raise train.gradient_accumulation_steps ({train.gradient_accumulation_steps})"
    last = "use student.lora" if train.activation_checkpointing else "set train.activation_checkpointing"
    unkept = ". It also helps to turn off train.reuse_prompt_pass" if config.reuses_prefill() else ""
    cache = f"Lower rollout.max_cache_tokens ({config.rollout.cache_tokens})"
    gathers = train.zero_stage == 3
    teacher = "set teacher.placement to sharded, or set teacher.offload"
    return {
        "load": f"while loading the models. Use train.zero_stage 3, {teacher}. On one GPU, set student.quantization "
        "or teacher.quantization. `opsd plan` finds settings that fit",
        "data": f"while reading images. Lower train.prompts_per_step ({train.prompts_per_step}) or "
        f"train.vision_cache_mb ({train.vision_cache_mb})",
        "sample": f"while sampling. {cache} or train.max_tokens_per_micro_batch ({train.token_budget}){unkept}"
        + ". If the student's whole weights do not fit, set rollout.engine to vllm" * gathers,
        "eval": f"while evaluating. {cache}, or turn off {'eval.gather_weights or ' * gathers}eval.teachers",
        "save": "while saving. Use train.zero_stage 3 on more ranks, or train.offload_optimizer",
        "reward": "in a reward function",
        "teacher": f"in the teacher's pass. {batch}, {teacher}{unkept}",
        "student": f"in the student's pass. {batch}, lower loss.chunk_tokens ({config.loss.chunk_size}), or {last}. "
        "For one very long prompt, raise train.sequence_parallel_size",
        "optimizer": f"in the optimizer. Use more ranks, a higher train.zero_stage ({train.zero_stage}), "
        "train.offload_optimizer or student.lora",
    }


@contextmanager
def explain_lost_rank(rank: int, config: Config) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError that names its source file.
        if not isinstance(error, dist.DistError) and "/gloo/" not in str(error):
            raise
        raise UserError(
            f"Rank {rank} lost touch with another rank, which has died or been silent for train.rank_timeout "
            f"({config.train.rank_timeout:g} s). The same command resumes from the last checkpoint.\n"
            f"{first_line(error)}"
        ) from None
