"""DeepSpeed's universal checkpoint layout: each trained weight and its two Adam moments, whole and in float32.

It is written directly, where DeepSpeed would write shards and convert them later. Every checkpoint then opens on any
number of ranks and at any stage.
"""

import io
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import torch
from torch import Tensor, nn

MASTER = "fp32"
MOMENTS = ("exp_avg", "exp_avg_sq")
_OPTIMIZER_FILE = "zero/optimizer_state.pt"


def trained_weights(student: nn.Module) -> dict[str, nn.Parameter]:
    """A checkpoint stores each weight under this name, so the names are part of its format."""
    return {name: weight for name, weight in student.named_parameters() if weight.requires_grad}


def weight_files(name: str, state: Mapping[str, Tensor], step: int) -> Iterator[dict[str, bytes]]:
    """One at a time, since each is a copy of its tensor."""
    yield from ({f"zero/{name}/{key}.pt": serialize({"param": tensor})} for key, tensor in state.items())
    yield {f"zero/{name}/step.pt": serialize(step)}


def optimizer_file(step: int) -> dict[str, bytes]:
    # The groups are empty, since the settings decide them. ZeRO-3 would also give every group the first one's decay.
    state = {
        "ds_version": version("deepspeed"),
        "param_groups": [{}, {}],
        "optimizer_state_dict": {"state": {0: {"step": step}}, "param_groups": [{}]},
    }
    return {_OPTIMIZER_FILE: serialize(state)}


def teacher_file(role: str, name: str, average: Tensor) -> dict[str, bytes]:
    return {_teacher_path(role, name): serialize(average)}


def read_teacher(folder: Path, role: str, name: str) -> Tensor:
    return torch.load(folder / _teacher_path(role, name), weights_only=True, mmap=True)


def read_updates(folder: Path) -> int:
    """How many updates the optimizer has made. A step may have several."""
    return torch.load(folder / _OPTIMIZER_FILE, weights_only=True)["optimizer_state_dict"]["state"][0]["step"]


def read_state(folder: Path, name: str, key: str) -> Tensor:
    return torch.load(folder / f"zero/{name}/{key}.pt", weights_only=True)["param"]


def _teacher_path(role: str, name: str) -> str:
    return f"{quote(role, safe='')}/{name}.pt"


def serialize(value: object) -> bytes:
    """Into memory first, since `torch.save` to a file reports a full disk only as an "unexpected pos"."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()
