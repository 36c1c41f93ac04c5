"""Writes the student as a plain Hugging Face folder."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from opsd.errors import UserError, first_line


def export_model(model: Any, processor: Any, folder: Path) -> None:
    """`model` is a transformers or PEFT model with whole weights. `folder` appears only once it is complete."""
    partial = folder.with_name(f"{folder.name}.partial")
    # ZeRO keeps weights as views of one buffer, which a saver takes for tied weights. Truly tied ones share a copy.
    copies = {weight: weight.detach().to("cpu", copy=True) for weight in model.parameters() if weight.requires_grad}
    state = {name: copies.get(tensor, tensor.detach()) for name, tensor in model.state_dict(keep_vars=True).items()}
    try:
        shutil.rmtree(partial, ignore_errors=True)
        model.save_pretrained(partial, state_dict=state)
        processor.save_pretrained(partial)
        partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write the model to {folder}: {first_line(error)}") from None
