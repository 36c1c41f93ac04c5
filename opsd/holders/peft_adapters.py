"""PEFT adapters as models. Plain LoRA can stay separate from its base model, and any other kind is merged into it."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from opsd.config import LoraSettings, Quantization
from opsd.errors import UserError, as_user_error
from opsd.file_digests import digest_bytes
from opsd.models import (
    ADAPTER_CONFIG,
    Family,
    Location,
    PretrainedModel,
    WeightReader,
    lora_layers,
    lora_targets,
    merging_reader,
    read_trained_format,
    simplify_expert_adapters,
)

BASE_FILE = "opsd_base.json"  # the digests of the base that opsd trained an adapter over

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LORA_FACTOR = re.compile(r".*\.lora_[AB]\.weight")


@dataclass(frozen=True)
class PeftAdapter:
    """A PEFT adapter's files, in a local folder or on the hub."""

    location: Location
    weights: Path = field(compare=False)  # the local file
    settings: Mapping[str, Any] = field(compare=False)  # its adapter_config.json
    stop_ids: tuple[int, ...] = field(compare=False)
    quantization: Quantization | None = field(compare=False)  # of the base that opsd trained it over

    @classmethod
    def open(cls, location: Location) -> Self:
        """Read the adapter's settings, and fetch its files if they are on the hub."""
        settings = _read_json(location.file(ADAPTER_CONFIG))
        if not settings.get("base_model_name_or_path"):
            raise UserError(f"its {ADAPTER_CONFIG} names no base. Put the base there, as base_model_name_or_path")
        for name in _WEIGHT_FILES:
            weights = location.file(name)
            if weights:
                break
        else:
            raise UserError(f"it has an {ADAPTER_CONFIG}, but no {_WEIGHT_FILES[0]}")
        location.file(BASE_FILE)  # fetch it, so that it is in `folder` when the base is checked

        eos_ids = _read_json(location.file("generation_config.json")).get("eos_token_id")
        if isinstance(eos_ids, int):
            eos_ids = [eos_ids]
        return cls(location, weights, settings, tuple(eos_ids or ()), read_trained_format(location))

    @property
    def folder(self) -> Path:
        """The local folder of the adapter's files, which is in the hub's cache for an adapter from the hub."""
        return self.weights.parent

    @property
    def base(self) -> str:
        """The name or path of the model that the adapter was trained on."""
        return self.settings["base_model_name_or_path"]

    @property
    def base_revision(self) -> str | None:
        """The base model's revision on the hub, if the adapter has recorded one."""
        return self.settings.get("revision")

    @cached_property
    def digest(self) -> str:
        """A digest of the adapter's weights, and of the settings that scale them."""
        scales = {key: self.settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")}
        content = json.dumps([digest_bytes(self.weights), scales])
        return hashlib.sha256(content.encode()).hexdigest()

    def applied_to(self, base: PretrainedModel) -> PretrainedModel:
        """Return `base` with this adapter applied: kept separate if it is plain LoRA, and otherwise to be merged.

        It is first tried on a copy of the model on the meta device, so a mismatch shows before any weights load.
        """
        skeleton = base.skeleton(torch.float32)
        adaptable_layers = set(lora_targets(skeleton, base.family, LoraSettings()))
        adapted = self.load(skeleton, base.name)
        base = base.with_adapter_merged()
        layers = lora_layers(skeleton)
        if not self._is_plain_lora(layers) or not layers.keys() <= adaptable_layers:
            return replace(base, overlays=(*base.overlays, OtherAdapter(self, base.name)))
        config = adapted.active_peft_config
        is_uniform = not (config.use_rslora or config.rank_pattern or config.alpha_pattern)
        rank_and_alpha = (config.r, config.lora_alpha) if is_uniform else None
        return replace(base, adapter=PeftLora(self, base.name, frozenset(layers), rank_and_alpha))

    def load(self, model: Any, base_name: str) -> Any:
        """Load the adapter into the transformers `model`, and return the PEFT model.

        Raise a `UserError` if it adds tokens or layers, or if any of its weights is missing, extra or of another shape.
        """
        from peft import PeftConfig, PeftModel  # slow to import

        with as_user_error(f"Cannot read {self.folder / ADAPTER_CONFIG}"):
            config = PeftConfig.from_pretrained(self.folder)
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "layer_replication", None):
            raise UserError(f"it is a {config.peft_type.value} adapter that adds tokens or layers to its base")
        config.base_model_name_or_path = base_name
        config.inference_mode = False
        config.lora_dropout = 0.0
        if model.device.type == "meta" or not self._changes_its_base:
            config.init_lora_weights = True  # the cheapest, since the files replace the values
        mismatch = f"the adapter does not fit its base, {base_name}"
        with as_user_error(mismatch):
            adapted = PeftModel(model, config, autocast_adapter_dtype=False)
        with as_user_error(f"Cannot read {self.weights}"), warnings.catch_warnings():
            # A model on the meta device cannot receive values, and weights of another shape are rejected below.
            warnings.filterwarnings("ignore", ".*(meta|ignore_mismatched_sizes)")
            report = adapted.load_adapter(
                str(self.folder),
                "default",
                is_trainable=True,
                torch_device="cpu",
                autocast_adapter_dtype=False,
                strict_adapter_check="ignore",
                ignore_mismatched_sizes=True,  # so that they count as missing
            )
        if report.missing_keys:
            count = len(report.missing_keys)
            example = _short_name(report.missing_keys[0])
            raise UserError(f"{mismatch}: {count} of its weights are missing or of another shape, such as {example}")
        if report.unexpected_keys:
            count = len(report.unexpected_keys)
            example = _short_name(report.unexpected_keys[0])
            raise UserError(f"{mismatch}: {count} of its weights have no place there, such as {example}")
        return adapted.eval()

    @property
    def _changes_its_base(self) -> bool:
        """Whether its initialization modifies the base weights, as PiSSA's does. PEFT repeats that on loading."""
        return self.settings.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")

    def _is_plain_lora(self, layers: Mapping[str, Any]) -> bool:
        """Return whether the adapter is only LoRA's A and B matrices on `layers`, with no variant such as DoRA."""
        from peft import load_peft_weights  # slow to import

        if self.settings["peft_type"] != "LORA" or self._changes_its_base:
            return False
        weight_names = list(load_peft_weights(str(self.folder), "cpu"))
        has_only_factors = all(_LORA_FACTOR.fullmatch(name) for name in weight_names)
        return has_only_factors and not any(layer.lora_variant for layer in layers.values())


