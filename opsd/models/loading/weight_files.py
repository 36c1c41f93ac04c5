"""Reads a pretrained model's weights one at a time, named and shaped as transformers would load them."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import find_adapter_config_file
from transformers.utils.loading_report import LoadStateDictInfo

from opsd.distributed import placeholder
from opsd.errors import UserError, as_user_error
from opsd.models.loading.bitsandbytes_files import with_ordinary_layers
from opsd.models.loading.overlays import Reader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized import bitsandbytes_format, quantization_of

_CPU = torch.device("cpu")


def weight_paths(pretrained: PretrainedModel) -> list[str]:
    """Return the files that hold a model's weights, after fetching any that the hub's cache lacks."""
    explicit = getattr(pretrained.family.config, "transformers_weights", None)
    files, _ = _get_resolved_checkpoint_files(
        pretrained.name, None, None, None, None, False, explicit, dict(pretrained.hub_arguments)
    )
    return files


def open_lazily(pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, Reader]:
    """Return a model on the CPU whose weights are placeholders, and what reads them with its overlays merged in."""
    model, read = open_base_lazily(pretrained, dtype)
    for overlay in pretrained.overlays:
        with as_user_error(f"{pretrained.role}.model: cannot load {pretrained.source}", UserError):
            read = overlay.merged(model, pretrained.family, read)
    return model, read


def open_base_lazily(pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, Reader]:
    """Return the whole model alone, with placeholders for its weights, and what reads them.

    Quantized and pickled files cannot be read in parts, so such a model is loaded whole. So is one with an adapter
    beside its weights, which only `from_pretrained` lays over them.
    """
    pretrained.check_weight_format()
    with pretrained.loading():
        files = weight_paths(pretrained)
        has_adapter = find_adapter_config_file(pretrained.name, **pretrained.hub_arguments) is not None
    if bitsandbytes_format(pretrained.family.config):
        loaded = pretrained.load_model(dtype, _CPU)
        with pretrained.loading():
            return with_ordinary_layers(loaded, dtype)
    if has_adapter or quantization_of(pretrained.family.config) or not files[0].endswith(".safetensors"):
        return pretrained.load_model(dtype, _CPU), Tensor.detach
    with pretrained.loading():
        model = pretrained.skeleton(dtype)
        stored = _Files(model, files)
        names = _with_placeholders(model, stored, dtype)
        report = _report(model, stored, names)
        pretrained.check_loaded(model, report.to_dict())
        for name, buffer in model.named_buffers():
            if name in stored.shapes:
                buffer.copy_(stored.read(name))
    model._weight_conversions = [each for each in stored.conversions if each.was_used()]  # saving reverts these

    def read(weight: Tensor) -> Tensor:
        with as_user_error(f"{pretrained.role}.model: cannot read {names[weight]} of {pretrained.name}"):
            return stored.read(names[weight]).to(weight.dtype)

    return model, read


class _Files:
    """Several stored tensors can make one weight, as a mixture's experts do, and one can make several."""

    def __init__(self, model: Any, files: list[str]) -> None:
        # Not mapped into memory: what had been read would go on counting as this process's.
        handles = [safe_open(file, "pt", backend="pread") for file in files]
        self._handles = {key: handle for handle in handles for key in handle.keys()}  # noqa: SIM118
        # A conversion looks its weight up by name, which it could not once `model` has adapters around it.
        self._model = copy.deepcopy(model)
        self.conversions = get_model_conversion_mapping(model)
        renamings, converters = (
            [each for each in self.conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
        )
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        self._sources: dict[str, list[tuple[str, str | None]]] = {}  # by the first weight that they make
        self.unused, expected, prefix = set[str](), model.state_dict(), model.base_model_prefix
        for key in sorted(self._handles, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name in expected:
                self._sources.setdefault(name, []).append((key, pattern))
            else:
                self.unused.add(name)
        made = {first: self._convert(first, self._blank) for first in self._sources}
        self._first = {name: first for first, weights in made.items() for name in weights}
        self.shapes = {name: each.shape for weights in made.values() for name, each in weights.items()}

    def read(self, name: str) -> Tensor:
        return self._convert(self._first[name], lambda key: self._handles[key].get_tensor(key))[name].contiguous()

    def _blank(self, key: str) -> Tensor:
        return torch.empty(self._handles[key].get_slice(key).get_shape(), device="meta")

    def _convert(self, first: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        key, pattern = self._sources[first][0]
        if pattern is None:
            return {first: read(key)}
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern in self._sources[first]:
            converter.add_tensor(first, key, pattern, read(key))
        made = converter.convert(first, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def _with_placeholders(model: Any, stored: _Files, dtype: torch.dtype) -> dict[Tensor, str]:
    """Returns each weight's name in the files. A head that the config ties stays apart if its stored values differ."""
    in_float32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    aliases: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(weight, []).append(name)
    names: dict[Tensor, str] = {}
    for blank, own in aliases.items():
        first, *others = [name for name in own if name in stored.shapes] or own[:1]
        apart = [name for name in others if not torch.equal(stored.read(name), stored.read(first))]
        for source, holders in {first: [name for name in own if name not in apart], **{n: [n] for n in apart}}.items():
            like = blank.float() if any(re.search(each, source) for each in in_float32) else blank
            weight = nn.Parameter(placeholder(like, _CPU), blank.is_floating_point())
            names[weight] = source
            for module, _, attribute in (name.rpartition(".") for name in holders):
                setattr(model.get_submodule(module), attribute, weight)
    return names


def _report(model: Any, stored: _Files, names: dict[Tensor, str]) -> Any:
    buffers = {name: each for name, each in model.named_buffers() if name in model.state_dict()}
    needed = {name: weight for weight, name in names.items()} | buffers
    wrong = {(name,) for name, each in needed.items() if stored.shapes.get(name, each.shape) != each.shape}
    report = LoadStateDictInfo(needed.keys() - stored.shapes.keys(), stored.unused, wrong, [], {}, set())
    model._adjust_missing_and_unexpected_keys(report)
    report.missing_keys |= set(names.values()) - stored.shapes.keys()  # nothing here would initialise them
    return report
