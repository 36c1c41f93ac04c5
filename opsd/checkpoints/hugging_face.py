"""Writes the student as a plain Hugging Face folder."""

import copy
import logging
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from opsd.atomic_io import flush, partial_path, publish
from opsd.checkpoints.base_files import use_base_files
from opsd.checkpoints.lora import merged_state, save_adapter
from opsd.errors import UserError, as_user_error
from opsd.models import PretrainedModel

log = logging.getLogger(__name__)


def write_model(model: Any, base: PretrainedModel, folder: Path, merge_lora: bool) -> None:
    """`model` is a transformers or PEFT model with whole weights. `folder` appears only once it is complete."""
    partial = partial_path(folder)
    plain = model.get_base_model() if hasattr(model, "peft_config") else model
    with as_user_error(f"Cannot write the model to {folder}"), ExitStack() as cleanup:
        shutil.rmtree(partial, ignore_errors=True)
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)  # finds nothing, unless the writing fails
        # A whole folder is written from memory first, so that a lost or changed base cannot cost the trained weights.
        if plain is model:
            _save_weights(model, _state(model), base, partial)
        elif merge_lora:
            _save_weights(plain, merged_state(plain, _state(plain)), base, partial)
        else:
            save_adapter(model, _state(model), base, partial)
        with base.family.control_tokens.lifted():
            base.family.processor.save_pretrained(partial)
            try:
                use_base_files(base, plain, partial)
            except UserError as error:
                log.warning(
                    f"{folder} cannot have the config and processor files of {base.name}: {error}. It has them as "
                    "transformers 5 writes them, which transformers 4 misreads. With an unchanged copy of the base, "
                    "`opsd export --base-model` writes a folder for both."
                )
        for path in partial.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, but the folder was made under the umask
                path.chmod(partial.stat().st_mode & 0o666)
            flush(path)
        publish(folder)


@torch.no_grad()
def published_state(model: Any, base: PretrainedModel) -> dict[str, Tensor]:
    """The weights as a merged folder would name and shape them, on the devices where they are."""
    plain = model.get_base_model() if hasattr(model, "peft_config") else model
    state = {name: weight.detach() for name, weight in plain.named_parameters()}  # which names a tied weight once
    state = state if plain is model else merged_state(plain, state)
    return base.family.published_weights(state) or revert_weight_conversion(plain, state)


def _state(model: Any) -> dict[str, Tensor]:
    # ZeRO keeps weights as views of one buffer, which a saver takes for tied weights. Truly tied ones share a copy.
    copies = {weight: weight.detach().to("cpu", copy=True) for weight in model.parameters() if weight.requires_grad}
    return {name: copies.get(tensor, tensor.detach()) for name, tensor in model.state_dict(keep_vars=True).items()}


def _save_weights(model: Any, state: dict[str, Tensor], base: PretrainedModel, folder: Path) -> None:
    # transformers loads generation settings that it then refuses to save, such as a temperature without sampling.
    saver = copy.copy(model)
    saver.generation_config = GenerationConfig()
    published = base.family.published_weights(state)
    saver.save_pretrained(folder, state_dict=published or state, save_original_format=published is None)
    model.generation_config.to_json_file(folder / "generation_config.json")
