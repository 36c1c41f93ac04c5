"""The families, by the `model_type` of their config. Each file here registers its own, by naming `model_types`."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from opsd.errors import UserError
from opsd.models.families.base import Family
from opsd.models.families.generic import GenericText, GenericVision

FAMILIES: dict[str, type[Family]] = {
    model_type: family
    for module in iter_modules(__path__)
    for family in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(family, type) and issubclass(family, Family)
    for model_type in vars(family).get("model_types", ())
}


def check_architecture(config: Mapping[str, Any]) -> None:
    """`config` is plain data, since transformers would offer to run an unknown architecture's own code."""
    if (model_type := config.get("model_type")) is None:
        raise UserError("it has no config.json that names a model_type")
    if model_type not in {*FAMILIES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}:
        advice = "; use its copy in transformers' own form, named -hf" if model_type == "internvl_chat" else ""
        raise UserError(
            f"its architecture, {model_type}, is not among the causal and image-text-to-text models of the installed "
            f"transformers, and opsd runs no model's own code{advice}"
        )


def family_of(config: Any) -> type[Family]:
    if config.is_encoder_decoder:
        raise UserError(f"its architecture, {config.model_type}, is an encoder-decoder, and not a causal model")
    if (family := FAMILIES.get(config.model_type)) and family.serves(config):
        return family
    return GenericVision if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES else GenericText
