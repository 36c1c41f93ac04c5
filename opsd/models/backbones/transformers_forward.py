"""Running a transformers model's own forward on one prompt, and capturing the hidden states that reach its LM head."""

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
    """A wrapper that calls a transformers model's own `forward` on one sample.

    It is not an `nn.Module`, so that the backbone decides which of the model's modules the training engine sees.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self._head = model.get_output_embeddings()
        self._device = self._head.weight.device
        self._dtype = self._head.weight.dtype
        self._modules_with_rope_deltas = [module for module in model.modules() if hasattr(module, "rope_deltas")]

    def logits(self, prompt: Prompt, completion: Completion) -> Tensor:
        """Return the logits that predict each token of `completion`, [tokens, vocab], from the model's own LM head."""
        inputs = self.inputs(prompt, completion[:-1])
        output = self.model(**inputs, use_cache=False, logits_to_keep=len(completion))
        return output.logits[0, -len(completion) :]

    def hidden(self, prompt: Prompt, completion: Completion | Transcript) -> Tensor:
        """Return the hidden states that predict each token of `completion`, as [tokens, hidden].

        For an empty completion, the result is the prompt's last state, [1, hidden].
        """
        transcript = Transcript.of(completion)
        # The last id predicts nothing, so it is dropped. With images it stays, since it may end an observation, whose
        # per-token inputs need all of its ids.
        continuation = transcript
        if not transcript.image_observations:
            continuation = Transcript(transcript.ids[:-1], transcript.loss_mask[:-1])
        with _forward_errors(prompt):
            states, _ = self.call(**self.inputs(prompt, continuation), use_cache=False)  # [1, all tokens, hidden]

        # The states are counted from the end, since some models put tokens of their own before the prompt.
        from_last_prompt_token = states[0, -len(continuation) - 1 :]
        return from_last_prompt_token[: max(1, len(transcript))]

    def call(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Call the model with its LM head disabled, so that no logits are computed.

        Returns:
            The hidden states that would enter the head, [sequences, tokens, hidden], and the model's output object.
        """
        captured = []

        def capture(states: Tensor) -> Tensor:
            captured.append(states)
            return states.new_zeros(*states.shape[:-1], 1)

        with _replaced_forward(self._head, capture):
            output = self.model(**inputs, return_dict=True)
        return captured[0], output

    def inputs(self, prompt: Prompt, continuation: Sequence[int] | Transcript = ()) -> dict[str, Tensor]:
        """Build the model's keyword arguments for a prompt and the tokens after it, as a batch of one on its device.

        This also clears the position offsets that Qwen-VL models keep from their previous call.
        """
        _reject_cross_attended_observations(prompt, Transcript.of(continuation))
        for module in self._modules_with_rope_deltas:
            module.rope_deltas = None  # a prompt without images would otherwise be numbered with the old offsets

        sequence = prompt.followed_by(continuation)
        ids = sequence.ids[None]  # [1, tokens]
        host_inputs = {**sequence.inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs = {}
        for name, tensor in host_inputs.items():
            dtype = self._dtype if tensor.is_floating_point() else None
            inputs[name] = tensor.to(self._device, dtype)
        return inputs

    @torch.no_grad()
    def measure_head(self) -> Head:
        """Return the model's LM head, with the scale and soft cap that the model applies to its logits.

        Configs name these differently, so they are measured: the head's output is replaced with known values, which are
        compared with the logits that the model returns.

        Raises:
            UserError: If the model transforms its logits in any other way.
        """
        if self._device.type == "meta":  # the planner's trace, to which neither matters
            return Head(self._head.weight, self._head.bias)

        # A tiny value reveals the scale, a huge one the cap, and the rest verify the formula.
        probe = torch.linspace(-100, 100, self._head.out_features, device=self._device)  # [vocab]
        probe[:2] = probe.new_tensor([2.0**-10, 2.0**30])
        ids = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        with _replaced_forward(self._head, lambda _: probe.clone()[None, None]):
            logits = self.model(input_ids=ids, use_cache=False).logits.flatten().float()

        scale = float(logits[0] / probe[0])
        largest_logit = float(logits[1])
        is_capped = largest_logit < scale * float(probe[1]) / 2
        head = Head(self._head.weight, bias=None, scale=scale, cap=largest_logit if is_capped else None)
        if logits.shape != probe.shape or not torch.allclose(head.to_logits_(probe), logits, rtol=1e-5, atol=1e-5):
            raise UserError("it changes its head's output by more than a scale and a soft cap")
        return replace(head, bias=self._head.bias)


class TransformersCache:
    """A prompt in transformers' own KV cache, prefilled once for all samples that continue it.

    Attributes:
        hidden: The hidden state of the last token, [1, hidden], after the prefill or after `extend`.
    """

    def __init__(
        self, forward: TransformersForward, prompt: Prompt, continuation: Sequence[int] | Transcript = ()
    ) -> None:
        """Prefill the cache with a prompt and any tokens that already follow it."""
        self._forward = forward
        # `generate` is used to set up the cache and positions that the model needs. It runs on a copy with a default
        # generation config, so that none of the model's sampling settings apply.
        model = copy.copy(forward.model)
        model.generation_config = GenerationConfig()
        with _forward_errors(prompt):
            self._ids, self._model_kwargs = model.generate(
                **forward.inputs(prompt, continuation), max_new_tokens=1, custom_generate=_return_prepared_inputs
            )
            self.hidden = self._run_model(self._ids, self._model_kwargs, is_first_iteration=True)
        for name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL:
            self._model_kwargs.pop(name, None)

    def advance(self, sources: Sequence[int], ids: Sequence[int]) -> Tensor:
        """Run one decoding step, and return the new hidden state of each sequence, as [len(ids), hidden].

        `ids[i]` is appended to the sequence that was at row `sources[i]` before this call. So a repeated source
        branches a sequence, and an omitted one ends it.
        """
        keeps_all_rows = list(sources) == list(range(len(self._ids)))
        if not keeps_all_rows:
            rows = self._ids.new_tensor(sources)
            self._model_kwargs["cache"].reorder_cache(rows)
            self._ids = self._ids[rows]
        self._ids = torch.cat([self._ids, self._ids.new_tensor(ids)[:, None]], dim=1)  # [sequences, tokens]
        # All sequences have the same masks and positions, so these are stored once, and expanded for each call.
        _, batch_kwargs = self._forward.model._expand_inputs_for_generation(len(ids), **self._model_kwargs)
        return self._run_model(self._ids, batch_kwargs, next_sequence_length=1)

    def extend(self, ids: Sequence[int]) -> None:
        """Append several ids to a cache of one sequence in one forward pass, and set `hidden` to the last state."""
        model = self._forward.model
        # The masks and positions already cover one more id. Some models can extend theirs only one id at a time.
        for _ in ids[1:]:
            self._model_kwargs = model._update_model_kwargs_for_generation(
                ModelOutput(), self._model_kwargs, is_encoder_decoder=False
            )
        self._ids = torch.cat([self._ids, self._ids.new_tensor([ids])], dim=1)  # [1, tokens]
        self.hidden = self._run_model(self._ids, self._model_kwargs, next_sequence_length=len(ids))

    def copy_of(self, row: int) -> Self:
        """Copy the sequence at `row` into a cache of its own, which can continue independently of the others."""
        rows = self._ids.new_tensor([row])
        batch_cache = self._model_kwargs["cache"]
        single_cache = copy.copy(batch_cache)
        single_cache.layers = []
        for layer in batch_cache.layers:  # one at a time, so that the whole batch is never in memory twice
            layer_copy = copy.deepcopy(layer)
            layer_copy.reorder_cache(rows)
            single_cache.layers.append(layer_copy)

        single = copy.copy(self)
        single._ids = self._ids[rows]
        single._model_kwargs = self._model_kwargs | {"cache": single_cache}
        return single

    def _run_model(self, ids: Tensor, model_kwargs: dict[str, Any], **options: Any) -> Tensor:
        """Run the model on the uncached end of `ids`, [sequences, tokens], as one iteration of `generate` would.

        This updates the stored cache, masks and positions, and returns the last hidden states, [sequences, hidden].
        """
        model = self._forward.model
        inputs = model.prepare_inputs_for_generation(ids, **options, **model_kwargs)
        states, output = self._forward.call(**inputs)
        self._model_kwargs = model._update_model_kwargs_for_generation(
            output, self._model_kwargs, is_encoder_decoder=False
        )
        if self._model_kwargs.get("cache") is None:
            raise UserError("it keeps no cache to sample through")
        return states[:, -1]


def _return_prepared_inputs(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> tuple[Tensor, dict[str, Any]]:
    """Replace the decoding loop of `generate`, so that it just returns the ids and model arguments that it prepared."""
    return input_ids, model_kwargs


def _reject_cross_attended_observations(prompt: Prompt, transcript: Transcript) -> None:
    """Raise a `UserError` if an observation has an image, and the model sees images by cross-attention, as Mllama does.

    In such a model, text before the first image attends to all images. So a later image would change the turns that
    were already sampled.
    """
    if any("cross_attention_mask" in observation.inputs for _, observation in transcript.image_observations):
        raise UserError(
            f"{prompt.origin}: an observation has an image, which this model cannot be trained on. Its cross-attention "
            "would show that image to the turns before it. Answer with text, or take another model."
        )


def _forward_errors(prompt: Prompt) -> AbstractContextManager[None]:
    """Return a context manager that reports a `ValueError` from the model as a `UserError` about this prompt's row.

    A model can reject what its processor accepted, as GLM-4V does for an image beside a video.
    """
    return as_user_error(f"{prompt.origin}: the model's own forward fails", ValueError)


@contextmanager
def _replaced_forward(head: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Temporarily make the LM head call `forward` in place of its own method."""
    head.forward = forward
    try:
        yield
    finally:
        del head.forward
