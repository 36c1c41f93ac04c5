"""The loss of one block of logits: it calls each objective, sums their gradients, and records the metrics."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from opsd.config import Config
from opsd.errors import UserError
from opsd.objectives.built_in import distil
from opsd.objectives.fusion import DivergenceKernels
from opsd.objectives.logits import likeliest_scored
from opsd.objectives.plugin_calls import TokenLosses
from opsd.objectives.sizes import piece_tokens, slices
from opsd.objectives.targets import LossSpan
from opsd.objectives.terms import Term
from opsd.objectives.token_stats import Probabilities, TokenStats
from opsd.plugins import STUDENT, TEACHER, Sample, TokenBatch, count_tokens_by_sample
from opsd.types import REPORTED_TOP_K, TopK

LogitsByRole = Callable[[str], Tensor]  # returns [tokens, vocab] for a model's role


class StudentBlock(NamedTuple):
    """The student's outputs for one block of tokens."""

    hidden: Tensor  # [tokens, hidden]
    logits: Tensor  # [tokens, vocab]


@dataclass
class BlockGradients:
    """A summary of the gradients that a block's objectives produced, besides the one written for the logits.

    Attributes:
        has_logits_gradient: Whether any objective depends on the student's logits. If not, that gradient is zero.
        hidden_gradients: The gradients of objectives that use the hidden states directly, each as a slice of the
            block's tokens and a [tokens, hidden] tensor.
    """

    has_logits_gradient: bool = False
    hidden_gradients: list[tuple[slice, Tensor]] = field(default_factory=list)

    def add(self, tokens: slice, results: list[TokenLosses]) -> None:
        """Record the objectives' results for a slice of the block's tokens."""
        for result in results:
            if result.logits_gradient is not None:
                self.has_logits_gradient = True
            if result.hidden_gradient is not None:
                self.hidden_gradients.append((tokens, result.hidden_gradient))


