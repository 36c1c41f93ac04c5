"""Reading a pretrained model's weights one at a time, with the names and shapes that transformers would give them."""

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
from opsd.models.loading.bitsandbytes_files import replace_bitsandbytes_layers
from opsd.models.loading.overlays import WeightReader
from opsd.models.loading.pretrained import PretrainedModel
from opsd.models.loading.quantized_checkpoints import bitsandbytes_format, quantization_config_of

_CPU = torch.device("cpu")


def weight_paths(pretrained: PretrainedModel) -> list[str]:
    """Return the paths of a model's weight files, after downloading any that are not in the hub's cache."""
    explicit_filename = getattr(pretrained.family.config, "transformers_weights", None)
    paths, _ = _get_resolved_checkpoint_files(
        pretrained.name, None, None, None, None, False, explicit_filename, dict(pretrained.hub_arguments)
    )
    return paths


def open_lazily(pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, WeightReader]:
    """Open a model on the CPU without loading its weights.

    Returns:
        The model, whose weights are placeholders, and a function that reads the values of one weight with all of
        `pretrained.overlays` (adapters and checkpoints) merged in.
    """
    model, read = open_base_lazily(pretrained, dtype)
    for overlay in pretrained.overlays:
        with as_user_error(f"{pretrained.role}.model: cannot load {pretrained.source}", UserError):
            read = overlay.merged(model, pretrained.family, read)
    return model, read


def open_base_lazily(pretrained: PretrainedModel, dtype: torch.dtype) -> tuple[Any, WeightReader]:
    """Open a base model on the CPU without loading its weights, and without its overlays.

    Some models are loaded completely all the same: quantized and pickled files cannot be read one weight at a time,
    and only `from_pretrained` applies an adapter that is stored in the same folder as the weights.

    Returns:
        The model, whose weights may be placeholders, and a function that reads the values of one weight.
    """
    pretrained.check_weight_format()
    with pretrained.loading_errors():
        paths = weight_paths(pretrained)
        has_adapter = find_adapter_config_file(pretrained.name, **pretrained.hub_arguments) is not None

    if bitsandbytes_format(pretrained.family.config):
        model = pretrained.load_model(dtype, _CPU)
        with pretrained.loading_errors():
            return replace_bitsandbytes_layers(model, dtype)
    if has_adapter or quantization_config_of(pretrained.family.config) or not paths[0].endswith(".safetensors"):
        return pretrained.load_model(dtype, _CPU), Tensor.detach

    with pretrained.loading_errors():
        model = pretrained.skeleton(dtype)
        files = _WeightFiles(model, paths)
        name_by_weight = _install_placeholders(model, files, dtype)
        loading_info = _loading_info(model, files, name_by_weight)
        pretrained.check_loaded(model, loading_info.to_dict())
        for name, buffer in model.named_buffers():
            if name in files.shapes:
                buffer.copy_(files.read(name))
    # transformers reverts these conversions when it saves the model.
    model._weight_conversions = [conversion for conversion in files.conversions if conversion.was_used()]

    def read(weight: Tensor) -> Tensor:
        name = name_by_weight[weight]
        with as_user_error(f"{pretrained.role}.model: cannot read {name} of {pretrained.name}"):
            return files.read(name).to(weight.dtype)

    return model, read


