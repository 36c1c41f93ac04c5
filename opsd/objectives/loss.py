"""The loss of one chunk of logits: it calls each objective, adds up their gradients, and fills in the metrics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from torch import Tensor

from opsd.config import Config
from opsd.errors import UserError
from opsd.objectives.built_in import distil
from opsd.objectives.targets import Span
from opsd.objectives.terms import Term
from opsd.objectives.token_stats import Probabilities, TokenStats
from opsd.plugins import TEACHER, Plugin, Sample, TokenBatch
from opsd.types import LIKELIEST, TopK


@dataclass(frozen=True)
class Loss:
    """All that is the same for a step's chunks."""

    terms: Mapping[str, Term]
    config: Config
    width: int  # of the narrowest head
    step: int
    explained: bool = False  # whether it also reports probabilities, for the run's report

    def gradient(
        self, logits: Tensor, teacher_logits: Callable[[str], Tensor], span: Span, stats: TokenStats
    ) -> Tensor:
        """Of the tokens' weighted losses, in `logits`."""
        config, sample = self.config, span.samples[0]
        scores = span.teacher(TEACHER) if span.scored else None
        batch = TokenBatch(
            student_logits=logits,
            ids=span.ids,
            positions=span.positions,
            samples=span.samples,
            step=self.step,
            _temperature=policy_temperature(sample, config),
            _old_logprobs=span.old_logprobs,
            _ratio_clip=config.loss.ratio_clip if config.clips_ratio and not sample.is_reference else None,
            _logits=teacher_logits,
            _log=stats.set_metric,
            _served=scores if isinstance(scores, TopK) else None,
        )
        self._measure(batch, span, stats)
        factor, gradients = self._ratio_factor(batch, span, stats), []
        for name, weights in span.weights.items():
            term, weights = self.terms[name], weights if factor is None else weights * factor
            own = batch
            if isinstance(term.function, Plugin):
                own = replace(batch, _log=stats.log_custom, _logits=partial(_of_local, span, teacher_logits))
            loss, gradient = term.run(own, weights)
            stats.losses[name][:] = loss.double() * weights
            if name == "distil":
                stats.divergence[:] = loss
            gradients.append(gradient)
        return reduce(Tensor.add, gradients)

    def _measure(self, batch: TokenBatch, span: Span, stats: TokenStats) -> None:
        """The metrics that do not come with `distil`."""
        if stats.probabilities:
            _note_probabilities(batch, span.scored, stats.probabilities)
        if span.scored and "distil" not in span.weights:
            stats.divergence[:] = distil(batch, self.config)
        elif not span.scored and not span.samples[0].is_reference:
            logprobs = (batch.student_logits / batch._temperature).log_softmax(-1)
            stats.set_metric("entropy/student", -(logprobs.exp() * logprobs).sum(-1))

    def _ratio_factor(self, batch: TokenBatch, span: Span, stats: TokenStats) -> Tensor | None:
        """SDPO's capped ratio, which has no gradient. PPO's is part of `TokenBatch.policy_gradient`."""
        if span.old_logprobs is None:
            return None
        ratio, cap = (batch.logprobs - span.old_logprobs).exp(), self.config.loss.ratio_cap
        below, above = self.config.loss.ratio_clip
        stats.add_to_mean("ratio/mean", ratio)
        stats.add_to_mean("ratio/clipped", ratio > cap if cap else (ratio < 1 - below) | (ratio > 1 + above))
        return ratio.clamp(max=cap) if cap else None


def policy_temperature(sample: Sample, config: Config) -> float:
    """A policy gradient must use the distribution that was sampled from. A reference was not sampled."""
    return 1.0 if sample.is_reference else config.rollout.temperature or 1.0


def _of_local(span: Span, teacher_logits: Callable[[str], Tensor], role: str) -> Tensor:
    """Most of a served teacher's logits are made up, which only the built-in objectives allow for."""
    if isinstance(span.teacher(role), TopK):
        raise UserError(f"it reads the logits of {role}, which is served and has none")
    return teacher_logits(role)


def _note_probabilities(batch: TokenBatch, scored: bool, noted: Probabilities) -> None:
    noted.student[:] = batch.student_logits.softmax(-1).gather(1, batch.ids[:, None])[:, 0]
    if scored:
        teacher = batch.teacher_logits.softmax(-1)
        noted.teacher[:] = teacher.gather(1, batch.ids[:, None])[:, 0]
        noted.top_ids[:] = batch._served.ids[:, 1 : 1 + LIKELIEST] if batch._served else teacher.topk(LIKELIEST).indices
        noted.top_probabilities[:] = teacher.gather(1, noted.top_ids)
