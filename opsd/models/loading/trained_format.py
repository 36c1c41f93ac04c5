"""Records the format of the base that a model was trained over, which decides how the model is held later."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

from opsd.config import Quantization
from opsd.errors import UserError, as_user_error
from opsd.models.loading.location import Location
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized import bitsandbytes_format

log = logging.getLogger(__name__)

_FILE = "opsd_quantization.json"


def write_trained_format(base: PretrainedModel, folder: Path) -> None:
    """Record the format of a quantized `base` in the folder of an adapter, or of a model that it is merged into."""
    format = base.quantization or bitsandbytes_format(base.family.config)
    if format in get_args(Quantization):
        (folder / _FILE).write_text(json.dumps({"quantization": format}), encoding="utf-8")


def read_trained_format(location: Location) -> Quantization | None:
    """Return the format that `write_trained_format` recorded, if any."""
    path = location.file(_FILE)
    if path is None:
        return None
    with as_user_error(f"Cannot read {path}", OSError, ValueError, TypeError):
        format = dict(json.loads(path.read_bytes())).get("quantization")
    if format not in get_args(Quantization):
        raise UserError(f"{path} names an unknown format, {format}")
    return format


def with_quantization(pretrained: PretrainedModel, setting: Quantization | None) -> PretrainedModel:
    """Return the model in the format of its setting, or else in the one that it was trained over."""
    quantization = setting or pretrained.quantization
    if quantization == bitsandbytes_format(pretrained.family.config):
        return replace(pretrained, quantization=None)  # so that it is one model with the setting and without
    # Such weights lie close to the format's levels, and rounding would take them back to the base's.
    if quantization and quantization == read_trained_format(pretrained.location):
        log.warning(
            f"{pretrained.role}.model is not quantized: {pretrained.name} has an adapter merged into {quantization} "
            "weights, and quantizing them again would undo it. To save the memory, name that run's checkpoint."
        )
        return replace(pretrained, quantization=None)
    return replace(pretrained, quantization=quantization)
