"""The trial of plug-ins on a real row with made-up samples, which records the values that each of them uses.

It runs before any weights are loaded, so a broken plug-in fails early, and the steps compute only what is needed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsd.config import Config
from opsd.data import Source, as_row, load_image
from opsd.errors import UserError
from opsd.models import PretrainedModel
from opsd.objectives import Term, TokenStats, call_token_weights
from opsd.plugins import STUDENT, Plugin, PluginInput, Sample, TokenBatch, Turn
from opsd.teacher import ContextPlugin
from opsd.types import Example

# The texts of each group's samples, and their rewards in the first group.
_TEXTS = ("It is 42.", "I think that it is 7.", "None of them.")
_REWARDS = (1.0, 0.0, 0.25)
_GROUP_SIZE = len(_TEXTS)


class PluginTrial:
    """A caller of plug-ins on two groups of three made-up samples. All samples of the second group are wrong."""

    def __init__(
        self,
        example: Example,
        student: PretrainedModel,
        config: Config,
        objectives: Sequence[str],
        device: torch.device,
        hidden_size: Callable[[Example, str], int],
    ) -> None:
        """Make up the samples.

        Args:
            example: The row that they answer.
            student: The student, for its tokenizer and the size of its LM head.
            config: The run's settings.
            objectives: The names of the run's objectives. Every sample is routed to all of them.
            device: The device on which the loss runs.
            hidden_size: Returns the hidden size of the model that a role stands for in an example.
        """
        self._example = example
        self._hidden_size = hidden_size
        self._width = student.head_width
        self._device = device
        self._used_inputs: set[PluginInput] = set()  # what the plug-in on trial has used so far
        self._generator = torch.Generator().manual_seed(0)

        row = as_row(example, example.student)
        tokenizer = student.tokenizer
        route = dict.fromkeys(objectives, 1.0)
        self._samples = []
        for index, text in enumerate(_TEXTS * 2):
            ids = (*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id or 0)
            # In a run with episodes most samples have two turns, since a plug-in may use a value only for later turns.
            has_two_turns = config.rollout.has_episodes and text != _TEXTS[-1]
            sample = Sample(
                row=row,
                index=index,
                group=index // _GROUP_SIZE,
                ids=ids * 2 if has_two_turns else ids,
                text=text,
                is_reference=False,
                objectives=route,
                tokenizer=tokenizer,
                _teachers=tuple(config.teachers),
                _read=self._make_up_value,
                _turns=_two_turns(text, len(ids)) if has_two_turns else (),
            )
            self._samples.append(sample)

    def try_objective(self, term: Term) -> Term:
        """Run a user's objective on random logits and hidden states, and return its term with what it used recorded."""
        token_samples = [sample for sample in self._samples for _ in sample.ids]
        ids = torch.tensor([token for sample in self._samples for token in sample.ids], device=self._device)
        positions = torch.cat([torch.arange(len(sample.ids)) for sample in self._samples]).to(self._device)
        token_count = len(ids)

        def random_logits(role: str) -> Tensor:
            self._used_inputs.add(PluginInput("logits", role))
            return torch.randn(token_count, self._width, generator=self._generator).to(self._device)

        def random_hidden(role: str) -> Tensor:
            self._used_inputs.add(PluginInput("hidden states", role))
            hidden_size = self._hidden_size(self._example, role)
            return torch.randn(token_count, hidden_size, generator=self._generator).to(self._device)

        stats = TokenStats.zeros(token_count, (), self._device, explained=False)
        batch = TokenBatch(
            ids=ids,
            positions=positions,
            samples=token_samples,
            step=1,
            _temperature=1.0,
            _old_logprobs=None,
            _ratio_clip=None,
            _logits=random_logits,
            _hidden=random_hidden,
            _log=stats.log_custom,
        )
        with self._recording():
            term.run(batch, torch.ones(token_count, device=self._device))

        reads_logits = any(plugin_input.what == "logits" for plugin_input in self._used_inputs)
        always_available = {PluginInput("logits", STUDENT), PluginInput("hidden states", STUDENT)}
        return replace(term, reads=frozenset(self._used_inputs - always_available), reads_logits=reads_logits)

    def try_token_weights(self, plugin: Plugin) -> frozenset[PluginInput]:
        """Call a token-weight function on the made-up samples, and return the values that it used."""
        with self._recording():
            call_token_weights(plugin, self._samples)
        return frozenset(self._used_inputs)

    def try_context(self, context: ContextPlugin, role: str) -> frozenset[PluginInput]:
        """Call a teacher's context on each made-up group, and return the values that it used.

        Raises:
            UserError: If it uses logprobs or the entropy, which a step computes only after the contexts have run.
        """
        view = self._example.views[role]
        with self._recording():
            for start in range(0, len(self._samples), _GROUP_SIZE):
                context.views_for_samples(self._example, view, self._samples[start : start + _GROUP_SIZE])
            used_kinds = {plugin_input.what for plugin_input in self._used_inputs}
            if "logprobs" in used_kinds:
                raise context.plugin.error("reads log-probabilities, which exist only once all teachers have prompts")
            if "entropy" in used_kinds:
                raise context.plugin.error("reads the entropy, which exists only once all teachers have prompts")
        return frozenset(self._used_inputs)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Start a new record of the values that a plug-in uses, and mark any `UserError` inside as the trial's."""
        self._used_inputs = set()
        try:
            yield
        except UserError as error:
            raise UserError(f"In a trial on made-up samples, {error}") from None

    def _make_up_value(self, sample: Sample, plugin_input: PluginInput) -> Any:
        """Record that a plug-in asked a sample for a value, such as its reward, and return a plausible one."""
        self._used_inputs.add(plugin_input)
        reward = 0.0
        advantage = 0.0
        if sample.group == 0:
            reward = _REWARDS[sample.index]
            advantage = reward - sum(_REWARDS) / len(_REWARDS)
        is_correct = reward >= 1
        values: Mapping[str, Any] = {
            "logprobs": -4 * torch.rand(len(sample.ids), generator=self._generator),
            "entropy": 4 * torch.rand(len(sample.ids), generator=self._generator),
            "reward": reward,
            "advantage": advantage,
            "correct": is_correct,
            "feedback": "" if is_correct else "That is wrong.",
        }
        return values[plugin_input.what]


def _two_turns(text: str, length: int) -> tuple[Turn, Turn]:
    """Make up an episode in which the student says the same `length` tokens twice, with an observation in between."""
    first_turn = Turn(text, slice(0, length), observation="Try again.")
    second_turn = Turn(text, slice(length, 2 * length))
    return first_turn, second_turn


def first_good_example(
    sources: Sequence[Source], role: str = STUDENT, add_views: Callable[[Example], Example] = lambda example: example
) -> Example | None:
    """Return the first example that has a view for `role`, and whose row and images load without an error.

    The result is None if there is no such example. The check of all rows, which comes later, then reports why.

    Args:
        sources: The training data.
        role: The role of the model that must be shown the example.
        add_views: Adds the teachers' views to an example.
    """
    for source in sources:
        for index in range(len(source)):
            with suppress(UserError):
                example = add_views(source.examples(index)[0])
                view = example.views.get(role)
                if view:
                    for image in {*example.student.images, *view.images}:
                        load_image(image)
                    return example
    return None