@dataclass(frozen=True)
class Loss:
    """An update's objectives and settings, which it evaluates on one block of logits at a time.

    Attributes:
        terms: The run's terms, by the name of their objective.
        config: The run's settings.
        width: How many logits the loss uses, which is the size of the narrowest LM head.
        step: The number of the step, counting from 1.
        fusion: The run's compiled divergences.
        explained_groups: For this many of the step's first groups, each token's probabilities are kept for the report.
    """

    terms: Mapping[str, Term]
    config: Config
    width: int
    step: int
    fusion: DivergenceKernels = field(default_factory=DivergenceKernels)
    explained_groups: int = 0

    def write_gradient(
        self, student: StudentBlock, teacher_logits: LogitsByRole, span: LossSpan, stats: TokenStats, gradient: Tensor
    ) -> BlockGradients:
        """Evaluate the objectives on one block of tokens, and write their gradient with respect to the logits.

        Most objectives are called on one small piece of the block at a time, which keeps their temporaries small.

        Args:
            student: The student's hidden states and logits.
            teacher_logits: Returns a teacher's logits for the block, by role.
            span: The block's tokens, with their weights under each objective.
            stats: Filled in with each token's losses and metrics.
            gradient: [tokens, vocab], overwritten with the gradient of the weighted sum of all losses. It may have a
                narrower dtype than the student's logits, or be the same memory.
        """
        piece_size = piece_tokens(self.width, student.logits.device)

        def batch_for(piece: slice) -> TokenBatch:
            def piece_logits(role: str) -> Tensor:
                block_logits = student.logits if role == STUDENT else teacher_logits(role)
                return block_logits[piece]

            return self._make_batch(student.hidden[piece], piece_logits, span[piece], stats[piece])

        # The report and the whole-block objectives come first, while no gradient has overwritten a logit.
        if stats.probabilities:
            for piece in self._reported_pieces(span, piece_size):
                _record_probabilities(batch_for(piece), span.scored, stats.probabilities.select(piece))
        whole_block = slice(0, len(span))
        whole_block_names = self._objectives_without_logits(span)
        whole_block_results = [
            self._call_objective(name, batch_for(whole_block), span.weights[name], span, stats)
            for name in whole_block_names
        ]

        # The other objectives run piece by piece.
        remaining_weights = {name: weights for name, weights in span.weights.items() if name not in whole_block_names}
        span = replace(span, weights=remaining_weights)
        if self._has_only_plain_divergence(span):
            piece_size = len(span)  # the plain divergence keeps its own temporaries small
        block_gradients = BlockGradients()
        for piece in slices(0, len(span), piece_size):
            piece_results = self._process_piece(batch_for(piece), span[piece], stats[piece], gradient[piece])
            block_gradients.add(piece, piece_results)
            del piece_results  # their gradients must be freed before the next piece's are computed

        block_gradients.add(whole_block, whole_block_results)
        for result in whole_block_results:
            # A plug-in that ignored the logits in its trial may still use them on some calls.
            if result.logits_gradient is not None:
                gradient.add_(result.logits_gradient)
        return block_gradients

    def _objectives_without_logits(self, span: LossSpan) -> list[str]:
        """Return the names of a span's objectives that need no logits, and so can take a whole block in one call."""
        if self.config.loss.ratio_cap and span.old_logprobs is not None:
            return []  # every objective is then weighted by an importance ratio, which comes from the logits
        return [name for name in span.weights if not self.terms[name].reads_logits]

    def _has_only_plain_divergence(self, span: LossSpan) -> bool:
        """Return whether a span needs nothing but the plain divergence: no other objective, and no importance ratio."""
        if len(span.weights) != 1 or span.old_logprobs is not None:
            return False
        (name,) = span.weights
        term = self.terms[name]
        return term.is_divergence and term.writes_gradient

    def _reported_pieces(self, span: LossSpan, piece_size: int) -> Iterator[slice]:
        """Yield slices of at most `piece_size` that cover the span's tokens in the groups which the report shows."""
        start = 0
        for sample, token_count in count_tokens_by_sample(span.samples):
            if sample.group < self.explained_groups:
                yield from slices(start, start + token_count, piece_size)
            start += token_count

    def _make_batch(self, hidden: Tensor, logits: LogitsByRole, span: LossSpan, stats: TokenStats) -> TokenBatch:
        """Assemble the `TokenBatch` that an objective receives for a span's tokens."""
        config = self.config
        # A span has only samples or only demonstrations, so checking its first token is enough.
        first_sample = span.samples[0]
        clips_ratio = config.clips_ratio and not first_sample.is_reference
        teacher_output = span.teacher(TEACHER) if span.scored else None
        return TokenBatch(
            ids=span.ids,
            positions=span.positions,
            samples=span.samples,
            step=self.step,
            _temperature=policy_temperature(first_sample, config),
            _old_logprobs=span.old_logprobs,
            _ratio_clip=config.loss.ratio_clip if clips_ratio else None,
            _logits=logits,
            _hidden=lambda _: hidden,  # only plug-ins use a teacher's, and `_batch_for_plugin` adds those
            _log=stats.set_metric,
            _served=teacher_output if isinstance(teacher_output, TopK) else None,
            _fusion=self.fusion,
            _stop_class=teacher_output.stop_class if teacher_output else (),
        )

    def _process_piece(
        self, batch: TokenBatch, span: LossSpan, stats: TokenStats, gradient: Tensor
    ) -> list[TokenLosses]:
        """Call each of a span's objectives on one piece, and write the sum of their logit gradients to `gradient`.

        This also fills in the piece's `stats`, and returns each objective's losses and gradients.
        """
        self._record_missing_metrics(batch, span, stats)
        capped_ratio = self._capped_importance_ratio(batch, span, stats)

        results = []
        for name, weights in span.weights.items():
            term = self.terms[name]
            if capped_ratio is not None:
                weights = weights * capped_ratio
            if term.writes_gradient and len(span.weights) == 1:
                # A sole objective can write straight to `gradient`, since nothing needs the logits after it.
                loss = term.function(batch, weights, gradient)
                self._record_loss(name, loss, weights, stats)
                return [TokenLosses(loss, gradient)]
            results.append(self._call_objective(name, batch, weights, span, stats))

        logits_gradients = [result.logits_gradient for result in results if result.logits_gradient is not None]
        if logits_gradients:
            gradient.copy_(reduce(Tensor.add, logits_gradients))
        else:
            gradient.zero_()
        return results

    def _call_objective(
        self, name: str, batch: TokenBatch, weights: Tensor, span: LossSpan, stats: TokenStats
    ) -> TokenLosses:
        """Call one objective, record its weighted losses in `stats`, and return its losses and gradients."""
        term = self.terms[name]
        if term.is_plugin:
            weights = weights.clone()  # the plug-in's batch may zero some of them
            batch = _batch_for_plugin(batch, span, stats, weights)
        result = term.run(batch, weights, stats.checks)
        self._record_loss(name, result.loss, weights, stats)
        return result

    def _record_loss(self, name: str, loss: Tensor, weights: Tensor, stats: TokenStats) -> None:
        """Store an objective's weighted token losses in `stats`, and for `distil` its unweighted ones too."""
        stats.losses[name][:] = loss.double() * weights
        if self.terms[name].is_divergence:
            stats.divergence[:] = loss

    def _record_missing_metrics(self, batch: TokenBatch, span: LossSpan, stats: TokenStats) -> None:
        """Compute the metrics that `distil` would log, for tokens that are trained by other objectives only.

        Where the teacher has scored the tokens, that is the divergence and all of its metrics. Elsewhere it is only the
        student's entropy, and for a demonstration nothing.
        """
        if span.scored:
            if not any(self.terms[name].is_divergence for name in span.weights):
                stats.divergence[:] = distil(batch, self.config)
        elif not span.samples[0].is_reference:
            logprobs = (batch.student_logits / batch._temperature).log_softmax(-1)  # [tokens, vocab]
            entropy = -logprobs.exp().mul_(logprobs).sum(-1)
            stats.set_metric("entropy/student", entropy)

    def _capped_importance_ratio(self, batch: TokenBatch, span: LossSpan, stats: TokenStats) -> Tensor | None:
        """Log each token's ratio of the current policy to the old one, and return it capped at `loss.ratio_cap`.

        That is SDPO's weight for every objective, which has no gradient. The result is None if the span has no old
        logprobs, or if no cap is set, in which case `TokenBatch.policy_gradient` applies PPO's clipping instead.
        """
        if span.old_logprobs is None:
            return None
        ratio = (batch.logprobs - span.old_logprobs).exp()  # [tokens]
        stats.add_to_mean("ratio/mean", ratio)

        cap = self.config.loss.ratio_cap
        if cap:
            stats.add_to_mean("ratio/clipped", ratio > cap)
            return ratio.clamp(max=cap)
        below, above = self.config.loss.ratio_clip
        stats.add_to_mean("ratio/clipped", (ratio < 1 - below) | (ratio > 1 + above))
        return None


