"""Writes a model's weights in the layout of its makers' files, a layer at a time."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from opsd.checkpoints.lora import merged_state, without_adapters
from opsd.models import PretrainedModel, quantized_layers

Whole = Callable[[Tensor], Tensor]  # from a weight, which may be partitioned or on disk, to its values

_FILE_BYTES = 50 * 10**9  # as in transformers


def published_layers(model: Any, base: PretrainedModel, whole: Whole = Tensor.detach) -> Iterator[dict[str, Tensor]]:
    """Each layer's weights as a merged folder names and shapes them, on the devices where they are."""
    for layer in _layers(model):
        with torch.no_grad():
            values = {
                name: whole(each) if isinstance(each, torch.nn.Parameter) else each for name, each in layer.items()
            }
            published = _as_published(merged_state(model, values), model, base)
        del values
        yield published


def write_weights(model: Any, base: PretrainedModel, whole: Whole, folder: Path) -> None:
    """safetensors' own writer needs all of a file's tensors at once. This lays the files out, and then fills them."""
    blanks: dict[str, Tensor] = {}
    for layer in _layers(model):
        own = {name: _blank(each) for name, each in without_adapters(layer).items()}
        blanks |= _as_published(own, model, base)
    places: dict[str, tuple[Path, int]] = {}
    for path, names in _files(blanks, folder).items():
        places |= {name: (path, at) for name, at in _write_header(path, {name: blanks[name] for name in names}).items()}
    for layer in published_layers(model, base, whole):
        while layer:
            name, weight = layer.popitem()
            with places[name][0].open("r+b") as file:
                file.seek(places[name][1])
                file.write(weight.contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data)


def _layers(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's weights by name, with those that are quantized as the values that they stand for.

    What lies in no layer counts as one more. A tied weight is stored once, under the name of its source.
    """
    tied, state = model.all_tied_weights_keys, model.state_dict(keep_vars=True)
    once = {state[name]: name for name in sorted(state, key=lambda name: name not in tied)}
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        if once[tensor] == name and name not in (model._keys_to_ignore_on_save or ()):
            layers.setdefault(found[0] if (found := re.match(r".*?\.\d+\.", name)) else "", {})[name] = tensor
    owners: dict[Tensor, Any] = {module.packed: module for module in quantized_layers(model)}
    for layer in layers.values():
        ordinary = {}
        for name, tensor in layer.items():
            if tensor in owners:
                ordinary[name.removesuffix("packed") + "weight"] = owners[tensor].weight
            else:
                ordinary[name] = tensor
        yield ordinary


def _as_published(state: dict[str, Tensor], model: Any, base: PretrainedModel) -> dict[str, Tensor]:
    return base.family.published_weights(state) or revert_weight_conversion(model, state)


def _blank(weight: Tensor) -> Tensor:
    return torch.empty(getattr(weight, "ds_shape", weight.shape), dtype=weight.dtype, device="meta")


def _files(blanks: Mapping[str, Tensor], folder: Path) -> dict[Path, list[str]]:
    """Several get an index."""
    shares, size = [list[str]()], 0
    for name, blank in blanks.items():
        if (size := size + blank.nbytes) > _FILE_BYTES and shares[-1]:
            shares.append([])
            size = blank.nbytes
        shares[-1].append(name)
    if len(shares) == 1:
        return {folder / "model.safetensors": shares[0]}
    files = {f"model-{number:05d}-of-{len(shares):05d}.safetensors": each for number, each in enumerate(shares, 1)}
    index = {
        "metadata": {"total_size": sum(blank.nbytes for blank in blanks.values())},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return {folder / file: names for file, names in files.items()}


def _write_header(path: Path, blanks: Mapping[str, Tensor]) -> dict[str, int]:
    """Returns where each tensor starts. The widest types come first, which keeps every one aligned."""
    entries, end = dict[str, Any](), 0
    for name, blank in sorted(blanks.items(), key=lambda item: (-item[1].itemsize, item[0])):
        dtype = json.loads(save({"": torch.empty(0, dtype=blank.dtype)})[8:])[""]["dtype"]  # the format's name for it
        entries[name] = {"dtype": dtype, "shape": blank.shape, "data_offsets": [end, end := end + blank.nbytes]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    return {name: 8 + len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
