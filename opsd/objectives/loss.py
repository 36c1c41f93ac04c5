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
from opsd.plugins import TEACHER, Sample, TokenBatch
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
        """Return the gradient of the tokens' weighted losses in `logits`, and fill in `stats`."""
        config = self.config
        sample = span.samples[0]
        teacher_output = span.teacher(TEACHER) if span.scored else None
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
            _served=teacher_output if isinstance(teacher_output, TopK) else None,
        )
        self._measure(batch, span, stats)
        ratio_factor = self._ratio_factor(batch, span, stats)
        gradients = []
        for name, weights in span.weights.items():
            term = self.terms[name]
            if ratio_factor is not None:
                weights = weights * ratio_factor
            term_batch = batch
            if term.is_plugin:
                term_batch = replace(batch, _log=stats.log_custom, _logits=partial(_of_local, span, teacher_logits))
            loss, gradient = term.run(term_batch, weights)
            stats.losses[name][:] = loss.double() * weights
            if term.is_divergence:
                stats.divergence[:] = loss
            gradients.append(gradient)
        return reduce(Tensor.add, gradients)

    def _measure(self, batch: TokenBatch, span: Span, stats: TokenStats) -> None:
        """Fill in the metrics that no objective of this span gives."""
        if stats.probabilities:
            _note_probabilities(batch, span.scored, stats.probabilities)
        if span.scored and not any(self.terms[name].is_divergence for name in span.weights):
            stats.divergence[:] = distil(batch, self.config)
        elif not span.scored and not span.samples[0].is_reference:
            logprobs = (batch.student_logits / batch._temperature).log_softmax(-1)
            stats.set_metric("entropy/student", -(logprobs.exp() * logprobs).sum(-1))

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
