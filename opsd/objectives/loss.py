"""The loss of one block of logits: it calls each objective, adds up their gradients, and fills in the metrics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.config import Config
from opsd.errors import UserError
from opsd.objectives.built_in import distil
from opsd.objectives.fusion import Fusion
from opsd.objectives.logits import likeliest_scored
from opsd.objectives.plugin_calls import TokenLosses
from opsd.objectives.sizes import piece_tokens, slices
from opsd.objectives.targets import Span
from opsd.objectives.terms import Term
from opsd.objectives.token_stats import Probabilities, TokenStats
from opsd.plugins import STUDENT, TEACHER, Sample, TokenBatch, sample_runs
from opsd.types import REPORTED_TOP_K, TopK

LogitsByRole = Callable[[str], Tensor]


class StudentBlock(NamedTuple):
    hidden: Tensor
    logits: Tensor


@dataclass
class BlockGradients:
    """What a block's objectives gave, beside the gradient in the logits itself."""

    is_in_logits: bool = False  # if not, that gradient is zero
    in_hidden: list[tuple[slice, Tensor]] = field(default_factory=list)  # of those that read the hidden states

    def note(self, tokens: slice, results: list[TokenLosses]) -> None:
        for result in results:
            self.is_in_logits |= result.logits_gradient is not None
            if result.hidden_gradient is not None:
                self.in_hidden.append((tokens, result.hidden_gradient))


@dataclass(frozen=True)
class Loss:
    """All that is the same for a step's chunks."""

    terms: Mapping[str, Term]
    config: Config
    width: int  # of the narrowest head
    step: int
    fusion: Fusion = field(default_factory=Fusion)
    explained_groups: int = 0  # for so many of the step's first groups it reports probabilities, for the run's report

    def write_gradient(
        self, student: StudentBlock, teacher_logits: LogitsByRole, span: Span, stats: TokenStats, gradient: Tensor
    ) -> BlockGradients:
        """Write the gradient of the tokens' weighted losses in the logits to `gradient`, and fill in `stats`.

        `gradient` may be the student's logits themselves, or have a narrower type.
        """
        size = piece_tokens(self.width, student.logits.device)

        def batch_of(piece: slice) -> TokenBatch:
            def logits(role: str) -> Tensor:
                return (student.logits if role == STUDENT else teacher_logits(role))[piece]

            return self._batch(student.hidden[piece], logits, span[piece], stats[piece])

        if stats.probabilities:
            for piece in self._explained_pieces(span, size):
                _note_probabilities(batch_of(piece), span.scored, stats.probabilities.of(piece))
        # These come first, while no gradient has overwritten a logit.
        block = slice(0, len(span))
        at_once = self._without_logits(span)
        block_results = [self._call(name, batch_of(block), span.weights[name], span, stats) for name in at_once]
        span = replace(span, weights={name: weights for name, weights in span.weights.items() if name not in at_once})

        found = BlockGradients()
        if self._is_plain_divergence(span):
            size = len(span)  # it keeps its own copies small
        for piece in slices(0, len(span), size):
            found.note(piece, self._take_piece(batch_of(piece), span[piece], stats[piece], gradient[piece]))
        found.note(block, block_results)
        for result in block_results:
            if result.logits_gradient is not None:  # it reads them on some calls after all
                gradient.add_(result.logits_gradient)
        return found

    def _without_logits(self, span: Span) -> list[str]:
        """List the objectives that need no logits, and so take a whole block in one call."""
        if self.config.loss.ratio_cap and span.old_logprobs is not None:
            return []  # the ratio that weighs them comes from the logits
        return [name for name in span.weights if not self.terms[name].reads_logits]

    def _is_plain_divergence(self, span: Span) -> bool:
        """Return whether one call of the plain divergence gives all that is wanted of a span."""
        terms = [self.terms[name] for name in span.weights]
        return len(terms) == 1 and terms[0].is_divergence and terms[0].writes_gradient and span.old_logprobs is None

    def _explained_pieces(self, span: Span, size: int) -> Iterator[slice]:
        start = 0
        for sample, tokens in sample_runs(span.samples):
            if sample.group < self.explained_groups:
                yield from slices(start, start + tokens, size)
            start += tokens

    def _batch(self, hidden: Tensor, logits: LogitsByRole, span: Span, stats: TokenStats) -> TokenBatch:
        config = self.config
        sample = span.samples[0]
        teacher_output = span.teacher(TEACHER) if span.scored else None
        return TokenBatch(
            ids=span.ids,
            positions=span.positions,
            samples=span.samples,
            step=self.step,
            _temperature=policy_temperature(sample, config),
            _old_logprobs=span.old_logprobs,
            _ratio_clip=config.loss.ratio_clip if config.clips_ratio and not sample.is_reference else None,
            _logits=logits,
            _hidden=lambda _: hidden,  # only plug-ins read a teacher's
            _log=stats.set_metric,
            _served=teacher_output if isinstance(teacher_output, TopK) else None,
            _fusion=self.fusion,
            _stop_class=teacher_output.stop_class if teacher_output else (),
        )

    def _take_piece(self, batch: TokenBatch, span: Span, stats: TokenStats, gradient: Tensor) -> list[TokenLosses]:
        self._measure(batch, span, stats)
        ratio_factor = self._ratio_factor(batch, span, stats)
        results = []
        for name, weights in span.weights.items():
            term = self.terms[name]
            if ratio_factor is not None:
                weights = weights * ratio_factor
            if term.writes_gradient and len(span.weights) == 1:
                loss = term.function(batch, weights, gradient)
                self._record(name, loss, weights, stats)
                return [TokenLosses(loss, gradient)]
            results.append(self._call(name, batch, weights, span, stats))
        if gradients := [result.logits_gradient for result in results if result.logits_gradient is not None]:
            gradient.copy_(reduce(Tensor.add, gradients))
        else:
            gradient.zero_()
        return results

    def _call(self, name: str, batch: TokenBatch, weights: Tensor, span: Span, stats: TokenStats) -> TokenLosses:
        term = self.terms[name]
        if term.is_plugin:
            weights = weights.clone()
            batch = _for_plugin(batch, span, stats, weights)
        result = term.run(batch, weights, stats.checks)
        self._record(name, result.loss, weights, stats)
        return result

    def _record(self, name: str, loss: Tensor, weights: Tensor, stats: TokenStats) -> None:
        stats.losses[name][:] = loss.double() * weights
        if self.terms[name].is_divergence:
            stats.divergence[:] = loss

    def _measure(self, batch: TokenBatch, span: Span, stats: TokenStats) -> None:
        """Fill in the metrics that no objective of this span gives."""
        if span.scored and not any(self.terms[name].is_divergence for name in span.weights):
            stats.divergence[:] = distil(batch, self.config)
        elif not span.scored and not span.samples[0].is_reference:
            logprobs = (batch.student_logits / batch._temperature).log_softmax(-1)
            stats.set_metric("entropy/student", -logprobs.exp().mul_(logprobs).sum(-1))

    def _ratio_factor(self, batch: TokenBatch, span: Span, stats: TokenStats) -> Tensor | None:
        """Log the ratio, and return SDPO's capped one, which has no gradient. PPO's is in `policy_gradient`."""
        if span.old_logprobs is None:
            return None
        ratio = (batch.logprobs - span.old_logprobs).exp()
        cap = self.config.loss.ratio_cap
        below, above = self.config.loss.ratio_clip
        stats.add_to_mean("ratio/mean", ratio)
        stats.add_to_mean("ratio/clipped", ratio > cap if cap else (ratio < 1 - below) | (ratio > 1 + above))
        return ratio.clamp(max=cap) if cap else None