def policy_temperature(sample: Sample, config: Config) -> float:
    """Return the temperature at which a policy gradient must evaluate a sample, which is the one it was drawn at.

    For a demonstration or a greedy sample, it is 1.
    """
    if sample.is_reference:
        return 1.0
    return config.rollout.temperature or 1.0


def _batch_for_plugin(batch: TokenBatch, span: LossSpan, stats: TokenStats, weights: Tensor) -> TokenBatch:
    """Adapt a batch for a user's objective.

    The new batch also offers the teachers' hidden states, logs metrics under `custom/`, and raises a `UserError` on a
    request for a served teacher's logits or hidden states.

    A teacher with another vocabulary has no hidden state for a token that it could not encode. If the objective asks
    for that teacher's hidden states, those tokens' `weights` are set to zero in place.
    """

    def local_logits(role: str) -> Tensor:
        # Most of a served teacher's logits are filled in from the student's. Only built-in objectives allow for that.
        if role != STUDENT and isinstance(span.teacher(role), TopK):
            raise UserError(f"it reads the logits of {role}, which is served and has none")
        return batch._logits(role)

    def local_hidden(role: str) -> Tensor:
        if role == STUDENT:
            return batch.student_hidden
        scores = span.teacher(role)
        if isinstance(scores, TopK):
            raise UserError(f"it reads the hidden states of {role}, which is served and has none")
        if scores.alignment is not None:
            is_scored = torch.from_numpy(scores.alignment.is_read).to(weights.device, non_blocking=True)
            weights.mul_(is_scored)
        return scores.hidden

    return replace(batch, _log=stats.log_custom, _logits=local_logits, _hidden=local_hidden)


def _record_probabilities(batch: TokenBatch, is_scored: bool, out: Probabilities) -> None:
    """Write what the report shows of each token to `out`: its probability under both models, and the teacher's top ids.

    If the teacher has not scored these tokens, only the student's probabilities are written.
    """
    sampled_ids = batch.ids[:, None]  # [tokens, 1]
    out.student[:] = batch.student_logits.softmax(-1).gather(1, sampled_ids)[:, 0]
    if not is_scored:
        return

    teacher_probabilities = batch.teacher_logits.softmax(-1)  # [tokens, vocab]
    out.teacher[:] = teacher_probabilities.gather(1, sampled_ids)[:, 0]
    served = batch._served
    if not served:
        out.top_ids[:] = teacher_probabilities.topk(REPORTED_TOP_K).indices
    elif served.is_over_spans:
        return  # this teacher's likeliest tokens are not in the student's vocabulary
    else:
        out.top_ids[:] = likeliest_scored(served, teacher_probabilities)
    out.top_probabilities[:] = teacher_probabilities.gather(1, out.top_ids)
