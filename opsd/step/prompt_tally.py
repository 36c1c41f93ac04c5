"""The counts of the samples that each teacher scores or has to skip in a step, with their metrics and warnings."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from opsd.config import Config
from opsd.types import View

log = logging.getLogger(__name__)


@dataclass
class PromptTally:
    """A record of what happened while a step's groups were built. Each counter counts samples, by teacher role.

    Attributes:
        context_requests: The samples for which the teacher's context was asked for a prompt.
        context_prompts: Those of them that got a prompt.
        context_prompts_too_long: Those of them whose prompt did not fit the teacher's context length.
        transcripts_too_long: The samples that exceed the teacher's context length once it has encoded them.
        span_searches: The samples that were searched for the teacher's span.
        span_matches: Those of them in which the span is not empty.
        spans: Each sample's `Target.spans`, by `Sample.index`.
        reported_prompts: For the examples that the report shows, by example index, the first view that a context gave
            the primary teacher, and the length of its prompt.
    """

    context_requests: Counter[str] = field(default_factory=Counter)
    context_prompts: Counter[str] = field(default_factory=Counter)
    context_prompts_too_long: Counter[str] = field(default_factory=Counter)
    transcripts_too_long: Counter[str] = field(default_factory=Counter)
    span_searches: Counter[str] = field(default_factory=Counter)
    span_matches: Counter[str] = field(default_factory=Counter)
    spans: dict[int, Mapping[str, slice]] = field(default_factory=dict)
    reported_prompts: dict[int, tuple[View, int]] = field(default_factory=dict)

    def add(self, other: "PromptTally") -> None:
        """Add another rank's tally to this one."""
        self.context_requests += other.context_requests
        self.context_prompts += other.context_prompts
        self.context_prompts_too_long += other.context_prompts_too_long
        self.transcripts_too_long += other.transcripts_too_long
        self.span_searches += other.span_searches
        self.span_matches += other.span_matches
        self.spans |= other.spans
        self.reported_prompts |= other.reported_prompts


def tally_metrics(tally: PromptTally, config: Config) -> dict[str, float]:
    """Return each teacher's shares of samples that got a prompt or a span, and its count of overlong samples."""
    metrics = {}
    for role, count in sorted(tally.context_requests.items()):
        metrics[f"context/{role}"] = tally.context_prompts[role] / count
        metrics[f"context/{role}/too_long"] = tally.context_prompts_too_long[role] / count
    for role, count in sorted(tally.span_searches.items()):
        metrics[f"span/{role}"] = tally.span_matches[role] / count
    for role, count in sorted(tally.transcripts_too_long.items()):
        if config.rollout.has_episodes:
            metrics[f"episode/too_long/{role}"] = count
        else:
            metrics[f"alignment/too_long/{role}"] = count
    return metrics


def warn_of_skipped_samples(tally: PromptTally, step: int, config: Config) -> None:
    """Log a warning for each teacher that scores no sample of this step, or that skips some for being too long."""
    for role in sorted(tally.context_requests):
        if tally.context_prompts_too_long[role] and not tally.context_prompts[role]:
            log.warning(
                f"In step {step}, {role} scores no sample: every prompt of {role}.context is past its context "
                "length, or its server's --max-model-len."
            )

    for role, count in sorted(tally.span_searches.items()):
        # It is normal for a fallback teacher not to be needed.
        if not tally.span_matches[role] and not config.all_teachers[role].fallback_for:
            log.warning(f"In step {step}, {role} scores no sample: {role}.span matches in none of {count}.")

    if config.rollout.has_episodes:
        reason = "episode(s). As it reads their openings and observations"
    else:
        reason = "sample(s). In its tokens"
    for role, count in sorted(tally.transcripts_too_long.items()):
        log.warning(
            f"In step {step}, {role} does not score {count} {reason}, they are past its context length, or its "
            "server's --max-model-len."
        )
