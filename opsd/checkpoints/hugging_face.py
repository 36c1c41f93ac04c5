"""Writes the student as a plain Hugging Face folder."""

import shutil
from pathlib import Path
from typing import Any

import torch

from opsd.errors import UserError, first_line, is_out_of_memory
from opsd.models.checkpoint import Checkpoint
from opsd.storage import flush, partial_path, publish


def write_model(model: Any, base: Checkpoint, folder: Path, merge_lora: bool) -> None:
    """`model` is a transformers or PEFT model with whole weights. `folder` appears only once it is complete."""
    partial = partial_path(folder)
    # ZeRO keeps weights as views of one buffer, which a saver takes for tied weights. Truly tied ones share a copy.
    copies = {weight: weight.detach().to("cpu", copy=True) for weight in model.parameters() if weight.requires_grad}
    state = {name: copies.get(tensor, tensor.detach()) for name, tensor in model.state_dict(keep_vars=True).items()}
    try:
        shutil.rmtree(partial, ignore_errors=True)
        model.save_pretrained(partial, state_dict=state)
        if merge_lora:
            _merge_adapter(partial, base, model.dtype)
        base.family.processor.save_pretrained(partial)
        for path in partial.rglob("*"):
            flush(path)
        publish(folder)
    except Exception as error:  # on a full disk, safetensors raises its own kind, and tokenizers a bare Exception
        shutil.rmtree(partial, ignore_errors=True)
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot write the model to {folder}: {first_line(error)}") from None


def _merge_adapter(folder: Path, base: Checkpoint, dtype: torch.dtype) -> None:
    """Into a fresh copy of the base: the engine may have partitioned the student's, and the teacher may share it."""
    from peft import PeftModel  # slow to import

    merged = PeftModel.from_pretrained(base.load_model(dtype, torch.device("cpu")), folder, torch_device="cpu")
    merged = merged.merge_and_unload()
    shutil.rmtree(folder)
    merged.save_pretrained(folder)
