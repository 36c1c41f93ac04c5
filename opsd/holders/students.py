"""Decides what becomes of the adapter that a student comes with: it goes on training, or it is merged into the base."""

import logging

import torch

from opsd.config import LoraSettings, StudentSettings
from opsd.errors import UserError
from opsd.holders.peft_adapters import OtherAdapter
from opsd.models import PretrainedModel, check_nothing_is_merged, freeze_parts, is_quantized, lora_targets

log = logging.getLogger(__name__)


def with_trained_adapter(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Keep the student's adapter apart if it is the one that trains. Merge it if `student.lora` asks for another."""
    adapter = student.adapter
    if adapter is None or settings.lora is None:
        return student
    has_same_shape = adapter.rank_and_alpha == (settings.lora.r, settings.lora.alpha)
    in_tower, elsewhere = _layers_to_adapt(student, settings)
    # A run leaves out the tower's layers that are never read, and only a loaded model shows which those are.
    covers_tower = not in_tower or bool(in_tower & adapter.layers)
    if has_same_shape and covers_tower and elsewhere <= adapter.layers:
        return student
    return student.with_adapter_merged()


def ready_to_train(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Return the student as a run will train it, and say what that means. Refuse an adapter that cannot go on."""
    source = student.source
    ready = with_trained_adapter(student, settings)
    check_nothing_is_merged(ready)
    if is_quantized(ready) and not (ready.adapter or settings.lora):
        cause = f"student.quantization is {ready.quantization}" if settings.quantization else f"{source} is quantized"
        raise UserError(f"{cause}, and quantized weights cannot train. Set student.lora to train an adapter over them.")
    if ready.adapter:
        in_tower, elsewhere = _layers_to_adapt(ready, settings)
        if not ready.adapter.layers & (in_tower | elsewhere):
            raise UserError(
                f"student.freeze holds every layer that the adapter {source} adapts, so nothing would train."
            )
        log.info(f"The adapter of {source} goes on training, over {student.name}.")
    elif ready.overlays and settings.lora:
        log.info(f"A new adapter trains over the weights of {source}. No folder has those whole, so final/ is merged.")
    elif ready.overlays and isinstance(ready.overlays[-1], OtherAdapter):
        raise UserError(
            f"student.model: the adapter {source} cannot go on training, since it is not plain LoRA on linear layers "
            "or experts. Set student.lora to train a new adapter over its merged weights. To train all weights, write "
            "them with `opsd export --merge-lora`."
        )
    return ready


def _layers_to_adapt(student: PretrainedModel, settings: StudentSettings) -> tuple[set[str], set[str]]:
    """Return the layers whose adapters may train under the settings: those in the vision tower, and the others."""
    skeleton = student.skeleton(torch.float32)
    tower = student.family.parts(skeleton).tower
    # `freeze_parts` runs a tower that trains, which a skeleton's cannot do.
    with_frozen_tower = settings.model_copy(update={"lora": None, "freeze": (*settings.freeze, "vision_tower")})
    freeze_parts(skeleton, student.family, with_frozen_tower)
    outside_tower = set(lora_targets(skeleton, student.family, LoraSettings()))
    if tower is not None:
        tower.requires_grad_("vision_tower" not in settings.freeze)
    layers = set(lora_targets(skeleton, student.family, settings.lora or LoraSettings()))
    return layers - outside_tower, layers & outside_tower
