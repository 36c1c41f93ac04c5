"""Model families: everything that opsd needs to know about one architecture.

Start at `Family` in `base.py`, and then read `PackedFamily` in `packed.py`, which adds what the packed path needs.
`text.py` is the simplest family, and `internvl.py` the simplest with images. `generic.py` covers every other model, on
the plain path. A class in any file of this package registers itself by listing its `model_types`.
"""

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


def _discover_families() -> dict[str, type[Family]]:
    """Import every module of this package, and map each `model_type` to the family class that lists it."""
    families = {}
    for module_info in iter_modules(__path__):
        module = import_module(f"{__name__}.{module_info.name}")
        for member in vars(module).values():
            if isinstance(member, type) and issubclass(member, Family):
                for model_type in vars(member).get("model_types", ()):  # inherited types do not count
                    families[model_type] = member
    return families


FAMILIES = _discover_families()


def check_architecture(config: Mapping[str, Any]) -> None:
    """Raise a `UserError` unless a config names a causal or image-text-to-text model that transformers implements.

    `config` is the raw content of config.json, since `AutoConfig` would offer to run an unknown architecture's code.
    """
    model_type = config.get("model_type")
    if model_type is None:
        raise UserError("it has no config.json that names a model_type")
    known_types = {*FAMILIES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    if model_type not in known_types:
        advice = "; use its copy in transformers' own form, named -hf" if model_type == "internvl_chat" else ""
        raise UserError(
            f"its architecture, {model_type}, is not among the causal and image-text-to-text models of the installed "
            f"transformers, and opsd runs no model's own code{advice}"
        )


def family_of(config: Any) -> type[Family]:
    """Return the family class for a transformers config: the registered one if it supports it, else a generic one."""
    if config.is_encoder_decoder:
        raise UserError(f"its architecture, {config.model_type}, is an encoder-decoder, and not a causal model")
    family = FAMILIES.get(config.model_type)
    if family and family.supports(config):
        return family
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return GenericVision
    return GenericText
