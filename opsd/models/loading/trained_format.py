"""The record of the quantization format that a model was trained in, which decides how it is loaded later."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

from opsd.config import Quantization
from opsd.errors import UserError, as_user_error
from opsd.models.loading.location import Location
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized_checkpoints import bitsandbytes_format

log = logging.getLogger(__name__)

_FILENAME = "opsd_quantization.json"


def write_trained_format(base: PretrainedModel, folder: Path) -> None:
    """Record the quantization format of `base` in `folder`, or do nothing if `base` is not in nf4 or int8.

    `folder` contains an adapter that was trained on `base`, or a model with such an adapter merged in.
    """
    format = base.quantization or bitsandbytes_format(base.family.config)
    if format in get_args(Quantization):
        (folder / _FILENAME).write_text(json.dumps({"quantization": format}), encoding="utf-8")


def read_trained_format(location: Location) -> Quantization | None:
    """Return the quantization format that `write_trained_format` recorded at `location`, or `None` if there is none."""
    path = location.file(_FILENAME)
    if path is None:
        return None
    with as_user_error(f"Cannot read {path}", OSError, ValueError, TypeError):
        record = dict(json.loads(path.read_bytes()))
    format = record.get("quantization")
    if format not in get_args(Quantization):
        raise UserError(f"{path} names an unknown format, {format}")
    return format


def with_quantization(pretrained: PretrainedModel, setting: Quantization | None) -> PretrainedModel:
    """Return a copy of `pretrained` whose `quantization` is the format to quantize it to while it loads.

    That is `setting`, or else the format that the model was trained in. It is `None` if the files already have this
    format, or if quantizing would undo an adapter that has been merged into them.
    """
    quantization = setting or pretrained.quantization
    if quantization == bitsandbytes_format(pretrained.family.config):
        return replace(pretrained, quantization=None)  # so that `base_identity` is the same with or without the setting

    # Merged weights lie close to the format's levels, so rounding would return them to the base model's values.
    if quantization and quantization == read_trained_format(pretrained.location):
        log.warning(
            f"{pretrained.role}.model is not quantized: {pretrained.name} has an adapter merged into {quantization} "
            "weights, and quantizing them again would undo it. To save the memory, name that run's checkpoint."
        )
        return replace(pretrained, quantization=None)
    return replace(pretrained, quantization=quantization)