def policy_temperature(sample: Sample, config: Config) -> float:
    """Return the temperature that a sample was drawn at, which a policy gradient must use. A demonstration has 1."""
    return 1.0 if sample.is_reference else config.rollout.temperature or 1.0


def _for_plugin(batch: TokenBatch, span: Span, stats: TokenStats, weights: Tensor) -> TokenBatch:
    """Return the batch as a user's objective gets it.

    A teacher has no hidden state for a token that it has not read, so reading its states sets those `weights` to zero.
    """

    def local_logits(role: str) -> Tensor:
        # Most of a served teacher's logits are made up, which only the built-in objectives allow for.
        if role != STUDENT and isinstance(span.teacher(role), TopK):
            raise UserError(f"it reads the logits of {role}, which is served and has none")
        return batch._logits(role)

    def hidden(role: str) -> Tensor:
        if role == STUDENT:
            return batch.student_hidden
        scores = span.teacher(role)
        if isinstance(scores, TopK):
            raise UserError(f"it reads the hidden states of {role}, which is served and has none")
        if scores.alignment is not None:
            weights.mul_(torch.from_numpy(scores.alignment.is_read).to(weights.device, non_blocking=True))
        return scores.hidden

    return replace(batch, _log=stats.log_custom, _logits=local_logits, _hidden=hidden)


def _note_probabilities(batch: TokenBatch, scored: bool, noted: Probabilities) -> None:
    noted.student[:] = batch.student_logits.softmax(-1).gather(1, batch.ids[:, None])[:, 0]
    if scored:
        teacher = batch.teacher_logits.softmax(-1)
        noted.teacher[:] = teacher.gather(1, batch.ids[:, None])[:, 0]
        served = batch._served
        if served and served.is_over_spans:
            return  # its likeliest tokens are none of the student's
        noted.top_ids[:] = likeliest_scored(served, teacher) if served else teacher.topk(REPORTED_TOP_K).indices
        noted.top_probabilities[:] = teacher.gather(1, noted.top_ids)
