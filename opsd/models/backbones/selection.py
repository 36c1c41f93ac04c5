"""Choosing a model's path, packed or plain, from the settings and by comparing its logits with transformers' own."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.config import TrainSettings
from opsd.distributed import NO_SEQUENCE_PARALLELISM, SequenceGroup
from opsd.errors import UserError, as_user_error, is_out_of_memory
from opsd.models.backbones.base import Backbone
from opsd.models.backbones.frozen_tower import FrozenTower
from opsd.models.backbones.packed import PackedBackbone
from opsd.models.backbones.plain import PlainBackbone
from opsd.models.backbones.transformers_forward import TransformersCache, TransformersForward
from opsd.models.backbones.widening import in_float32
from opsd.models.chat.template import tokenize
from opsd.models.encoding import trial_prompt
from opsd.models.families.base import Family
from opsd.models.families.packed import PackedFamily
from opsd.models.layers.quantized_linear import rounds_inputs
from opsd.models.loading.pretrained import PretrainedModel
from opsd.types import Completion, Prompt

log = logging.getLogger(__name__)

# The relative error that logits may have. It allows for CUDA kernels that round float32 to TF32.
_FLOAT32_TOLERANCE = 3e-3
# This must allow for rounding, and so it also allows a position that is off by one. It only detects a broken kernel.
_BFLOAT16_TOLERANCE = 0.15


def choose_path_by_settings(pretrained: PretrainedModel, settings: TrainSettings) -> PretrainedModel:
    """Return `pretrained`, moved to the plain path if the training settings require that. No weights are needed."""
    capabilities = pretrained.family.capabilities
    if not capabilities.packs_samples:
        return pretrained
    if settings.backbone == "plain":
        return pretrained.on_plain_path("train.backbone is plain")
    if settings.sequence_parallel_size > 1 and not capabilities.divides_sequences:
        return pretrained.on_plain_path("train.sequence_parallel_size cannot divide its recurrent layers")
    return pretrained


@torch.no_grad()
def choose_path_by_trial(pretrained: PretrainedModel, model: Any) -> PretrainedModel:
    """Test a loaded model on a short prompt, and move it to the plain path unless the packed one reproduces its logits.

    The logits are compared in float32, since rounding to bfloat16 or int8 changes them as much as a small fault would.
    For the plain path, the result also records what the model's KV cache supports.

    Raises:
        UserError: If the model does not run correctly on either path.
    """
    family = pretrained.family
    with _forward_errors(pretrained):
        prompt = trial_prompt(family.on_plain_path("a trial"))
        completion = tuple(tokenize(family, "It is 4 or 5."))[:5]
        model_dtype_logits = TransformersForward(model).logits(prompt, completion)  # [completion tokens, vocab]
        if not model_dtype_logits.isfinite().any(-1).all():
            return pretrained  # its weights are broken, which the first step reports
        float32_logits = model_dtype_logits
        if model.dtype != torch.float32 or rounds_inputs(model):
            with in_float32(family, model):
                float32_logits = TransformersForward(model).logits(prompt, completion)

    reason = family.why_plain
    if isinstance(family, PackedFamily) and family.capabilities.packs_samples:
        kernel_warning = family.prepare_kernels(model.device, model.dtype)
        if kernel_warning:
            log.warning(f"{pretrained.role}.model: {kernel_warning}")
        with in_float32(family, model):
            error = _relative_error(_packed_logits(family, model, prompt, completion), float32_logits)
        is_correct = error <= _FLOAT32_TOLERANCE
        if is_correct and model.dtype != torch.float32:  # a GPU uses other kernels for bfloat16
            error = _relative_error(_packed_logits(family, model, prompt, completion), model_dtype_logits)
            is_correct = error <= _BFLOAT16_TOLERANCE
        if is_correct:
            return pretrained
        reason = f"on a trial prompt, its packed logits are {error:.1%} from its own"

    with in_float32(family, model):
        forward = TransformersForward(model)
        with _forward_errors(pretrained):
            _check_plain_path(forward, prompt, completion, float32_logits)
        can_branch = _cache_can_branch(forward, prompt, completion, float32_logits)
        can_resume = can_branch and _cache_can_resume(forward, prompt, completion, float32_logits)
        return pretrained.on_plain_path(reason, can_branch, can_resume)


def warn_of_plain_paths(models: Sequence[PretrainedModel], settings: TrainSettings) -> None:
    """Warn about the models that run on the slower plain path, with one message for each distinct reason."""
    reason_by_role = {model.role: model.family.why_plain for model in models if model.family.why_plain}
    roles_by_reason: dict[str, list[str]] = {}
    for role, reason in reason_by_role.items():
        roles_by_reason.setdefault(reason, []).append(role)

    for reason, roles in roles_by_reason.items():
        subject = " and the ".join(roles)
        verb = "take" if len(roles) > 1 else "takes"
        note = " Each rank reads whole rows." if settings.sequence_parallel_size > 1 else ""
        log.warning(
            f"The {subject} {verb} the plain path, which reads one sample at a time and is slower: {reason}.{note}"
        )


def build_backbone(
    family: Family,
    model: Any,
    frozen_tower: FrozenTower | None,
    sequence_group: SequenceGroup = NO_SEQUENCE_PARALLELISM,
) -> Backbone:
    """Wrap a loaded model in a `PackedBackbone` if its family is on the packed path, and otherwise in a plain one."""
    if isinstance(family, PackedFamily) and family.capabilities.packs_samples:
        return PackedBackbone(family, family.parts(model), frozen_tower, sequence_group)
    return PlainBackbone(family, model, sequence_group)


def _forward_errors(pretrained: PretrainedModel) -> AbstractContextManager[None]:
    """Return a context manager that turns errors into a `UserError` saying that this model cannot be run."""
    model_type = pretrained.family.config.model_type
    return as_user_error(f"{pretrained.role}.model: cannot run {pretrained.name}, of type {model_type}")


def _check_plain_path(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> None:
    """Raise a `UserError` if a model is not causal, or if decoding with its KV cache changes its logits.

    `expected` has the logits that predict `completion` in one forward pass, [completion tokens, vocab].
    """
    # The logits for the first token must be the same whatever follows the prompt.
    first_logits = forward.logits(prompt, completion[::-1])[:1]
    if _relative_error(first_logits, expected[:1]) > _FLOAT32_TOLERANCE:
        raise UserError("its logits depend on later tokens, so it is not causal")
    error = _relative_error(_cached_logits(forward, prompt, completion), expected)
    if not error <= _FLOAT32_TOLERANCE:  # written so that NaN fails
        raise UserError(f"through its cache, its logits are {error:.1%} from those of one forward")


def _packed_logits(family: PackedFamily, model: Any, prompt: Prompt, completion: Completion) -> Tensor:
    """Compute the logits that predict `completion` on the packed path, as [completion tokens, vocab].

    A decoy completion is packed in front of it, so that any leak between samples changes the result. The model's own
    attention implementation is restored afterwards.
    """
    parts = family.parts(model)
    original_attention = parts.decoder.config._attn_implementation
    backbone = PackedBackbone(family, parts, frozen_tower=None)
    decoy = completion[::-1]
    packed = pack([(replace(prompt, inputs={}), [decoy, completion])])
    hidden = backbone(packed=packed)  # [2 * completion tokens, hidden]
    parts.decoder.config._attn_implementation = original_attention
    return backbone.head.logits(hidden[-len(completion) :])


def _cached_logits(forward: TransformersForward, prompt: Prompt, completion: Completion) -> Tensor:
    """Compute the logits that predict `completion`, [completion tokens, vocab], token by token with the KV cache."""
    cache = TransformersCache(forward, prompt)
    hidden = [cache.hidden]
    for token in completion[:-1]:
        hidden.append(cache.advance([0], [token]))
    return forward.measure_head().logits(torch.cat(hidden))


def _cache_can_branch(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> bool:
    """Return whether several samples can continue one prompt in a model's KV cache, and one of them can then end.

    That fails for models that keep state outside their cache. `expected` has the correct logits for `completion`.
    """
    cache = TransformersCache(forward, prompt)
    hidden = [cache.hidden]
    try:
        # The prompt branches into a decoy at row 0 and the real completion at row 1, and then the decoy ends.
        hidden.append(cache.advance([0, 0], [completion[-1], completion[0]])[1:])
        row = 1
        for token in completion[1:-1]:
            hidden.append(cache.advance([row], [token]))
            row = 0
    except (RuntimeError, IndexError) as error:  # a state outside the cache then has the wrong shape
        if is_out_of_memory(error):
            raise
        return False
    logits = forward.measure_head().logits(torch.cat(hidden))
    return _relative_error(logits, expected) <= _FLOAT32_TOLERANCE


def _cache_can_resume(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> bool:
    """Return whether a sample can be copied out of a model's KV cache, and later be extended by several ids at once.

    An episode needs that between its turns. Some recurrent layers lose their state when they get several ids.
    `expected` has the correct logits for `completion`.
    """
    batch = TransformersCache(forward, prompt)
    batch.advance([0, 0], [completion[-1], completion[0]])  # a decoy at row 0, and the real completion at row 1
    try:
        single = batch.copy_of(1)
        # The model runs on other inputs in between, which must not affect the copy.
        batch.advance([0], [completion[-1]])
        TransformersCache(forward, prompt.followed_by(completion[::-1]))

        single.extend(completion[1:-2])
        hidden = torch.cat([single.hidden, single.advance([0], completion[-2:-1])])  # predicts the last two tokens
    except (AttributeError, IndexError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    logits = forward.measure_head().logits(hidden)
    return all(_relative_error(logits[row], expected[row]) <= _FLOAT32_TOLERANCE for row in (-2, -1))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the median over tokens of the relative L2 error between two sets of logits of [..., vocab].

    Each token's logits are centered first, since a constant shift changes no probability. The median is used because
    rounding can route a single token to another expert.
    """
    actual = actual.float() - actual.float().mean(-1, keepdim=True)
    expected = expected.float() - expected.float().mean(-1, keepdim=True)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return float(errors.median())