@dataclass(frozen=True)
class PeftLora:
    """An adapter that is plain LoRA, on layers that `student.lora` could adapt too."""

    holder: PeftAdapter
    base_name: str
    layers: frozenset[str]
    rank_and_alpha: tuple[int, float] | None  # None if they vary by layer, or under rsLoRA

    def attach(self, model: Any, family: Family) -> Any:
        """Add the adapter's layers and weights to the transformers `model`, and return the PEFT model."""
        adapted = self.holder.load(model, self.base_name)
        simplify_expert_adapters(model)
        # Whole names, in place of a pattern, are what `save_adapter` can write for both versions of transformers.
        linear_layers = {name for name, layer in lora_layers(model).items() if not hasattr(layer, "parameter_name")}
        adapted.active_peft_config.target_modules = linear_layers
        return adapted

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Wrap `read`, which loads one of `model`'s weights, to return that weight with the adapter merged in."""
        return merging_reader(self.attach(model, family), read)


@dataclass(frozen=True)
class OtherAdapter:
    """An adapter such as DoRA, IA3 or one with a trained head. PEFT merges it into a whole model, on the host."""

    holder: PeftAdapter
    base_name: str

    def merged(self, model: Any, family: Family, read: WeightReader) -> WeightReader:
        """Load all of `model`'s weights with `read`, and have PEFT merge the adapter into them in place.

        The returned function, which stands in for `read`, then only has to return each weight.
        """
        for weight in model.parameters():
            weight.data = read(weight)
        head = model.get_output_embeddings()
        was_tied = head.weight is model.get_input_embeddings().weight
        adapted = self.holder.load(model, self.base_name)
        if was_tied:  # what adapts one of the two must not be merged into both
            head.weight = nn.Parameter(head.weight.detach().clone())
        with as_user_error(f"PEFT cannot merge the adapter {self.holder.location.name}"):
            adapted.merge_and_unload()
        vars(model).pop("peft_config", None)
        if was_tied:
            _tie_if_equal(model)
        model.requires_grad_(True)
        return Tensor.detach


def _tie_if_equal(model: Any) -> None:
    """Tie the LM head to the input embeddings if they are equal, and record in the config whether they are tied."""
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = is_tied
    model.config.get_text_config().tie_word_embeddings = is_tied


def _read_json(path: Path | None) -> dict[str, Any]:
    """Return a JSON file's object, or an empty dictionary if `path` is None. A bad file raises a `UserError`."""
    if path is None:
        return {}
    with as_user_error(f"its {path.name} is not valid", OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


def _short_name(key: str) -> str:
    """Return a weight's name without the parts that PEFT adds, for use in a message."""
    return key.removeprefix("base_model.model.").replace(".default", "")
