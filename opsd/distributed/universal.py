"""The files of DeepSpeed's universal checkpoint format: each trained weight and its Adam moments, whole and in float32.

opsd writes this format directly, whereas DeepSpeed would write shards and convert them later. Every checkpoint can
therefore be loaded on any number of ranks and at any ZeRO stage.

The functions that make files write nothing. They return or yield mappings from a path in the checkpoint to its bytes.
"""

import io
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import torch
from torch import Tensor, nn

MASTER = "fp32"  # the key of a weight's float32 master copy
MOMENTS = ("exp_avg", "exp_avg_sq")  # the keys of its Adam moments
_OPTIMIZER_FILE = "zero/optimizer_state.pt"


def trained_weights(student: nn.Module) -> dict[str, nn.Parameter]:
    """Return the student's trainable parameters by name. Checkpoints store them under these names."""
    return {name: weight for name, weight in student.named_parameters() if weight.requires_grad}


def weight_files(name: str, state: Mapping[str, Tensor], step: int) -> Iterator[dict[str, bytes]]:
    """Yield the checkpoint files of one weight as `{path: bytes}`: one per tensor of `state`, and the step count.

    They come one at a time, since each is a copy of its tensor.
    """
    for key, tensor in state.items():
        yield {f"zero/{name}/{key}.pt": serialize({"param": tensor})}
    yield {f"zero/{name}/step.pt": serialize(step)}


def optimizer_file(step: int) -> dict[str, bytes]:
    """Return, as `{path: bytes}`, the checkpoint file in which DeepSpeed expects the optimizer's step count."""
    # The parameter groups are empty, since the settings decide them. ZeRO-3 would also give every group the first one's
    # weight decay.
    state = {
        "ds_version": version("deepspeed"),
        "param_groups": [{}, {}],
        "optimizer_state_dict": {"state": {0: {"step": step}}, "param_groups": [{}]},
    }
    return {_OPTIMIZER_FILE: serialize(state)}


def teacher_file(role: str, name: str, average: Tensor) -> dict[str, bytes]:
    """Return, as `{path: bytes}`, the checkpoint file of one weight of a teacher that follows the student."""
    return {_teacher_path(role, name): serialize(average)}


def read_teacher(folder: Path, role: str, name: str) -> Tensor:
    """Load one weight of a teacher that follows the student, such as an EMA, from a checkpoint. It is memory-mapped."""
    return torch.load(folder / _teacher_path(role, name), weights_only=True, mmap=True)


def read_updates(folder: Path) -> int:
    """Return the number of optimizer updates that a checkpoint has had. A training step may have several."""
    state = torch.load(folder / _OPTIMIZER_FILE, weights_only=True)
    return state["optimizer_state_dict"]["state"][0]["step"]


def read_state(folder: Path, name: str, key: str) -> Tensor:
    """Load a weight's float32 master or an Adam moment from a checkpoint. `key` is `MASTER` or in `MOMENTS`."""
    return torch.load(folder / f"zero/{name}/{key}.pt", weights_only=True)["param"]


def _teacher_path(role: str, name: str) -> str:
    """Return the path of a teacher's weight within a checkpoint. The role is escaped, since the user names it."""
    folder_name = quote(role, safe="")
    return f"{folder_name}/{name}.pt"


def serialize(value: object) -> bytes:
    """Return the bytes that `torch.save` writes for a value.

    The caller writes them to a file itself, since `torch.save` reports a full disk only as an "unexpected pos".
    """
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
