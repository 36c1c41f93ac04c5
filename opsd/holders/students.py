"""The choice for an adapter that the student comes with: it goes on training, or it is merged into the base model."""

import logging

import torch

from opsd.config import LoraSettings, StudentSettings
from opsd.errors import UserError
from opsd.holders.peft_adapters import OtherAdapter
from opsd.models import PretrainedModel, check_nothing_is_merged, freeze_parts, is_quantized, lora_targets

log = logging.getLogger(__name__)


def with_trained_adapter(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Return the student with its existing adapter either kept for training, or merged to make room for a new one.

    It is kept if `student.lora` is unset, or asks for the same rank and alpha on layers that the adapter covers.
    """
    adapter = student.adapter
    if adapter is None or settings.lora is None:
        return student
    has_same_shape = adapter.rank_and_alpha == (settings.lora.r, settings.lora.alpha)
    tower_layers, other_layers = _layers_to_adapt(student, settings)
    # A run skips the vision tower's layers whose output is never used, and only a loaded model shows which those are.
    covers_tower = not tower_layers or bool(tower_layers & adapter.layers)
    if has_same_shape and covers_tower and other_layers <= adapter.layers:
        return student
    return student.with_adapter_merged()


def ready_to_train(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Return the student as the run will train it, and log what becomes of any adapter that it comes with.

    Raise a `UserError` if it cannot train: if it is quantized without LoRA, if all of its adapter is frozen, or if that
    adapter is not plain LoRA and `student.lora` asks for no new one.
    """
    source = student.source
    prepared = with_trained_adapter(student, settings)
    check_nothing_is_merged(prepared)
    if is_quantized(prepared) and not (prepared.adapter or settings.lora):
        if settings.quantization:
            cause = f"student.quantization is {prepared.quantization}"
        else:
            cause = f"{source} is quantized"
        raise UserError(f"{cause}, and quantized weights cannot train. Set student.lora to train an adapter over them.")

    if prepared.adapter:
        tower_layers, other_layers = _layers_to_adapt(prepared, settings)
        if not prepared.adapter.layers & (tower_layers | other_layers):
            raise UserError(
                f"student.freeze holds every layer that the adapter {source} adapts, so nothing would train."
            )
        log.info(f"The adapter of {source} goes on training, over {student.name}.")
    elif prepared.overlays and settings.lora:
        log.info(f"A new adapter trains over the weights of {source}. No folder has those whole, so final/ is merged.")
    elif prepared.overlays and isinstance(prepared.overlays[-1], OtherAdapter):
        raise UserError(
            f"student.model: the adapter {source} cannot go on training, since it is not plain LoRA on linear layers "
            "or experts. Set student.lora to train a new adapter over its merged weights. To train all weights, write "
            "them with `opsd export --merge-lora`."
        )
    return prepared


def _layers_to_adapt(student: PretrainedModel, settings: StudentSettings) -> tuple[set[str], set[str]]:
    """Return the names of the layers whose LoRA adapters may train: those in the vision tower, and the others."""
    skeleton = student.skeleton(torch.float32)
    tower = student.family.parts(skeleton).tower
    # `freeze_parts` would run a trainable tower, which cannot be done on the meta device. So it is unfrozen afterwards.
    with_frozen_tower = settings.model_copy(update={"lora": None, "freeze": (*settings.freeze, "vision_tower")})
    freeze_parts(skeleton, student.family, with_frozen_tower)
    outside_tower = set(lora_targets(skeleton, student.family, LoraSettings()))
    if tower is not None:
        tower.requires_grad_("vision_tower" not in settings.freeze)
    layers = set(lora_targets(skeleton, student.family, settings.lora or LoraSettings()))
    return layers - outside_tower, layers & outside_tower
