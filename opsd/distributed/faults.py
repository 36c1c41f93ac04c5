"""Messages that say what to do about the two common faults of a large run: running out of memory, and losing a rank."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from opsd.config import Config
from opsd.errors import SharedError, SharedOutOfMemory, UserError, first_line, is_out_of_memory


@contextmanager
def explain_memory(phase: str, config: Config) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a `UserError` that names the settings which save memory.

    `phase` says what the block does, such as "sample" or "optimizer", and is a key of `_advice_by_phase`. An error that
    all ranks already know of stays a `SharedError`, so that they can still save a checkpoint together.
    """
    try:
        yield
    except SharedOutOfMemory as error:
        advice = _advice_by_phase(config)[phase]
        raise SharedError(f"Out of memory {advice}.\n{error}") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = _advice_by_phase(config)[phase]
        # Other ranks may be blocked in a collective call, so no new checkpoint can be saved.
        resume_note = "" if phase == "load" else " The run then resumes from its last checkpoint."
        raise UserError(f"Out of memory {advice}.{resume_note}\n{first_line(error)}") from None


def _advice_by_phase(config: Config) -> dict[str, str]:
    """Map each phase of a run to the text that follows "Out of memory": where it happened, and what to change."""
    train = config.train
    shrink_batch = f"Lower train.max_tokens_per_micro_batch ({train.token_budget})"
    if train.gradient_accumulation_steps is not None:
        shrink_batch = f"Raise train.gradient_accumulation_steps ({train.gradient_accumulation_steps})"
    shrink_cache = f"Lower rollout.max_cache_tokens ({config.rollout.cache_tokens})"
    shrink_student = "use student.lora" if train.activation_checkpointing else "set train.activation_checkpointing"
    move_teacher = "set teacher.placement to sharded, or set teacher.offload"
    prefill_hint = ". It also helps to turn off train.reuse_prompt_pass" if config.reuses_prefill() else ""

    vllm_hint = ""
    eval_switches = "eval.teachers"
    if train.zero_stage == 3:  # sampling gathers the student's whole weights
        vllm_hint = ". If the student's whole weights do not fit, set rollout.engine to vllm"
        eval_switches = "eval.gather_weights or " + eval_switches

    return {
        "load": (
            f"while loading the models. Use train.zero_stage 3, {move_teacher}. On one GPU, set student.quantization "
            "or teacher.quantization. `opsd plan` finds settings that fit"
        ),
        "data": (
            f"while reading images. Lower train.prompts_per_step ({train.prompts_per_step}) or "
            f"train.vision_cache_mb ({train.vision_cache_mb})"
        ),
        "sample": (
            f"while sampling. {shrink_cache} or train.max_tokens_per_micro_batch ({train.token_budget})"
            f"{prefill_hint}{vllm_hint}"
        ),
        "eval": f"while evaluating. {shrink_cache}, or turn off {eval_switches}",
        "save": "while saving. Use train.zero_stage 3 on more ranks, or train.offload_optimizer",
        "reward": "in a reward function",
        "teacher": f"in the teacher's pass. {shrink_batch}, {move_teacher}{prefill_hint}",
        "student": (
            f"in the student's pass. {shrink_batch}, lower loss.chunk_tokens ({config.loss.chunk_size}), or "
            f"{shrink_student}. For one very long prompt, raise train.sequence_parallel_size"
        ),
        "optimizer": (
            f"in the optimizer. Use more ranks, a higher train.zero_stage ({train.zero_stage}), "
            "train.offload_optimizer or student.lora"
        ),
    }


@contextmanager
def explain_lost_rank(rank: int, config: Config) -> Iterator[None]:
    """Turn a failed collective call in the block into a `UserError` which says that another rank died or timed out."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError that names its source file.
        is_distributed_error = isinstance(error, dist.DistError) or "/gloo/" in str(error)
        if not is_distributed_error:
            raise
        raise UserError(
            f"Rank {rank} lost touch with another rank, which has died or been silent for train.rank_timeout "
            f"({config.train.rank_timeout:g} s). The same command resumes from the last checkpoint.\n"
            f"{first_line(error)}"
        ) from None
