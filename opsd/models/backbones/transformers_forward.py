"""Runs a transformers model's own code on one prompt, and takes the hidden states that reach its head."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.utils import ModelOutput

from opsd.errors import UserError, as_user_error
from opsd.models.layers.head import Head
from opsd.types import Completion, Prompt, Transcript


class TransformersForward:
    """Calls a model's own `forward`.

    It is no `nn.Module`, so that a backbone decides which of the model's modules an engine sees.
    """

    def __init__(self, model: Any) -> None:
        self.model, self._head = model, model.get_output_embeddings()
        self._device, self._dtype = self._head.weight.device, self._head.weight.dtype
        self._keep_offsets = [module for module in model.modules() if hasattr(module, "rope_deltas")]

    def logits(self, prompt: Prompt, completion: Completion) -> Tensor:
        """Those that predict `completion`, from the model's own head."""
        output = self.model(**self.inputs(prompt, completion[:-1]), use_cache=False, logits_to_keep=len(completion))
        return output.logits[0, -len(completion) :]

    def hidden(self, prompt: Prompt, completion: Completion | Transcript) -> Tensor:
        """Return the states that predict `completion`, or the prompt's last state if it is empty."""
        whole = Transcript.of(completion)
        # The last id predicts nothing. It is fed only if it may end an observation, whose marks need all of its ids.
        fed = whole if whole.illustrated else Transcript(whole.ids[:-1], whole.loss_mask[:-1])
        with _reading(prompt):
            states, _ = self.call(**self.inputs(prompt, fed), use_cache=False)
        # Counted from the end, since some models put tokens of their own before the prompt.
        return states[0, -len(fed) - 1 :][: max(1, len(whole))]

    def call(self, **inputs: Any) -> tuple[Tensor, Any]:
        """[sequences, tokens, hidden], and the model's output. No logits are computed."""
        seen = []

        def note(states: Tensor) -> Tensor:
            seen.append(states)
            return states.new_zeros(*states.shape[:-1], 1)

        with _replacing(self._head, note):
            output = self.model(**inputs, return_dict=True)
        return seen[0], output

    def inputs(self, prompt: Prompt, fed: Sequence[int] | Transcript = ()) -> dict[str, Tensor]:
        """Return the forward's arguments for a prompt and the tokens that follow it."""
        _require_causal_images(prompt, Transcript.of(fed))
        for module in self._keep_offsets:
            module.rope_deltas = None  # those of the prompt before, by which a prompt without images would be numbered
        whole = prompt.followed_by(fed)
        ids = whole.ids[None]
        inputs = {**whole.inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return {
            name: each.to(self._device, self._dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    @torch.no_grad()
    def measure_head(self) -> Head:
        """Finds the scale and the cap from what the model makes of known products, whatever its config calls them."""
        if self._device.type == "meta":  # a plan's trace, to which neither matters
            return Head(self._head.weight, self._head.bias)
        products = torch.linspace(-100, 100, self._head.out_features, device=self._device)
        products[:2] = products.new_tensor([2.0**-10, 2.0**30])
        ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        with _replacing(self._head, lambda _: products.clone()[None, None]):
            logits = self.model(input_ids=ids, use_cache=False).logits.flatten().float()
        scale, highest = float(logits[0] / products[0]), float(logits[1])
        cap = highest if highest < scale * float(products[1]) / 2 else None
        head = Head(self._head.weight, None, scale, cap)
        if logits.shape != products.shape or not torch.allclose(head.finish(products), logits, rtol=1e-5, atol=1e-5):
            raise UserError("it changes its head's output by more than a scale and a soft cap")
        return replace(head, bias=self._head.bias)


class TransformersCache:
    """A prompt in the model's own cache, read once for all samples that follow it."""

    def __init__(self, forward: TransformersForward, prompt: Prompt, fed: Sequence[int] | Transcript = ()) -> None:
        """Read a prompt, and the tokens that follow it so far."""
        self._forward = forward
        # `generate` knows which cache and positions a model needs. None of the checkpoint's settings may reach it.
        model = copy.copy(forward.model)
        model.generation_config = GenerationConfig()
        with _reading(prompt):
            self._ids, self._arguments = model.generate(
                **forward.inputs(prompt, fed), max_new_tokens=1, custom_generate=_prepared
            )
            self.hidden = self._feed(self._ids, self._arguments, is_first_iteration=True)  # [1, hidden]
        for name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL:
            self._arguments.pop(name, None)

    def advance(self, sources: Sequence[int], ids: Sequence[int]) -> Tensor:
        """[len(ids), hidden]. Each id continues the sequence that had the index in `sources` in the call before."""
        if list(sources) != list(range(len(self._ids))):
            rows = self._ids.new_tensor(sources)
            self._arguments["cache"].reorder_cache(rows)
            self._ids = self._ids[rows]
        self._ids = torch.cat([self._ids, self._ids.new_tensor(ids)[:, None]], dim=1)
        # All sequences have the same masks and positions, so these are kept for one.
        _, arguments = self._forward.model._expand_inputs_for_generation(len(ids), **self._arguments)
        return self._feed(self._ids, arguments, next_sequence_length=1)

    def extend(self, ids: Sequence[int]) -> None:
        """Feed several ids at once to a cache of one sequence, and leave the state after the last in `hidden`."""
        model = self._forward.model
        # The masks and positions already cover one more id. Some models can add only one at a time to theirs.
        for _ in ids[1:]:
            self._arguments = model._update_model_kwargs_for_generation(
                ModelOutput(), self._arguments, is_encoder_decoder=False
            )
        self._ids = torch.cat([self._ids, self._ids.new_tensor([ids])], dim=1)
        self.hidden = self._feed(self._ids, self._arguments, next_sequence_length=len(ids))

    def copy_of(self, row: int) -> Self:
        """Copy one of the sequences into a cache of its own, which can go on apart from the others."""
        rows = self._ids.new_tensor([row])
        states = copy.copy(self._arguments["cache"])
        states.layers = []
        for layer in self._arguments["cache"].layers:  # one at a time, so that the whole batch is never held twice
            states.layers.append(copy.deepcopy(layer))
            states.layers[-1].reorder_cache(rows)
        single = copy.copy(self)
        single._ids = self._ids[rows]
        single._arguments = self._arguments | {"cache": states}
        return single

    def _feed(self, ids: Tensor, arguments: dict[str, Any], **options: Any) -> Tensor:
        model = self._forward.model
        states, output = self._forward.call(**model.prepare_inputs_for_generation(ids, **options, **arguments))
        self._arguments = model._update_model_kwargs_for_generation(output, self._arguments, is_encoder_decoder=False)
        if self._arguments.get("cache") is None:
            raise UserError("it keeps no cache to sample through")
        return states[:, -1]


def _prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **arguments: Any,
) -> tuple[Tensor, dict[str, Any]]:
    """Takes the place of `generate`'s loop."""
    return input_ids, arguments


def _require_causal_images(prompt: Prompt, transcript: Transcript) -> None:
    """Refuse images in observations for a model that reads images by cross-attention, as Mllama does.

    Text before its first image attends to all images, so a later one would change the turns that were already sampled.
    """
    if any("cross_attention_mask" in observation.inputs for _, observation in transcript.illustrated):
        raise UserError(
            f"{prompt.origin}: an observation has an image, which this model cannot be trained on. Its cross-attention "
            "would show that image to the turns before it. Answer with text, or take another model."
        )


def _reading(prompt: Prompt) -> AbstractContextManager[None]:
    """A model can refuse what its processor took, as GLM-4V does an image beside a video."""
    return as_user_error(f"{prompt.origin}: the model's own forward fails", ValueError)


@contextmanager
def _replacing(head: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    head.forward = forward
    try:
        yield
    finally:
        del head.forward
