"""One model's sizes, activations and FLOPs, measured by building and running it on the meta device."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsd.batching import pack
from opsd.config import StudentSettings
from opsd.errors import as_user_error
from opsd.models import (
    FrozenTower,
    PretrainedModel,
    adapt_student,
    attach_frozen,
    build_backbone,
    enable_activation_checkpointing,
    freeze_student,
    is_quantized,
    merged_weights_bytes,
    quantize_skeleton,
    streamed_units,
    trial_prompt,
    weights_of_units,
)
from opsd.planning.tracing import META, MetaTrace
from opsd.types import PackedSequence, Prompt

# The length of each of the two completions that are traced on the packed path. That path builds no attention masks, so
# its memory is linear in the length, and can be extrapolated.
_TRACED_COMPLETION_TOKENS = 129
# A recurrent layer is traced one chunk at a time, which would take minutes for a longer prompt.
_MAX_TRACED_RECURRENT_PROMPT = 512


class Cost(NamedTuple):
    """The activation memory and the FLOPs of running a model on some input.

    Attributes:
        kept: The bytes that are still allocated after the forward pass, such as those saved for the backward pass.
        working: The most bytes that are allocated besides, at any moment.
        flops: The FLOPs of the matrix products, without attention and the LM head.
    """

    kept: float
    working: float
    flops: float

    @property
    def peak(self) -> float:
        """The most bytes that are allocated at any moment."""
        return self.kept + self.working

    def increase_over(self, baseline: "Cost", units: int = 1) -> "Cost":
        """Return by how much each figure exceeds the baseline's, divided by `units`, and never less than 0."""
        return Cost(
            kept=max(0, self.kept - baseline.kept) / units,
            working=max(0, self.working - baseline.working) / units,
            flops=max(0, self.flops - baseline.flops) / units,
        )

    def scaled(self, factor: float) -> "Cost":
        """Return this cost with every figure multiplied by `factor`."""
        return Cost(factor * self.kept, factor * self.working, factor * self.flops)


_NO_COST = Cost(0, 0, 0)


class LinearCost(NamedTuple):
    """The `Cost` of running a model, as a linear function of its input's size.

    Attributes:
        fixed: The cost of the smallest input.
        prompt: The cost of each prompt that is as long as the longest.
        token: The cost of each completion token.
    """

    fixed: Cost
    prompt: Cost
    token: Cost

    def of(self, prompts: float, tokens: float) -> Cost:
        """Return the cost of an input with this many longest `prompts` and this many completion `tokens`."""
        return Cost(
            kept=self.fixed.kept + prompts * self.prompt.kept + tokens * self.token.kept,
            working=self.fixed.working + prompts * self.prompt.working + tokens * self.token.working,
            flops=self.fixed.flops + prompts * self.prompt.flops + tokens * self.token.flops,
        )


@dataclass(frozen=True)
class WeightCounts:
    """The size of a set of weights, in elements of the model's dtype. A quantized weight counts for its bytes."""

    large: int  # the decoder's matrices, which a `WeightStore` can offload or partition
    other: int

    @property
    def total(self) -> int:
        """The elements of the large and the other weights together."""
        return self.large + self.other