class _WeightFiles:
    """A model's safetensors files, indexed by the names that its weights have in the loaded model.

    transformers renames and converts stored tensors while it loads them. Several tensors can form one weight, as the
    experts of an MoE layer do, and one tensor can be split into several. Here a "key" is a name in the files, and a
    conversion is identified by its "target", the name of the first weight that it produces.

    Attributes:
        conversions: transformers' renamings and converters for this model.
        shapes: The shape of each weight that the files provide, by name.
        unused_names: The stored tensors, after renaming, that the model has no weight for.
    """

    def __init__(self, model: Any, paths: list[str]) -> None:
        # The files are not memory-mapped, since pages that had been read would go on counting as this process's memory.
        handles = [safe_open(path, "pt", backend="pread") for path in paths]
        self._handle_by_key = {key: handle for handle in handles for key in handle.keys()}  # noqa: SIM118
        # A converter looks its weight up by name, which would fail once adapters wrap the layers of `model`.
        self._model = copy.deepcopy(model)

        self.conversions = get_model_conversion_mapping(model)
        renamings = [conversion for conversion in self.conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in self.conversions if isinstance(conversion, WeightConverter)]
        self._converter_by_pattern = {
            pattern: converter for converter in converters for pattern in converter.source_patterns
        }

        # Each source is a key, with the converter's pattern that it matched, or None if it needs no conversion.
        self._sources_by_target: dict[str, list[tuple[str, str | None]]] = {}
        self.unused_names: set[str] = set()
        model_state = model.state_dict()
        for key in sorted(self._handle_by_key, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, model_state)
            if target not in model_state and key in model_state:
                target = key
                pattern = None
            if target in model_state:
                self._sources_by_target.setdefault(target, []).append((key, pattern))
            else:
                self.unused_names.add(target)

        # Converting meta tensors reveals the names and shapes of the results without reading any values.
        self._target_by_name: dict[str, str] = {}
        self.shapes: dict[str, torch.Size] = {}
        for target in self._sources_by_target:
            for name, weight in self._convert(target, self._meta_tensor).items():
                self._target_by_name[name] = target
                self.shapes[name] = weight.shape

    def read(self, name: str) -> Tensor:
        """Read the values of the model's weight or buffer `name` from the files."""
        target = self._target_by_name[name]
        return self._convert(target, self._stored_tensor)[name].contiguous()

    def _stored_tensor(self, key: str) -> Tensor:
        """Read the tensor that is stored under `key`, without converting it."""
        return self._handle_by_key[key].get_tensor(key)

    def _meta_tensor(self, key: str) -> Tensor:
        """Return a meta tensor with the shape of the one that is stored under `key`."""
        shape = self._handle_by_key[key].get_slice(key).get_shape()
        return torch.empty(shape, device="meta")

    def _convert(self, target: str, get_tensor: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Convert the stored tensors that produce the weight `target`, and return all resulting weights by name."""
        sources = self._sources_by_target[target]
        first_key, first_pattern = sources[0]
        if first_pattern is None:
            return {target: get_tensor(first_key)}

        converter = copy.deepcopy(self._converter_by_pattern[first_pattern])
        for key, pattern in sources:
            converter.add_tensor(target, key, pattern, get_tensor(key))
        results = converter.convert(target, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def _install_placeholders(model: Any, files: _WeightFiles, dtype: torch.dtype) -> dict[Tensor, str]:
    """Replace each meta parameter of `model` with a CPU placeholder, and map the new parameters to their stored names.

    A placeholder has the weight's shape and dtype, but takes no memory.
    """
    float32_patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    aliases_by_weight: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        aliases_by_weight.setdefault(weight, []).append(name)

    name_by_weight: dict[Tensor, str] = {}
    for meta_weight, aliases in aliases_by_weight.items():
        for stored_name, tied_names in _group_tied_names(aliases, files).items():
            stays_float32 = any(re.search(pattern, stored_name) for pattern in float32_patterns)
            like = meta_weight.float() if stays_float32 else meta_weight
            weight = nn.Parameter(placeholder(like, _CPU), requires_grad=meta_weight.is_floating_point())
            name_by_weight[weight] = stored_name
            for name in tied_names:
                module_name, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module_name), attribute, weight)
    return name_by_weight


def _group_tied_names(aliases: list[str], files: _WeightFiles) -> dict[str, list[str]]:
    """Decide which names of one tied parameter really share their values.

    An LM head that the config ties to the embeddings is untied if the files store different values for it.

    Returns:
        Each name to read from the files, with the names in the model that share the resulting parameter.
    """
    stored_names = [name for name in aliases if name in files.shapes]
    main_name = stored_names[0] if stored_names else aliases[0]
    untied_names = [name for name in stored_names[1:] if not torch.equal(files.read(name), files.read(main_name))]

    groups = {main_name: [name for name in aliases if name not in untied_names]}
    for name in untied_names:
        groups[name] = [name]
    return groups


def _loading_info(model: Any, files: _WeightFiles, name_by_weight: dict[Tensor, str]) -> Any:
    """Build the report of missing, unexpected and mismatched weights that `from_pretrained` would return."""
    parameters = {name: weight for weight, name in name_by_weight.items()}
    persistent_buffers = {name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()}
    required = parameters | persistent_buffers

    missing = required.keys() - files.shapes.keys()
    mismatched = {(name,) for name, tensor in required.items() if files.shapes.get(name, tensor.shape) != tensor.shape}
    info = LoadStateDictInfo(missing, files.unused_names, mismatched, [], {}, set())
    model._adjust_missing_and_unexpected_keys(info)
    # transformers excuses some missing parameters, but nothing here would initialize them.
    info.missing_keys |= parameters.keys() - files.shapes.keys()
    return info
