"""Refuses a loss that needs more of a served teacher than a few log-probabilities at a temperature of 1."""

from collections.abc import Collection, Iterator, Mapping

from opsd.config import Config
from opsd.errors import UserError
from opsd.objectives import Term
from opsd.plugins import TEACHER, Plugin
from opsd.teacher import TeacherViews


def require_servable(terms: Mapping[str, Term], logprobs: Collection[str], views: TeacherViews, config: Config) -> None:
    """`logprobs` names the teachers under which plug-ins read the sampled tokens' log-probabilities."""
    for role in (role for role, settings in views.teachers.items() if settings.url):
        names = {role, TEACHER} if role in views.choices else {role}
        reading = {name: term for name, term in terms.items() if term.teachers & names}
        for needs, instead in _obstacles(reading, not names.isdisjoint(logprobs), config):
            raise UserError(
                f"{role}.url gives a few log-probabilities for each token, but {needs} needs the whole vocabulary. "
                f"{instead}, or remove {role}.url and set {role}.placement to sharded."
            )


def _obstacles(terms: Mapping[str, Term], reads_logprobs: bool, config: Config) -> Iterator[tuple[str, str]]:
    loss = config.loss
    for name, term in terms.items():
        if isinstance(term.function, Plugin):
            yield f"the objective {name}, which reads its logits,", "Read each sample's `teacher_logprobs` instead"
    if "kl" in terms:
        yield "the objective kl", "Take it out of loss.routing"
    if "distil" in terms and not (loss.sampled_token or loss.top_k):
        yield "the plain divergence", "Set loss.sampled_token to true, or loss.top_k to a number such as 20"
    if "distil" in terms and loss.temperature != 1 and (loss.sampled_token or loss.top_k_tail):
        yield "a loss.temperature other than 1", "Set it to 1, or use loss.top_k with loss.top_k_tail false"
    if ("rlsd" in terms or reads_logprobs) and config.rollout.temperature not in (0, 1):
        yield "a log-probability at a rollout.temperature other than 1", "Set that to 1"
