"""What one model takes, found by building it on the meta device and running the passes that a step would."""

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
    merged_bytes,
    quantize_skeleton,
    streamed_units,
    trial_prompt,
    weights_of,
)
from opsd.planning.tracing import META, Trace
from opsd.types import PackedSequence, Prompt

# Of each of two completions. Memory is linear in them on the packed path, which has no masks.
_TRACED_TOKENS = 129
# A recurrent layer is traced a chunk at a time, which would take minutes for a long prompt.
_LONGEST_RECURRENT_PROMPT = 512


class Cost(NamedTuple):
    kept: float  # bytes, from the end of the forward pass to the backward
    working: float  # the most bytes besides, at any moment
    flops: float  # without attention and the head

    @property
    def peak(self) -> float:
        return self.kept + self.working

    def above(self, other: "Cost", count: int = 1) -> "Cost":
        return Cost(*(max(0, larger - smaller) / count for larger, smaller in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Cost":
        return Cost(*(factor * figure for figure in self))


class LinearCost(NamedTuple):
    """Of a pass over some prompts like the traced one, and some completion tokens."""

    fixed: Cost
    prompt: Cost
    token: Cost

    def of(self, prompts: float, tokens: float) -> Cost:
        return Cost(*(fixed + prompts * prompt + tokens * token for fixed, prompt, token in zip(*self, strict=True)))


@dataclass(frozen=True)
class WeightCounts:
    """In elements of the model's dtype, so a quantized weight counts for its bytes. A store takes the `large` ones."""

    large: int
    other: int

    @property
    def total(self) -> int:
        return self.large + self.other


class Profile:
    def __init__(
        self,
        pretrained: PretrainedModel,
        dtype: torch.dtype,
        prompt: Prompt,
        tokens: int,
        trains: StudentSettings | None,
        has_episodes: bool = False,
    ) -> None:
        """`prompt` and `tokens` are the longest prompt and completion. `trains` is for the student and its copies."""
        self._has_episodes = has_episodes
        self._traced = _TRACED_TOKENS if pretrained.family.capabilities.packs_samples else max(3, tokens)
        self._pretrained, self.family = pretrained, pretrained.family
        self.prompt, self.itemsize = prompt, dtype.itemsize
        self._dtype, self._trains, self._costs = dtype, trains, dict[bool | None, LinearCost]()
        self._model = model = self._build()
        parts, units = self.family.parts(model), streamed_units(self.family, model)
        self._large, in_tower = weights_of(units), set() if self._tower is None else set(self._tower.parameters())
        self.trained = self._count(each for each in model.parameters() if each.requires_grad)
        self.frozen = self._count(each for each in model.parameters() if not (each.requires_grad or each in in_tower))
        self.frozen_adapter = self._count(weight for weight in _adapter_weights(model) if not weight.requires_grad)
        self.has_adapter = bool(_adapter_weights(model))
        self.frozen_tower = self._count(in_tower).total  # which no engine partitions
        self.largest_unit = max((self._count(each).total for each in units.values()), default=0)
        self.largest_weight = max(self._elements(weight) for weight in model.parameters())
        self.is_quantized = is_quantized(pretrained)
        self.trained_sizes = sorted((each.numel() for each in model.parameters() if each.requires_grad), reverse=True)
        self.head, self.hidden = parts.head.weight.numel(), parts.head.in_features
        self.trains_head = parts.head.weight.requires_grad
        self.is_tied = parts.head.weight is model.get_input_embeddings().weight
        self.vocabulary = len(parts.head.weight)
        self.layers = getattr(self.family.text_config, "num_hidden_layers", 1)
        self.weight_bytes = self.itemsize * (self.trained.total + self.frozen.total + self.frozen_tower)
        self.recurrent_state_tokens = getattr(self.family, "recurrent_state_tokens", 0)
        self.recurrent_state_bytes = self.recurrent_state_tokens * self.cached_elements * torch.bfloat16.itemsize

    @cached_property
    def merged_bytes(self) -> int:
        """Of the copies that `rollout.merge_weights` makes."""
        return merged_bytes(self.family, self._model)

    def _layer_width(self, kind: str) -> int:
        """Return the elements of a token's queries (`attention`) or keys (`key_value`) in one layer."""
        text = self.family.text_config
        heads = getattr(text, "num_attention_heads", 0)
        dim = getattr(text, "head_dim", None) or self.hidden // max(1, heads)
        return (getattr(text, f"num_{kind}_heads", None) or heads) * dim

    def _attention_width(self, kind: str) -> int:
        """Return the same over all layers that have attention."""
        layer_types = getattr(self.family.text_config, "layer_types", None) or []
        return (self.layers - layer_types.count("linear_attention")) * self._layer_width(kind)

    @property
    def cached_elements(self) -> int:
        """For each token."""
        return 2 * self._attention_width("key_value")

    @property
    def copied_token_bytes(self) -> int:
        """Of a key and a value in a layer's backward pass, with gradients that FlashAttention has for every head."""
        return 2 * self.itemsize * (2 * self._layer_width("key_value") + self._layer_width("attention"))

    def attention_flops(self, prompt: float, samples: int, tokens: int) -> float:
        pairs = prompt**2 / 2 + samples * tokens * (prompt + tokens / 2)
        return 4 * self._attention_width("attention") * pairs

    @cached_property
    def tower(self) -> Cost:
        """Of a frozen one, for the traced prompt. Its outputs are kept for a step."""
        return self._tower_cost(self.prompt)

    @cached_property
    def observing(self) -> Cost:
        """Of a frozen tower, for each token of an episode. Any of them may be an observed image's."""
        if self._observation is None:
            return Cost(0, 0, 0)
        return self._tower_cost(self._observation).times(1 / len(self._observation.image_positions))

    @cached_property
    def _observation(self) -> Prompt | None:
        """A small picture that stands for those of observations, if the model may be shown any."""
        may_see_images = self._has_episodes and self.family.takes and self.family.capabilities.runs_parts
        return trial_prompt(self.family) if may_see_images else None

    def _tower_cost(self, prompt: Prompt) -> Cost:
        if self._tower is None:
            return Cost(0, 0, 0)
        with self._tracing(), Trace() as trace:
            tower = FrozenTower(self._tower, 0)
            for image in prompt.images:
                tower(image)
        return Cost(trace.live, trace.peak - trace.live, trace.flops)

    def cost(self, checkpointing: bool | None = None) -> LinearCost:
        """Of a forward and a backward pass, without the weights' gradients. None is a pass without gradient."""
        if checkpointing not in self._costs:
            self._costs[checkpointing] = self._traced_cost(checkpointing)
        return self._costs[checkpointing]

    def _traced_cost(self, checkpointing: bool | None) -> LinearCost:
        model = self._build()
        if checkpointing:
            enable_activation_checkpointing(model)
        samples = 2 if self.family.capabilities.packs_samples else 1

        def trace(prompt: Prompt, tokens: int) -> Cost:
            packed = pack([(prompt, [(0,) * tokens] * samples)])
            with self._tracing():
                return self._trace(model, packed, backward=checkpointing is not None)

        prompt = self._prompt_to_trace()
        fixed = trace(_text_prompt(1), 1)
        with_prompt = trace(prompt, 2)
        with_tokens = trace(prompt, self._traced)
        token = with_tokens.above(with_prompt, samples * (self._traced - 2))
        if self._tower is None and self._observation is not None:  # a tower that trains reads observed images too
            observed = trace(self._observation, 2).above(fixed, len(self._observation.image_positions))
            token = Cost(max(token.kept, observed.kept), max(token.working, observed.working), token.flops)
        return LinearCost(fixed, with_prompt.above(fixed).times(len(self.prompt) / len(prompt)), token)

    def _prompt_to_trace(self) -> Prompt:
        """Return the longest prompt, or a shorter text where that stands for it and the whole would be slow."""
        is_slow = self.recurrent_state_tokens and len(self.prompt) > _LONGEST_RECURRENT_PROMPT
        runs_tower = self.prompt.images and self._tower is None
        if is_slow and not runs_tower and self.family.capabilities.packs_samples:
            return _text_prompt(_LONGEST_RECURRENT_PROMPT)
        return self.prompt

    def _trace(self, model: Any, packed: PackedSequence, backward: bool) -> Cost:
        tower = None if self._tower is None else FrozenTower(self._tower, 0)
        with Trace():  # whose count is dropped
            backbone = build_backbone(self.family, model, tower)
            if tower is not None:
                for image in packed.images:
                    tower(image)
        with Trace() as trace, torch.set_grad_enabled(backward):
            hidden = backbone(packed=packed)
            kept, trained = trace.live, [each for each in model.parameters() if each.requires_grad]
            if hidden.requires_grad:
                gradients = torch.autograd.grad(hidden, trained, torch.empty_like(hidden), allow_unused=True)
                for gradient in (each for each in gradients if each is not None):
                    trace.ignore(gradient)
        return Cost(kept, trace.peak - kept, trace.flops)

    @cached_property
    def _tower(self) -> torch.nn.Module | None:
        """A frozen one, on the packed path."""
        tower = self.family.parts(self._model).tower if self.family.capabilities.runs_parts else None
        return None if tower is None or any(each.requires_grad for each in tower.parameters()) else tower

    def _build(self) -> Any:
        model = self._pretrained.skeleton(self._dtype).to(META)
        quantize_skeleton(model, self._pretrained)
        if self._trains is None:
            with torch.device(META):
                attach_frozen(model, self._pretrained)
        else:
            with self._tracing(), Trace():
                targets = freeze_student(model, self._pretrained, self._trains)
            with torch.device(META):
                adapt_student(model, self._pretrained, targets, self._trains)
        # PEFT gives adapters their layer's type everywhere but on the meta device.
        for weight in _adapter_weights(model):
            weight.data = weight.data.to(self._dtype)
        return model

    def _count(self, weights: Iterable[Tensor]) -> WeightCounts:
        sizes = [(each in self._large, self._elements(each)) for each in weights]
        return WeightCounts(*(sum(size for is_large, size in sizes if is_large == kind) for kind in (True, False)))

    def _elements(self, weight: Tensor) -> int:
        return weight.numel() if weight.is_floating_point() else weight.nbytes // self.itemsize

    def _tracing(self) -> AbstractContextManager[None]:
        return as_user_error(f"{self._pretrained.role}.model: cannot work out its memory without its weights")


def _adapter_weights(model: Any) -> list[Tensor]:
    return [weight for name, weight in model.named_parameters() if ".lora_" in name]


def _text_prompt(tokens: int) -> Prompt:
    return Prompt(torch.zeros(tokens, dtype=torch.long), images=(), placeholder_ids=())
