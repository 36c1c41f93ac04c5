"""A PEFT adapter as a model. Plain LoRA can stay apart from its base, and any other kind is merged into it."""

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
    Reader,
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
    """An adapter's files, in a folder or on the hub."""

    location: Location
    weights: Path = field(compare=False)
    settings: Mapping[str, Any] = field(compare=False)  # its adapter_config.json
    stop_ids: tuple[int, ...] = field(compare=False)
    quantization: Quantization | None = field(compare=False)  # of the base that opsd trained it over

    @classmethod
    def open(cls, location: Location) -> Self:
        """Read the adapter's settings, and fetch its files if they are on the hub."""
        settings = _read_json(location.file(ADAPTER_CONFIG))
        if not settings.get("base_model_name_or_path"):
            raise UserError(f"its {ADAPTER_CONFIG} names no base. Put the base there, as base_model_name_or_path")
        weights = next(filter(None, map(location.file, _WEIGHT_FILES)), None)
        if weights is None:
            raise UserError(f"it has an {ADAPTER_CONFIG}, but no {_WEIGHT_FILES[0]}")
        location.file(BASE_FILE)  # so that it lies in `folder` when the base is checked
        eos_ids = _read_json(location.file("generation_config.json")).get("eos_token_id")
        stop_ids = [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
        return cls(location, weights, settings, tuple(stop_ids), read_trained_format(location))

    @property
    def folder(self) -> Path:
        return self.weights.parent

    @property
    def base(self) -> str:
        return self.settings["base_model_name_or_path"]

    @property
    def base_revision(self) -> str | None:
        return self.settings.get("revision")

    @cached_property
    def digest(self) -> str:
        scales = {key: self.settings.get(key) for key in ("lora_alpha", "alpha_pattern", "use_rslora")}
        return hashlib.sha256(json.dumps([digest_bytes(self.weights), scales]).encode()).hexdigest()

    def laid_over(self, base: PretrainedModel) -> PretrainedModel:
        """Return `base` with this adapter. It is tried on a skeleton, so a misfit shows before any weights load."""
        skeleton = base.skeleton(torch.float32)
        adaptable = set(lora_targets(skeleton, base.family, LoraSettings()))
        adapted = self.load(skeleton, base.name)
        base = base.with_adapter_merged()
        layers = lora_layers(skeleton)
        if not self._is_plain_lora(layers) or not layers.keys() <= adaptable:
            return replace(base, overlays=(*base.overlays, OtherAdapter(self, base.name)))
        config = adapted.active_peft_config
        is_uniform = not (config.use_rslora or config.rank_pattern or config.alpha_pattern)
        rank_and_alpha = (config.r, config.lora_alpha) if is_uniform else None
        return replace(base, adapter=PeftLora(self, base.name, frozenset(layers), rank_and_alpha))

    def load(self, model: Any, base_name: str) -> Any:
        """Put the adapter into `model`, and return the PEFT model. Refuse one that does not fit weight for weight."""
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
        misfit = f"the adapter does not fit its base, {base_name}"
        with as_user_error(misfit):
            adapted = PeftModel(model, config, autocast_adapter_dtype=False)
        with as_user_error(f"Cannot read {self.weights}"), warnings.catch_warnings():
            # A skeleton takes no values, and weights of another shape are refused below.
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
            raise UserError(f"{misfit}: {count} of its weights are missing or of another shape, such as {example}")
        if report.unexpected_keys:
            count = len(report.unexpected_keys)
            example = _short_name(report.unexpected_keys[0])
            raise UserError(f"{misfit}: {count} of its weights have no place there, such as {example}")
        return adapted.eval()

    @property
    def _changes_its_base(self) -> bool:
        """Whether it started by taking a part out of the base's weights, as PiSSA does. PEFT then does that again."""
        return self.settings.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")

    def _is_plain_lora(self, layers: Mapping[str, Any]) -> bool:
        from peft import load_peft_weights  # slow to import

        if self.settings["peft_type"] != "LORA" or self._changes_its_base:
            return False
        has_only_factors = all(map(_LORA_FACTOR.fullmatch, load_peft_weights(str(self.folder), "cpu")))
        return has_only_factors and not any(layer.lora_variant for layer in layers.values())


@dataclass(frozen=True)
class PeftLora:
    """An adapter that is plain LoRA, on layers that `student.lora` could adapt too."""

    holder: PeftAdapter
    base_name: str
    layers: frozenset[str]
    rank_and_alpha: tuple[int, float] | None

    def attach(self, model: Any, family: Family) -> Any:
        adapted = self.holder.load(model, self.base_name)
        simplify_expert_adapters(model)
        # Whole names, in place of a pattern, are what `save_adapter` can write for both versions of transformers.
        linear_layers = {name for name, layer in lora_layers(model).items() if not hasattr(layer, "parameter_name")}
        adapted.active_peft_config.target_modules = linear_layers
        return adapted

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
        return merging_reader(self.attach(model, family), read)


@dataclass(frozen=True)
class OtherAdapter:
    """An adapter such as DoRA, IA3 or one with a trained head. PEFT merges it into a whole model, on the host."""

    holder: PeftAdapter
    base_name: str

    def merged(self, model: Any, family: Family, read: Reader) -> Reader:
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
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    is_tied = torch.equal(head.weight, embeddings.weight)
    if is_tied:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = is_tied
    model.config.get_text_config().tie_word_embeddings = is_tied


def _read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with as_user_error(f"its {path.name} is not valid", OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))


def _short_name(key: str) -> str:
    return key.removeprefix("base_model.model.").replace(".default", "")
