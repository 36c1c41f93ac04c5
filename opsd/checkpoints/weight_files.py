"""The writing of a model's weights as safetensors, a layer at a time and in the layout of its published files."""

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

Whole = Callable[[Tensor], Tensor]  # from a weight, which may be sharded or on disk, to its values

_FILE_BYTES = 50 * 10**9  # as in transformers


def merged_weights_by_layer(
    model: Any, base: PretrainedModel, whole: Whole = Tensor.detach
) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's weights with any LoRA merged in, under the names and shapes of the model's published files.

    `whole` returns all values of a weight that may be sharded or on disk. The tensors stay on their devices.
    """
    for layer in _weights_by_layer(model):
        with torch.no_grad():
            values = {
                name: whole(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor
                for name, tensor in layer.items()
            }
            published = _as_published(merged_state(model, values), model, base)
        del values
        yield published


def write_weights(model: Any, base: PretrainedModel, whole: Whole, folder: Path) -> None:
    """Write a model's merged weights to safetensors files in `folder`, with only one layer in memory at a time.

    safetensors' own writer needs all of a file's tensors at once. So this writes the headers first, from the shapes
    alone, and then fills in each tensor at its offset.
    """
    meta_weights: dict[str, Tensor] = {}
    for layer in _weights_by_layer(model):
        meta_layer = {name: _meta_like(tensor) for name, tensor in without_adapters(layer).items()}
        meta_weights |= _as_published(meta_layer, model, base)

    positions: dict[str, tuple[Path, int]] = {}  # each weight's file, and its offset there
    for path, names in _assign_to_files(meta_weights, folder).items():
        offsets = _write_header(path, {name: meta_weights[name] for name in names})
        for name, offset in offsets.items():
            positions[name] = (path, offset)

    for layer in merged_weights_by_layer(model, base, whole):
        while layer:
            name, weight = layer.popitem()  # popped, so that each is freed once it is written
            path, offset = positions[name]
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(weight.contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data)


def _weights_by_layer(model: Any) -> Iterator[dict[str, Tensor]]:
    """Yield the weights to save of each layer by name, with quantized ones dequantized.

    The weights outside the numbered layers count as one more layer. A tied weight appears once, under the name of its
    source.
    """
    tied_names = model.all_tied_weights_keys
    state = model.state_dict(keep_vars=True)
    # Tied names come first, so that the name of their source overwrites them.
    names_with_tied_first = sorted(state, key=lambda name: name not in tied_names)
    saved_name = {state[name]: name for name in names_with_tied_first}
    ignored_names = model._keys_to_ignore_on_save or ()

    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        if saved_name[tensor] == name and name not in ignored_names:
            match = re.match(r".*?\.\d+\.", name)  # such as `model.layers.3.`
            prefix = match[0] if match else ""
            layers.setdefault(prefix, {})[name] = tensor

    quantized_modules: dict[Tensor, Any] = {module.packed: module for module in quantized_layers(model)}
    for layer in layers.values():
        dequantized = {}
        for name, tensor in layer.items():
            if tensor in quantized_modules:
                dequantized[name.removesuffix("packed") + "weight"] = quantized_modules[tensor].weight
            else:
                dequantized[name] = tensor
        yield dequantized


def _as_published(state: dict[str, Tensor], model: Any, base: PretrainedModel) -> dict[str, Tensor]:
    """Convert weights from their names and shapes in transformers' modules to those of the model's published files."""
    return base.family.published_weights(state) or revert_weight_conversion(model, state)


def _meta_like(weight: Tensor) -> Tensor:
    """Return a tensor on the meta device with a weight's dtype and full shape, even if ZeRO-3 has sharded it."""
    shape = getattr(weight, "ds_shape", weight.shape)
    return torch.empty(shape, dtype=weight.dtype, device="meta")


def _assign_to_files(meta_weights: Mapping[str, Tensor], folder: Path) -> dict[Path, list[str]]:
    """Divide the weights among safetensors files of bounded size, and return the names that go into each file.

    If there are several files, their index is written to `folder`.
    """
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for name, weight in meta_weights.items():
        if shards[-1] and shard_bytes + weight.nbytes > _FILE_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += weight.nbytes
    if len(shards) == 1:
        return {folder / "model.safetensors": shards[0]}

    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": names for number, names in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(weight.nbytes for weight in meta_weights.values())},
        "weight_map": {name: file for file, names in files.items() for name in names},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return {folder / file: names for file, names in files.items()}


def _write_header(path: Path, meta_weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Write the header of a safetensors file, and return the offset in the file at which each tensor's data belongs."""
    # The widest dtypes come first, which keeps every tensor aligned.
    names = sorted(meta_weights, key=lambda name: (-meta_weights[name].itemsize, name))
    entries: dict[str, Any] = {}
    start = 0
    for name in names:
        weight = meta_weights[name]
        end = start + weight.nbytes
        entries[name] = {"dtype": _safetensors_dtype(weight.dtype), "shape": weight.shape, "data_offsets": [start, end]}
        start = end

    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # pad to a multiple of 8 bytes
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    data_start = 8 + len(header)
    return {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}


def _safetensors_dtype(dtype: torch.dtype) -> str:
    """Return the safetensors name of a dtype, such as "BF16", by serializing an empty tensor and reading its header."""
    serialized = save({"": torch.empty(0, dtype=dtype)})
    header = json.loads(serialized[8:])  # the first 8 bytes are the header's length
    return header[""]["dtype"]