class Profile:
    """The sizes of one model's weights, and the cost of running it. It needs the model's config, but not its weights.

    Sizes are in elements of the model's dtype, unless their name says bytes.

    Attributes:
        family: The model's family.
        prompt: The longest prompt that the model gets in the run.
        itemsize: The bytes of one element.
        trained: The weights that train.
        frozen: The weights that do not, except those of a frozen vision tower.
        frozen_adapter: The LoRA weights among `frozen`.
        frozen_tower: The size of the vision tower if it is frozen, and otherwise 0. No engine partitions it.
        weight_bytes: The bytes of all weights.
        trained_sizes: The size of each weight that trains, largest first.
        largest_weight: The size of the largest weight.
        largest_unit: The size of the largest set of weights that is fetched together when the model is streamed.
        head: The size of the LM head.
        vocabulary: The number of rows of the LM head.
        recurrent_state_tokens: The size of one sample's recurrent states, in tokens of the KV cache.
        recurrent_state_bytes: The same in bytes.
    """

    def __init__(
        self,
        pretrained: PretrainedModel,
        dtype: torch.dtype,
        prompt: Prompt,
        max_new_tokens: int,
        student_settings: StudentSettings | None,
        has_episodes: bool = False,
    ) -> None:
        """Build the model on the meta device, and count its weights. Costs are traced later, on demand.

        Args:
            pretrained: The model to profile.
            dtype: The dtype that it runs in.
            prompt: Its longest prompt.
            max_new_tokens: The length of its longest completion.
            student_settings: For the student and its copies, which weights train. None for a frozen model.
            has_episodes: Whether its samples are episodes, whose observations may have images.
        """
        self._pretrained = pretrained
        self._dtype = dtype
        self._student_settings = student_settings
        self._has_episodes = has_episodes
        self._costs: dict[bool | None, LinearCost] = {}  # by the argument of `cost`
        self.family = pretrained.family
        self.prompt = prompt
        self.itemsize = dtype.itemsize
        is_packed = self.family.capabilities.packs_samples
        self._traced_tokens = _TRACED_COMPLETION_TOKENS if is_packed else max(3, max_new_tokens)

        self._model = self._build_on_meta()
        head = self.family.parts(self._model).head
        units = streamed_units(self.family, self._model)
        self._large_weights = weights_of_units(units)
        weights = list(self._model.parameters())
        tower_weights = set() if self._frozen_tower is None else set(self._frozen_tower.parameters())
        trained_weights = [weight for weight in weights if weight.requires_grad]
        frozen_weights = [weight for weight in weights if not weight.requires_grad and weight not in tower_weights]
        adapter_weights = _adapter_weights(self._model)

        self.trained = self._count_weights(trained_weights)
        self.frozen = self._count_weights(frozen_weights)
        self.frozen_adapter = self._count_weights(weight for weight in adapter_weights if not weight.requires_grad)
        self.frozen_tower = self._count_weights(tower_weights).total
        self.weight_bytes = self.itemsize * (self.trained.total + self.frozen.total + self.frozen_tower)
        self.trained_sizes = sorted((weight.numel() for weight in trained_weights), reverse=True)
        self.largest_weight = max(self._size_of(weight) for weight in weights)
        self.largest_unit = max((self._count_weights(unit).total for unit in units.values()), default=0)
        self.has_adapter = bool(adapter_weights)
        self.is_quantized = is_quantized(pretrained)

        self.head = head.weight.numel()
        self.hidden_size = head.in_features
        self.vocabulary = len(head.weight)
        self.trains_head = head.weight.requires_grad
        self.has_tied_head = head.weight is self._model.get_input_embeddings().weight
        self.num_layers = getattr(self.family.text_config, "num_hidden_layers", 1)
        self.recurrent_state_tokens = getattr(self.family, "recurrent_state_tokens", 0)
        self.recurrent_state_bytes = self.recurrent_state_tokens * self.kv_elements_per_token * torch.bfloat16.itemsize

    @cached_property
    def merged_weights_bytes(self) -> int:
        """The bytes of the weight copies that `rollout.merge_weights` makes for decoding."""
        return merged_weights_bytes(self.family, self._model)

    @property
    def _num_query_heads(self) -> int:
        """The number of attention heads in a layer, or 0 for a model without attention."""
        return getattr(self.family.text_config, "num_attention_heads", 0)

    @property
    def _head_dim(self) -> int:
        """The size of one attention head."""
        return getattr(self.family.text_config, "head_dim", None) or self.hidden_size // max(1, self._num_query_heads)

    @property
    def _query_width(self) -> int:
        """The number of elements in one token's queries in one layer."""
        return self._num_query_heads * self._head_dim

    @property
    def _key_width(self) -> int:
        """The number of elements in one token's keys in one layer."""
        num_key_heads = getattr(self.family.text_config, "num_key_value_heads", None) or self._num_query_heads
        return num_key_heads * self._head_dim

    @property
    def _num_attention_layers(self) -> int:
        """The number of layers that have attention, which leaves out the recurrent ones."""
        layer_types = getattr(self.family.text_config, "layer_types", None) or []
        return self.num_layers - layer_types.count("linear_attention")

    @property
    def kv_elements_per_token(self) -> int:
        """The number of elements that one token takes in the KV cache: its keys and values in all layers."""
        return 2 * self._num_attention_layers * self._key_width

    @property
    def bytes_per_copied_token(self) -> int:
        """The bytes that one layer's backward pass needs for each prompt token that attention copies for a sample.

        They are for its key and value with their gradients, which FlashAttention first computes for every query head.
        """
        return 2 * self.itemsize * (2 * self._key_width + self._query_width)

    def attention_flops(self, prompt_length: float, samples: int, completion_length: int) -> float:
        """Return the FLOPs of causal attention in a forward pass over one prompt and `samples` completions of it."""
        prompt_pairs = prompt_length**2 / 2  # of a query and a key
        completion_pairs = samples * completion_length * (prompt_length + completion_length / 2)
        return 4 * self._num_attention_layers * self._query_width * (prompt_pairs + completion_pairs)

    @cached_property
    def tower_cost(self) -> Cost:
        """The cost of a frozen vision tower on the longest prompt's images. Its outputs are kept for a whole step."""
        return self._trace_frozen_tower(self.prompt)

    @cached_property
    def tower_cost_per_episode_token(self) -> Cost:
        """The cost of a frozen vision tower per token of an episode, since any token may be an observed image's."""
        if self._sample_observation is None:
            return _NO_COST
        image_tokens = len(self._sample_observation.image_positions)
        return self._trace_frozen_tower(self._sample_observation).scaled(1 / image_tokens)

    @cached_property
    def _sample_observation(self) -> Prompt | None:
        """A prompt with a small image that stands in for observations, or None if the model can observe no images."""
        may_observe_images = self._has_episodes and self.family.modalities and self.family.capabilities.runs_parts
        return trial_prompt(self.family) if may_observe_images else None

    def _trace_frozen_tower(self, prompt: Prompt) -> Cost:
        """Measure the cost of the frozen vision tower on a prompt's images. It is zero if there is no such tower."""
        if self._frozen_tower is None:
            return _NO_COST
        with self._explain_trace_errors(), MetaTrace() as trace:
            tower = FrozenTower(self._frozen_tower, 0)
            for image in prompt.images:
                tower(image)
        return Cost(trace.live_bytes, trace.peak_bytes - trace.live_bytes, trace.flops)

    def cost(self, checkpointing: bool | None = None) -> LinearCost:
        """Return the cost of running the model, as a linear function of the input's size. It is traced once and cached.

        Args:
            checkpointing: None for a forward pass without gradients. Otherwise the cost is that of a forward and a
                backward pass, with or without activation checkpointing. It leaves out the weights' gradients.
        """
        if checkpointing not in self._costs:
            self._costs[checkpointing] = self._fit_linear_cost(checkpointing)
        return self._costs[checkpointing]

    def _fit_linear_cost(self, checkpointing: bool | None) -> LinearCost:
        """Derive the fixed, per-prompt and per-token cost from the differences between three traced inputs.

        They are a minimal input, the longest prompt with short completions, and that prompt with long completions.
        `checkpointing` is None for a forward pass without gradients.
        """
        model = self._build_on_meta()
        if checkpointing:
            enable_activation_checkpointing(model)
        samples = 2 if self.family.capabilities.packs_samples else 1

        def trace_group(prompt: Prompt, completion_length: int) -> Cost:
            completions = [(0,) * completion_length] * samples
            packed = pack([(prompt, completions)])
            with self._explain_trace_errors():
                return self._trace(model, packed, backward=checkpointing is not None)

        prompt = self._prompt_to_trace()
        fixed = trace_group(_text_prompt(1), 1)
        with_prompt = trace_group(prompt, 2)
        with_completions = trace_group(prompt, self._traced_tokens)
        per_prompt = with_prompt.increase_over(fixed).scaled(len(self.prompt) / len(prompt))
        per_token = with_completions.increase_over(with_prompt, units=samples * (self._traced_tokens - 2))

        # A vision tower that trains also runs on observed images, to which any token of an episode may belong.
        observation = self._sample_observation if self._frozen_tower is None else None
        if observation is not None:
            per_image_token = trace_group(observation, 2).increase_over(fixed, units=len(observation.image_positions))
            per_token = Cost(
                kept=max(per_token.kept, per_image_token.kept),
                working=max(per_token.working, per_image_token.working),
                flops=per_token.flops,
            )
        return LinearCost(fixed, per_prompt, per_token)

    def _prompt_to_trace(self) -> Prompt:
        """Return the longest prompt, or a shorter text to extrapolate from if a recurrent model would be slow."""
        is_slow = self.recurrent_state_tokens and len(self.prompt) > _MAX_TRACED_RECURRENT_PROMPT
        needs_images = self.prompt.images and self._frozen_tower is None  # the trace then includes the vision tower
        if is_slow and not needs_images and self.family.capabilities.packs_samples:
            return _text_prompt(_MAX_TRACED_RECURRENT_PROMPT)
        return self.prompt

    def _trace(self, model: Any, packed: PackedSequence, backward: bool) -> Cost:
        """Run a meta-device model on one packed sequence, with a backward pass if asked, and measure its cost.

        A frozen vision tower and the weights' gradients are not counted.
        """
        tower = None if self._frozen_tower is None else FrozenTower(self._frozen_tower, 0)
        with MetaTrace():  # its counts are discarded. The tower caches its outputs for the forward pass below.
            backbone = build_backbone(self.family, model, tower)
            if tower is not None:
                for image in packed.images:
                    tower(image)

        with MetaTrace() as trace, torch.set_grad_enabled(backward):
            hidden = backbone(packed=packed)
            kept_bytes = trace.live_bytes
            if hidden.requires_grad:
                trained_weights = [weight for weight in model.parameters() if weight.requires_grad]
                gradients = torch.autograd.grad(hidden, trained_weights, torch.empty_like(hidden), allow_unused=True)
                for gradient in gradients:
                    if gradient is not None:
                        trace.ignore(gradient)
        return Cost(kept_bytes, trace.peak_bytes - kept_bytes, trace.flops)

    @cached_property
    def _frozen_tower(self) -> torch.nn.Module | None:
        """The vision tower if it is frozen and opsd runs it by itself, as on the packed path. Otherwise None."""
        if not self.family.capabilities.runs_parts:
            return None
        tower = self.family.parts(self._model).tower
        if tower is None or any(weight.requires_grad for weight in tower.parameters()):
            return None
        return tower

    def _build_on_meta(self) -> Any:
        """Build the model on the meta device as a run would: quantized, with adapters, and partly frozen."""
        model = self._pretrained.skeleton(self._dtype).to(META)
        quantize_skeleton(model, self._pretrained)
        if self._student_settings is None:
            with torch.device(META):
                attach_frozen(model, self._pretrained)
        else:
            with self._explain_trace_errors(), MetaTrace():
                lora_targets = freeze_student(model, self._pretrained, self._student_settings)
            with torch.device(META):
                adapt_student(model, self._pretrained, lora_targets, self._student_settings)
        # PEFT gives an adapter its layer's dtype everywhere but on the meta device.
        for weight in _adapter_weights(model):
            weight.data = weight.data.to(self._dtype)
        return model

    def _count_weights(self, weights: Iterable[Tensor]) -> WeightCounts:
        """Add up the sizes of some weights, separately for the decoder's large matrices and for all others."""
        large_elements = 0
        other_elements = 0
        for weight in weights:
            if weight in self._large_weights:
                large_elements += self._size_of(weight)
            else:
                other_elements += self._size_of(weight)
        return WeightCounts(large_elements, other_elements)

    def _size_of(self, weight: Tensor) -> int:
        """Return a weight's size in elements of the model's dtype. A quantized weight is converted by its bytes."""
        return weight.numel() if weight.is_floating_point() else weight.nbytes // self.itemsize

    def _explain_trace_errors(self) -> AbstractContextManager[None]:
        """Return a context that turns a failure to run on the meta device into a `UserError` that names the model."""
        return as_user_error(f"{self._pretrained.role}.model: cannot work out its memory without its weights")


def _adapter_weights(model: Any) -> list[Tensor]:
    """Return the weights of a model's LoRA adapters."""
    return [weight for name, weight in model.named_parameters() if ".lora_" in name]


def _text_prompt(tokens: int) -> Prompt:
    """Return a dummy prompt of this many tokens, without images."""
    return Prompt(torch.zeros(tokens, dtype=torch.long), images=(), placeholder_ids=())
