"""A pretrained model whose config and processor are loaded at once, and whose weights are loaded on demand.

Every transformers model in opsd is built here, by `load_model` or by `skeleton`. The device affects only where the
weights are placed, and never which code or weight format is used.
"""

import copy
import hashlib
import logging
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from opsd.config import Quantization
from opsd.errors import UserError, as_user_error
from opsd.models.chat.plain_template import plain_template
from opsd.models.families import check_architecture, family_of
from opsd.models.families.base import Family
from opsd.models.layers.cpu_matmul import speed_up_linear_layers
from opsd.models.loading.kernel_choice import check_fetches_no_kernel, drop_kernel_requests, pin_kernels
from opsd.models.loading.location import Location
from opsd.models.loading.overlays import Holder, Lora, Overlay
from opsd.models.loading.processor import (
    check_processor_runs,
    check_processor_settings,
    load_processor,
    match_processor_to_config,
    media_processors,
)
from opsd.models.loading.quantized_checkpoints import (
    check_can_dequantize,
    check_scales_were_applied,
    request_dequantizing,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedModel:
    """A base model, together with any adapters and training checkpoints that apply on top of it.

    It contains no weights itself, so it is cheap to create and to copy.

    Attributes:
        role: The model's section in the settings: "student", "teacher" or "teachers.NAME".
        name: The folder or hub name of the base model.
        family: The architecture-specific code, with the model's config and processor.
        hub_arguments: Keyword arguments for `from_pretrained`. Empty for a folder.
        quantization: The format to quantize to while loading. The format of files that were saved quantized is in
            the config instead.
        holders: The adapters and checkpoints on top of the base model, in the order in which they apply.
        overlays: Those of their weights that `open_lazily` merges into the base model's.
        adapter: The LoRA adapter that stays unmerged, on top of all overlays.
        processor_location: The location of an adapter whose processor files replace the base model's, if any.
        has_plain_template: Whether its files have no chat template, so that it uses opsd's fallback.
    """

    role: str
    name: str
    family: Family
    hub_arguments: Mapping[str, Any] = field(default_factory=dict)
    quantization: Quantization | None = None
    holders: tuple[Holder, ...] = ()
    overlays: tuple[Overlay, ...] = ()
    adapter: Lora | None = None
    processor_location: Location | None = None
    has_plain_template: bool = False

    @classmethod
    def open(
        cls,
        role: str,
        location: Location,
        processor_settings: Mapping[str, Any],
        template_kwargs: Mapping[str, Any] | None = None,
        processor_location: Location | None = None,
    ) -> "PretrainedModel":
        """Load the config and processor of the base model at `location`, without its weights.

        Raises:
            UserError: If opsd cannot train with this model, or its processor or chat template settings are invalid.
        """
        name = location.name
        hub_arguments = location.hub_arguments
        with as_user_error(f"{role}.model: cannot load {name}"):
            raw_config, _ = PreTrainedConfig.get_config_dict(name, **hub_arguments)
            check_architecture(raw_config)
            config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_arguments)
            check_fetches_no_kernel(config)
            drop_kernel_requests(config)
            family_class = family_of(config)

            is_multimodal = bool(family_class.modalities)
            processor = load_processor(role, location, processor_location, config, is_multimodal, processor_settings)
            lacks_template = not processor.chat_template
            if lacks_template:
                tokenizer = getattr(processor, "tokenizer", processor)
                processor.chat_template = plain_template(tokenizer)

            family = family_class(config, processor)
            family.find_control_tokens()

        family.template_kwargs = template_kwargs or {}
        pretrained = cls(
            role, name, family, hub_arguments, processor_location=processor_location, has_plain_template=lacks_template
        )
        pretrained.check_template_kwargs(family.template_kwargs, f"{role}.chat_template_kwargs")
        check_processor_settings(role, family, processor_settings)
        match_processor_to_config(role, family)
        check_processor_runs(role, family, processor_settings)
        return pretrained

    @property
    def revision(self) -> str | None:
        """The hub commit of the base model, or `None` for a folder."""
        return self.hub_arguments.get("revision")

    @property
    def location(self) -> Location:
        """The location of the base model's files."""
        return Location(self.name, self.hub_arguments)

    @property
    def source(self) -> str:
        """The folder or hub name that the user asked for: the topmost adapter or checkpoint, or else the base model."""
        return self.holders[-1].location.name if self.holders else self.name

    @property
    def source_revision(self) -> str | None:
        """The commit of the topmost adapter, checkpoint or base model that is on the hub, or `None` if none is.

        Opening `source` at this revision gives the same model again.
        """
        for holder in reversed(self.holders):
            if holder.location.revision:
                return holder.location.revision
        return self.revision or None

    @property
    def base_identity(self) -> tuple[object, ...]:
        """A key that is equal for models that differ at most in their unmerged adapter, and so can share weights."""
        return self.name, self.revision, self.quantization, self.overlays

    @property
    def template_fingerprint(self) -> str:
        """The SHA-256 hash of the processor's chat template."""
        return hashlib.sha256(repr(self.family.processor.chat_template).encode()).hexdigest()

    @property
    def tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self.family.tokenizer

    @property
    def context_length(self) -> int:
        """The maximum number of tokens in one sequence."""
        return self.family.context_length

    @property
    def head_width(self) -> int:
        """The number of logits that the LM head produces, which can exceed the size of the tokenizer."""
        return self.family.text_config.vocab_size

    def on_plain_path(self, reason: str, cache_branches: bool = True, cache_resumes: bool = False) -> "PretrainedModel":
        """Return a copy that runs on the plain path, which calls transformers' forward on one sample at a time.

        The arguments are those of `Family.on_plain_path`.
        """
        return replace(self, family=self.family.on_plain_path(reason, cache_branches, cache_resumes))

    def with_adapter_merged(self) -> "PretrainedModel":
        """Return the same model, but with its adapter merged into the weights as they are read."""
        if self.adapter is None:
            return self
        return replace(self, overlays=(*self.overlays, self.adapter), adapter=None)

    def loading_errors(self) -> AbstractContextManager[None]:
        """Return a context manager that turns errors into a `UserError` saying that this model cannot be loaded."""
        return as_user_error(f"{self.role}.model: cannot load {self.name}")

    def check_weight_format(self) -> None:
        """Raise a `UserError` if the weights were saved in an unsupported quantized format.

        Only the config is inspected, so no weights are downloaded.
        """
        with self.loading_errors():
            check_can_dequantize(self.family.config)

    def load_model(self, dtype: torch.dtype, device: torch.device) -> Any:
        """Load the base model onto `device`, without overlays or adapter.

        The model is returned in evaluation mode, so no dropout applies.
        """
        self.check_weight_format()
        config = copy.deepcopy(self.family.config)
        vars(config).pop("fusion_config", None)  # only `from_pretrained` fuses layers, so `skeleton` would differ
        request_dequantizing(config)

        with self.loading_errors():
            model, loading_info = self.family.model_class.from_pretrained(
                self.name,
                config=config,
                dtype=dtype,
                device_map=device,  # skips host memory, in which eight ranks' 7B teachers would not all fit
                trust_remote_code=False,
                use_kernels=False,  # the default replaces layers with code from the hub
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that `check_loaded` can reject them by name
                adapter_kwargs=dict(self.hub_arguments),  # without these, the search for an adapter contacts the hub
                **self.hub_arguments,
            )
            self.check_loaded(model, loading_info)

        pin_kernels(model)
        speed_up_linear_layers(model)
        return model.eval()

    def skeleton(self, dtype: torch.dtype) -> Any:
        """Build the model from its config alone, with its weights on the meta device and its buffers on the CPU."""
        with self.loading_errors():
            with torch.device("meta"):
                model = self.family.model_class.from_config(copy.deepcopy(self.family.config), dtype=dtype)

            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            with torch.random.fork_rng([]):
                model.initialize_weights()  # this is also how transformers fills buffers such as rotary frequencies

            with suppress(OSError):  # without a generation_config.json, the one derived from the config stays
                model.generation_config = GenerationConfig.from_pretrained(self.name, **self.hub_arguments)

        pin_kernels(model)
        return model.eval()

    def check_loaded(self, model: Any, report: Mapping[str, Any]) -> None:
        """Validate a newly loaded model, and record in its config whether its embeddings are really tied.

        Args:
            model: The transformers model.
            report: transformers' loading info, which lists missing, mismatched and unexpected weights.

        Raises:
            UserError: If a weight is missing or has the wrong shape, the LM head is not linear, or the files contain
                quantization scales that were not applied.
        """
        mismatched_names = {entry[0] for entry in report["mismatched_keys"]}
        unloaded_names = sorted({*report["missing_keys"], *mismatched_names})
        if unloaded_names:
            raise UserError(
                f"{len(unloaded_names)} weight(s) are missing or of the wrong shape, such as {unloaded_names[0]}"
            )
        if not isinstance(model.get_output_embeddings(), nn.Linear):
            raise UserError("its head is not a linear layer")

        unused_names = sorted(report["unexpected_keys"])
        if unused_names:
            check_scales_were_applied(model, unused_names)
            log.warning(
                f"{self.role}.model: {len(unused_names)} weight(s) in the files are unused, such as {unused_names[0]}."
            )

        # A config has two tying flags, which can disagree. Both must be right when the model is saved.
        is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        model.config.tie_word_embeddings = is_tied
        model.config.get_text_config().tie_word_embeddings = is_tied

    def eos_ids(self, model: Any) -> set[int]:
        """Return the ids of all stop tokens that the model's files declare.

        They are the tokenizer's EOS, those in the generation config of the loaded `model`, and those with which its
        adapters and checkpoints were trained.
        """
        configured_ids = model.generation_config.eos_token_id
        if not isinstance(configured_ids, list):
            configured_ids = [configured_ids]
        eos_ids = {self.tokenizer.eos_token_id, *configured_ids} - {None}
        for holder in self.holders:
            eos_ids.update(holder.stop_ids)
        return eos_ids

    def same_weights(self, other: "PretrainedModel") -> bool:
        """Return whether both models load the same weights in the same way, and so round identically."""
        return (self.base_identity, self.adapter) == (other.base_identity, other.adapter)

    def check_template_kwargs(self, kwargs: Mapping[str, Any], setting: str) -> None:
        """Reject chat template keywords that opsd sets itself, and warn about those that the template never uses.

        A template silently ignores a keyword that it does not know. `setting` names the source of `kwargs` in messages.
        """
        template = str(kwargs.get("chat_template", self.family.processor.chat_template))
        for key in kwargs.keys() - {"chat_template"}:
            if key in ("add_generation_prompt", "continue_final_message", "tokenize"):
                raise UserError(f"{setting}.{key} cannot be set: opsd decides it for each prompt.")
            if not re.search(rf"\b{re.escape(key)}\b", template):
                log.warning(f"{setting}.{key} has no effect: the chat template of {self.name} does not read it.")

    def same_media_settings(self, other: "PretrainedModel") -> bool:
        """Return whether the image and video processors of both models have equal settings."""
        settings = [processor.to_dict() for processor in media_processors(self.family)]
        other_settings = [processor.to_dict() for processor in media_processors(other.family)]
        return settings == other_settings
