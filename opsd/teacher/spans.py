"""A teacher's span: the tokens of a sample that it scores, if it has a `span` or a `fallback_for` setting."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from opsd.alignment import NO_TOKENS, DecodedReply
from opsd.config import TeacherSettings
from opsd.models import Family, start_of_reply
from opsd.types import Completion, Prompt, Trajectory, Transcript


@dataclass(frozen=True)
class SpanFinder:
    """A matcher of the teachers' `span` patterns against the text of samples."""

    teachers: Mapping[str, TeacherSettings]  # by role
    family: Family  # the student's

    def find(self, roles: Iterable[str], prompt: Prompt, ids: Completion) -> dict[str, slice]:
        """Return the slice of a sample's `ids` that each teacher scores, by role.

        Only teachers with a `span` or `fallback_for` setting get an entry. It is `NO_TOKENS` if the teacher's pattern
        does not match, or if it is a fallback and every teacher that it backs up has a span in this sample.

        Args:
            roles: The roles to consider.
            prompt: The student's prompt, which may already contain the start of the reply.
            ids: The sampled ids.
        """
        span_roles = [role for role in roles if role in self.teachers and self.teachers[role].reads_spans]
        if not span_roles:
            return {}
        assert prompt.view is not None
        reply_start = start_of_reply(self.family, prompt.view.prefill, prompt.text)
        reply = DecodedReply.from_ids(self.family, reply_start, ids)

        def matched_span(role: str) -> slice:
            pattern = self.teachers[role].span
            return reply.tokens_matching(pattern) if pattern else slice(0, len(ids))

        def is_needed(role: str) -> bool:
            preferred_roles = self.teachers[role].preferred_roles
            if not preferred_roles:
                return True
            return any(matched_span(preferred) == NO_TOKENS for preferred in preferred_roles)

        return {role: matched_span(role) if is_needed(role) else NO_TOKENS for role in span_roles}


def cut_to_span(trajectory: Trajectory, span: slice | None) -> Trajectory:
    """Return a trajectory of only the ids in a teacher's span, or the whole trajectory if `span` is None."""
    if span is None:
        return trajectory
    return Trajectory.unmasked(trajectory.ids[span], trajectory.finish_reason)


def masked_to_span(transcript: Transcript, span: slice | None) -> Transcript:
    """Return the student's transcript with a loss mask that keeps only a teacher's span, if `span` is not None.

    The ids that the mask keeps then pair up one to one with those that the teacher scores.
    """
    if span is None:
        return transcript
    loss_mask = tuple(span.start <= index < span.stop for index in range(len(transcript)))
    return replace(transcript, loss_mask=loss_mask)
