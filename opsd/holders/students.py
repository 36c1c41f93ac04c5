"""Decides what becomes of the adapter that a student comes with: it goes on training, or it is merged into the base."""

import logging

import torch

from opsd.config import StudentSettings
from opsd.errors import UserError
from opsd.holders.peft_adapters import OtherAdapter
from opsd.models import PretrainedModel
from opsd.models.adapters import freeze_student

log = logging.getLogger(__name__)


def with_trained_adapter(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Keep the student's adapter apart if it is the one that trains. Merge it if `student.lora` asks for another."""
    adapter = student.adapter
    if adapter is None or settings.lora is None:
        return student
    has_same_shape = adapter.rank_and_alpha == (settings.lora.r, settings.lora.alpha)
    if has_same_shape and _trainable_layers(student, settings) <= adapter.layers:
        return student
    return student.with_adapter_merged()


def ready_to_train(student: PretrainedModel, settings: StudentSettings) -> PretrainedModel:
    """Return the student as a run will train it, and say what that means. Refuse an adapter that cannot go on."""
    source = student.source
    ready = with_trained_adapter(student, settings)
    if ready.adapter:
        if not ready.adapter.layers & _trainable_layers(ready, settings):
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


def _trainable_layers(student: PretrainedModel, settings: StudentSettings) -> set[str]:
    return set(freeze_student(student.skeleton(torch.float32), student, settings))
