"""The objectives that opsd ships. Like a user's, each takes a `TokenBatch` and returns a loss for each token.

In the formulas, `S` and `T` are the student's and the teacher's distributions at one token, `y` is the sampled id, and
`A` is the sample's advantage. No gradient flows through `T` or through `stop_grad`.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from opsd.config import ADVANTAGE_OBJECTIVES, DEMONSTRATION_OBJECTIVE, DIVERGENCE, Config, LossSettings
from opsd.objectives.divergence import DIVERGENCE_METRICS
from opsd.objectives.logits import likeliest_scored
from opsd.objectives.stop_class import log_share_of_class
from opsd.objectives.terms import ServedObstacle, Term
from opsd.plugins import REFERENCE, TEACHER, PluginInput, TokenBatch, logprobs_at


def distil(batch: TokenBatch, config: Config) -> Tensor:
    """Return each token's distillation loss, as [tokens], in the form that the `loss` settings choose.

    With `S` and `T` for the student's and the teacher's distributions at `loss.temperature`, the forms are:

    - By default, the generalized Jensen-Shannon divergence. It is KL(T || S) at `loss.beta` 0, and KL(S || T) at 1.
    - With `loss.top_k` or `loss.clip`, that divergence over the top k ids, or with each id's term capped.
    - With `loss.sampled_token`, the policy-gradient estimate of KL(S || T) from the sampled id alone.

    The logged metrics are always those of the plain divergence. Autograd cannot differentiate the default form, so
    training calls `plain_distil` for it instead.
    """
    settings = config.loss
    plain_loss = plain_distil(batch, None, None, config)
    if _is_plain(settings):
        return plain_loss

    student_logits = batch.student_logits
    teacher_logits = batch.teacher_logits
    if settings.temperature != 1:
        student_logits = student_logits / settings.temperature
        teacher_logits = teacher_logits / settings.temperature
    if settings.sampled_token:
        return _sampled_token_loss(batch, student_logits, teacher_logits, config)

    # A served teacher has scored only some ids, so the top k must be chosen among those.
    served = batch._served
    support = served.support if served and served.support.numel() else None
    return batch._fusion.variant(student_logits, teacher_logits, support, settings)


def _sampled_token_loss(batch: TokenBatch, student_logits: Tensor, teacher_logits: Tensor, config: Config) -> Tensor:
    """Return the policy-gradient loss whose gradient estimates that of the reverse KL, as [tokens].

    For the sampled id `y`, and the student's and teacher's distributions `S` and `T`:

        advantage = stop_grad(log T(y) - log S(y)), clamped to +-loss.sampled_token_clamp
        loss = -advantage * log S(y)

    In a step with several updates, PPO's clipped loss replaces the second line, unless `loss.ratio_cap` is set.
    """
    student_logprobs = logprobs_at(student_logits, batch.ids)
    advantages = (logprobs_at(teacher_logits, batch.ids) - student_logprobs).detach()
    bound = config.loss.sampled_token_clamp
    if bound:
        advantages = advantages.clamp(-bound, bound)
    if config.clips_ratio:
        return batch.policy_gradient(advantages)

    if batch._stop_class:
        # A stop token is trained by the logprob of its whole class. The advantage is already that of the class, since
        # both models divide the class's probability among its ids in the same proportions.
        student_logprobs = student_logprobs - log_share_of_class(student_logits, batch.ids, batch._stop_class)
    return -advantages * student_logprobs


def plain_distil(batch: TokenBatch, weights: Tensor | None, gradient: Tensor | None, config: Config) -> Tensor:
    """Return each token's generalized Jensen-Shannon divergence from the teacher, and log the divergence metrics.

    With `S` and `T` for the two distributions at `loss.temperature`, and `M = beta * T + (1 - beta) * S`:

        loss = beta * KL(T || M) + (1 - beta) * KL(S || M)

    A `loss.beta` of 0 stands for KL(T || S), and 1 for KL(S || T). The gradient is computed without autograd.

    Args:
        batch: The tokens, with both models' logits.
        weights: [tokens], each token's weight in the loss, or None if no gradient is wanted.
        gradient: [tokens, vocab], overwritten with the weighted loss's gradient with respect to the student's logits.
        config: The run's settings.
    """
    settings = config.loss
    student_logits = batch.student_logits

    # Most of a served teacher's logits are filled in, so its likeliest id is sought among those that it really scored.
    metric_overrides = {}
    if batch._served and not batch._served.is_over_spans:
        teacher_top_ids = likeliest_scored(batch._served, batch.teacher_logits)[:, 0]
        metric_overrides["agreement/top1"] = student_logits.argmax(-1) == teacher_top_ids

    results = batch._fusion.divergence(
        student_logits, batch.teacher_logits, settings.beta, settings.temperature, settings, weights, gradient
    )
    for name in DIVERGENCE_METRICS:
        batch.log(name, metric_overrides.get(name, results[name]))
    return results["loss"]


def grpo(batch: TokenBatch, config: Config) -> Tensor:
    """Return each token's GRPO loss, `-A * log S(y)`, where `A` is its sample's reward normalized within the group.

    In a step with several updates it is PPO's `-min(r * A, clip(r) * A)`, with the ratio `r = S(y) / S_old(y)`, unless
    `loss.ratio_cap` is set.
    """
    return batch.policy_gradient(batch.advantages)


def sft(batch: TokenBatch, config: Config) -> Tensor:
    """Return each token's cross-entropy, `-log S(y)`, for supervised training on a row's demonstration."""
    return -batch.logprobs


def rlsd(batch: TokenBatch, config: Config) -> Tensor:
    """Return each token's RLSD loss: GRPO's, with the teacher scaling each token's advantage but never its sign.

    For the sampled id `y`, the student's and teacher's distributions `S` and `T`, and the sample's advantage `A`:

        evidence = (T(y) / S(y)) ** sign(A), clipped to 1 +- loss.rlsd_clip
        loss = -stop_grad(A * (1 - mix + mix * evidence)) * log S(y)

    `mix` falls linearly from `loss.rlsd_lambda` to 0 over `loss.rlsd_steps` steps, which leaves plain GRPO.
    """
    settings = config.loss
    advantages = batch.advantages
    remaining_fraction = max(0.0, 1 - (batch.step - 1) / settings.rlsd_steps)
    mix = settings.rlsd_lambda * remaining_fraction

    log_ratios = batch.logprobs_of(batch.teacher_logits) - batch.logprobs
    evidence = (advantages.sign() * log_ratios).exp()
    clipped_evidence = evidence.clamp(1 - settings.rlsd_clip, 1 + settings.rlsd_clip)
    scale = 1 - mix + mix * clipped_evidence
    return batch.policy_gradient(advantages * scale)


def kl(batch: TokenBatch, weights: Tensor, gradient: Tensor, config: Config) -> Tensor:
    """Return each token's KL(student || reference), the penalty for moving away from the initial student.

    The gradient of the sum weighted by [tokens] `weights` is written to [tokens, vocab] `gradient`, without autograd.
    """
    reference_logits = batch.teachers["reference"]
    results = batch._fusion.divergence(
        batch.student_logits,
        reference_logits,
        beta=1,
        temperature=1,
        settings=config.loss,
        weights=weights,
        gradient=gradient,
    )
    return results["loss"]


def built_in_terms(config: Config) -> dict[str, Term]:
    """Return a `Term` for each built-in objective, by name, which says what it needs from a step under these settings.

    The needs of a user's objective are found by a trial call at the start of the run instead.
    """
    settings = config.loss
    teacher_logits = PluginInput("logits", TEACHER)
    advantage = PluginInput("advantage")
    is_plain = _is_plain(settings)
    # A divergence over the whole vocabulary needs no importance ratio, unless `loss.ratio_cap` gives it one.
    has_capped_ratio = settings.ratio_cap is not None
    terms = {
        "distil": Term(
            partial(plain_distil if is_plain else distil, config=config),
            writes_gradient=is_plain,
            reads=frozenset([teacher_logits]),
            needs_old_logprobs=has_capped_ratio or settings.sampled_token,
            served_obstacle=_obstacle_to_divergence(settings),
        ),
        "grpo": Term(partial(grpo, config=config), reads=frozenset([advantage])),
        "sft": Term(partial(sft, config=config), needs_old_logprobs=False),
        "rlsd": Term(
            partial(rlsd, config=config),
            reads=frozenset([teacher_logits, advantage]),
            served_obstacle=obstacle_to_logprobs(config),
        ),
        "kl": Term(
            partial(kl, config=config),
            writes_gradient=True,
            reads=frozenset([PluginInput("logits", REFERENCE)]),
            needs_old_logprobs=has_capped_ratio,
            served_obstacle=ServedObstacle("the objective kl", "Take it out of loss.routing"),
        ),
    }

    # The settings' validation needs these three properties too, so `opsd.config` lists the objectives that have them.
    for name, term in terms.items():
        terms[name] = replace(
            term,
            is_divergence=name == DIVERGENCE,
            scales_with_advantage=name in ADVANTAGE_OBJECTIVES,
            trains_on_demonstration=name == DEMONSTRATION_OBJECTIVE,
        )
    return terms


def obstacle_to_logprobs(config: Config) -> ServedObstacle | None:
    """Return why a served teacher cannot provide the sampled tokens' logprobs under these settings, or None if it can.

    A server reports logprobs at temperature 1, and converting them to another temperature needs the whole vocabulary.
    """
    if config.rollout.temperature in (0, 1):
        return None
    return ServedObstacle("a log-probability at a rollout.temperature other than 1", "Set that to 1")


def _obstacle_to_divergence(settings: LossSettings) -> ServedObstacle | None:
    """Return why `distil` cannot be computed from a served teacher's few logprobs, or None if it can."""
    if not (settings.sampled_token or settings.top_k):
        remedy = "Set loss.sampled_token to true, or loss.top_k to a number such as 20 if both share a vocabulary"
        return ServedObstacle("the plain divergence", remedy)
    if settings.temperature != 1 and (settings.sampled_token or settings.top_k_tail):
        remedy = "Set it to 1, or use loss.top_k with loss.top_k_tail false if both share a vocabulary"
        return ServedObstacle("a loss.temperature other than 1", remedy)
    return None


def _is_plain(settings: LossSettings) -> bool:
    """Return whether `distil` is the plain divergence over the whole vocabulary, and not one of its variants."""
    return not (settings.sampled_token or settings.clip or settings.top_k)
