"""Chooses a loaded model's path, packed or plain, and tries it against the model's own logits."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.config import TrainSettings
from opsd.distributed import ALONE, SequenceGroup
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

# The share by which logits may differ from the model's own. CUDA's kernels can round float32 to TF32.
_FLOAT32_TOLERANCE = 3e-3
# Wide enough for rounding, and so also for a position that is off by one. It only shows a kernel that is broken.
_BFLOAT16_TOLERANCE = 0.15


def by_settings(pretrained: PretrainedModel, settings: TrainSettings) -> PretrainedModel:
    """Move a model to the plain path if the settings lead there. That needs no weights."""
    capabilities = pretrained.family.capabilities
    if not capabilities.packs_samples:
        return pretrained
    if settings.backbone == "plain":
        return pretrained.on_plain_path("train.backbone is plain")
    if settings.sequence_parallel_size > 1 and not capabilities.divides_sequences:
        return pretrained.on_plain_path("train.sequence_parallel_size cannot divide its recurrent layers")
    return pretrained


@torch.no_grad()
def by_trial(pretrained: PretrainedModel, model: Any) -> PretrainedModel:
    """Move to the plain path if the packed one does not give `model`'s own logits. Refuse a model if neither does.

    The logits are compared in float32, since rounding to bfloat16 or int8 changes them as much as a small fault.
    """
    family = pretrained.family
    with _running(pretrained):
        prompt = trial_prompt(family.on_plain_path("a trial"))
        completion = tuple(tokenize(family, "It is 4 or 5."))[:5]
        in_own_dtype = TransformersForward(model).logits(prompt, completion)
        if not in_own_dtype.isfinite().any(-1).all():
            return pretrained  # its weights are broken, which the first step reports
        expected = in_own_dtype
        if model.dtype != torch.float32 or rounds_inputs(model):
            with in_float32(family, model):
                expected = TransformersForward(model).logits(prompt, completion)
    reason = family.why_plain
    if isinstance(family, PackedFamily) and family.capabilities.packs_samples:
        if advice := family.prepare_kernels(model.device, model.dtype):
            log.warning(f"{pretrained.role}.model: {advice}")
        with in_float32(family, model):
            error = _difference(_packed_logits(family, model, prompt, completion), expected)
        passes = error <= _FLOAT32_TOLERANCE
        if passes and model.dtype != torch.float32:  # a GPU has other kernels for bfloat16
            error = _difference(_packed_logits(family, model, prompt, completion), in_own_dtype)
            passes = error <= _BFLOAT16_TOLERANCE
        if passes:
            return pretrained
        reason = f"on a trial prompt, its packed logits are {error:.1%} from its own"
    with in_float32(family, model):
        forward = TransformersForward(model)
        with _running(pretrained):
            _check_plain_path(forward, prompt, completion, expected)
        branches = _cache_branches(forward, prompt, completion, expected)
        resumes = branches and _cache_resumes(forward, prompt, completion, expected)
        return pretrained.on_plain_path(reason, branches, resumes)


def announce_paths(sides: Sequence[PretrainedModel], settings: TrainSettings) -> None:
    reasons = {side.role: side.family.why_plain for side in sides if side.family.why_plain}
    for reason in dict.fromkeys(reasons.values()):
        roles = [role for role in reasons if reasons[role] == reason]
        who = f"The {' and the '.join(roles)} {'take' if len(roles) > 1 else 'takes'}"
        whole = " Each rank reads whole rows." if settings.sequence_parallel_size > 1 else ""
        log.warning(f"{who} the plain path, which reads one sample at a time and is slower: {reason}.{whole}")


def build_backbone(
    family: Family, model: Any, frozen_tower: FrozenTower | None, sequence_group: SequenceGroup = ALONE
) -> Backbone:
    if isinstance(family, PackedFamily) and family.capabilities.packs_samples:
        return PackedBackbone(family, family.parts(model), frozen_tower, sequence_group)
    return PlainBackbone(family, model, sequence_group)


def _running(pretrained: PretrainedModel) -> AbstractContextManager[None]:
    model_type = pretrained.family.config.model_type
    return as_user_error(f"{pretrained.role}.model: cannot run {pretrained.name}, of type {model_type}")


def _check_plain_path(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> None:
    """Refuse a model that reads ahead, or whose cache does not give the logits of a whole forward."""
    if _difference(forward.logits(prompt, completion[::-1])[:1], expected[:1]) > _FLOAT32_TOLERANCE:
        raise UserError("its logits depend on later tokens, so it is not causal")
    error = _difference(_cached_logits(forward, prompt, completion), expected)
    if not error <= _FLOAT32_TOLERANCE:  # NaN fails too
        raise UserError(f"through its cache, its logits are {error:.1%} from those of one forward")


def _packed_logits(family: PackedFamily, model: Any, prompt: Prompt, completion: Completion) -> Tensor:
    """Another completion lies before this one, where it can leak in. The model is left with its own attention."""
    parts = family.parts(model)
    attention = parts.decoder.config._attn_implementation
    backbone = PackedBackbone(family, parts, None)
    hidden = backbone(packed=pack([(replace(prompt, inputs={}), [completion[::-1], completion])]))
    parts.decoder.config._attn_implementation = attention
    return backbone.head.logits(hidden[-len(completion) :])


def _cached_logits(forward: TransformersForward, prompt: Prompt, completion: Completion) -> Tensor:
    cache = TransformersCache(forward, prompt)
    hidden = [cache.hidden, *(cache.advance([0], [token]) for token in completion[:-1])]
    return forward.measure_head().logits(torch.cat(hidden))


def _cache_branches(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> bool:
    """Two samples follow the prompt, and then the first of them ends. Some models keep states outside their cache."""
    cache = TransformersCache(forward, prompt)
    try:
        hidden = [cache.hidden, cache.advance([0, 0], [completion[-1], completion[0]])[1:]]
        hidden += [cache.advance([0 if step else 1], [token]) for step, token in enumerate(completion[1:-1])]
    except (RuntimeError, IndexError) as error:  # such a state then has the wrong shape
        if is_out_of_memory(error):
            raise
        return False
    return _difference(forward.measure_head().logits(torch.cat(hidden)), expected) <= _FLOAT32_TOLERANCE


def _cache_resumes(forward: TransformersForward, prompt: Prompt, completion: Completion, expected: Tensor) -> bool:
    """Return whether a sample can leave its batch, wait while the model reads other things, and then take several ids.

    An episode does that between its turns. Some recurrent layers start afresh when they are given several ids.
    """
    batch = TransformersCache(forward, prompt)
    batch.advance([0, 0], [completion[-1], completion[0]])
    try:
        single = batch.copy_of(1)
        batch.advance([0], [completion[-1]])
        TransformersCache(forward, prompt.followed_by(completion[::-1]))
        single.extend(completion[1:-2])
        hidden = torch.cat([single.hidden, single.advance([0], completion[-2:-1])])
    except (AttributeError, IndexError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    logits = forward.measure_head().logits(hidden)
    return all(_difference(logits[row], expected[row]) <= _FLOAT32_TOLERANCE for row in (-2, -1))


def _difference(found: Tensor, expected: Tensor) -> float:
    """Beside the spread of a token's logits. The median, since rounding can send a token to another expert."""
    found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).median())
