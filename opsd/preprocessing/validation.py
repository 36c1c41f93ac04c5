"""Validation of every row against the run's models and graders, before any weights load. Each rank takes a share."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opsd.config import Config
from opsd.data import Source, repeat_keys, unread_columns
from opsd.distributed import World
from opsd.errors import UserError, blame
from opsd.file_digests import FileDigests
from opsd.method import Method
from opsd.models import Family, PretrainedModel, demonstration_ids, omits_thought, server_would_encode_differently
from opsd.plugins import STUDENT, TEACHER
from opsd.preprocessing.media_digests import media_digest
from opsd.preprocessing.media_measurer import MediaMeasurer
from opsd.preprocessing.split import EXAMPLE_RECORD, Split, row_digest, short_hash
from opsd.preprocessing.truncation import Truncation, Truncator
from opsd.rewards import Grader
from opsd.teacher import TeacherViews, overridden_settings, unservable_row_message
from opsd.types import Example

_CHUNK_ROWS = 64  # the media of this many rows are decoded in parallel


@dataclass
class Findings:
    """What validation found in some rows.

    Attributes:
        entries: The `EXAMPLE_RECORD` of each valid example, in chunks.
        links: Pairs of an example's index and a key, in chunks of shape `[links, 2]`. `choose_held_out` keeps the
            examples that share a key together. Empty in a run that holds out no rows.
        repeat_keys: Each example's two keys for finding duplicates. Empty in a run that holds out no rows.
        bad_rows: The error message of each row that failed.
        overrides: How many rows override a setting with a column, or the reverse, by the words that describe it.
        used_roles: The models that have a prompt for at least one example.
        privileged: The teachers whose prompt differs from the student's for at least one example.
        lendable: The teachers whose privileged context comes from the rows, so that another row can borrow it.
        unread_columns: The columns that went into neither the prompt nor the answer, as an ordered set.
        has_tools: Whether any prompt offers tools.
        omitted_thoughts: How many demonstrations lose their thought, because the student's thinking is off.
    """

    entries: list[np.ndarray] = field(default_factory=list)
    links: list[np.ndarray] = field(default_factory=list)
    repeat_keys: list[tuple[int, int]] = field(default_factory=list)
    bad_rows: list[str] = field(default_factory=list)
    overrides: Counter[str] = field(default_factory=Counter)
    used_roles: set[str] = field(default_factory=set)
    privileged: set[str] = field(default_factory=set)
    lendable: set[str] = field(default_factory=set)
    unread_columns: dict[str, None] = field(default_factory=dict)
    has_tools: bool = False
    omitted_thoughts: int = 0

    @property
    def example_count(self) -> int:
        """The number of valid examples."""
        return sum(len(chunk) for chunk in self.entries)

    def extend(self, later: "Findings") -> None:
        """Add the findings for the rows that follow these, shifting the example indices in their links."""
        index_offset = np.array([self.example_count, 0])
        self.links += [links + index_offset for links in later.links]
        self.entries += later.entries
        self.repeat_keys += later.repeat_keys
        self.bad_rows += later.bad_rows
        self.overrides += later.overrides
        self.used_roles |= later.used_roles
        self.privileged |= later.privileged
        self.lendable |= later.lendable
        self.unread_columns |= later.unread_columns
        self.has_tools |= later.has_tools
        self.omitted_thoughts += later.omitted_thoughts


class _ParsedRow(NamedTuple):
    """One row's examples and digest, or the reason why it could not be read."""

    row_index: int
    examples: list[Example]
    digest: int = 0
    error: str | None = None


class _ExampleCheck(NamedTuple):
    """What validating one example gives, in the order of the corresponding fields of `EXAMPLE_RECORD`."""

    truncation: Truncation
    student_length: int
    teacher_length: int
    has_answer: bool


@dataclass(frozen=True)
class RowValidator:
    """Reads every row of some sources, and checks that the run could train or evaluate on it.

    Attributes:
        models: The student and the teachers, by role.
        held_out_views: Builds the teachers' prompts for held-out rows, as `method.views` does for training rows.
        check_held_out: Returns whether a held-out example has a gold answer, and raises if nothing could measure it.
        stop_at_bad_row: Whether to stop early once a bad row is found, since the run will fail anyway.
        inspect: Is called with each valid example, and the families of the models that have a prompt for it.
    """

    models: Mapping[str, PretrainedModel]
    method: Method
    grader: Grader
    config: Config
    world: World
    held_out_views: TeacherViews
    check_held_out: Callable[[Example], bool]
    stop_at_bad_row: bool
    inspect: Callable[[Example, Sequence[Family]], None]

    def scan(self, sources: Sequence[Source], held_out: bool) -> tuple[Split, Findings]:
        """Validate the rows of `sources`, and return the valid examples and what was found, including the bad rows.

        Every rank must call this. Each validates a share of the rows, and all get the combined result. `held_out` says
        whether the rows are for evaluation or for training.
        """
        findings = Findings(entries=[np.empty(0, EXAMPLE_RECORD)], links=[np.empty((0, 2), np.int64)])
        for source_index, source in enumerate(sources):
            for rank_findings in self.world.all_gather(self._scan_shard(source_index, source, held_out)):
                findings.extend(rank_findings)
            if findings.bad_rows and self.stop_at_bad_row:
                break
        split = Split(sources, np.concatenate(findings.entries), self.config, self._views(held_out))
        return split, findings

    def _views(self, held_out: bool) -> TeacherViews:
        """Return the object that builds the teachers' prompts, for held-out rows or for training rows."""
        return self.held_out_views if held_out else self.method.views

    def _scan_shard(self, source_index: int, source: Source, held_out: bool) -> Findings:
        """Validate this rank's share of one source's rows, a chunk at a time, and return what was found."""
        findings = Findings()
        row_indices = self.world.shard(range(len(source)))
        holds_out_rows = bool(self.config.data.eval or self.config.data.eval_fraction)
        cache_scope = (
            f"media of {source.path} in {Path.cwd()}, share {self.world.rank} of {self.world.size}, {held_out}"
        )
        example_index = 0
        with MediaMeasurer(hashes_pixels=holds_out_rows) as media, FileDigests(cache_scope) as file_digests:
            truncator = self._make_truncator(media, held_out)
            for start in range(0, len(row_indices), _CHUNK_ROWS):
                rows = [self._read_row(source, index, held_out) for index in row_indices[start : start + _CHUNK_ROWS]]
                media.decode([example for row in rows for example in row.examples])

                entries = []
                links = []
                for row in rows:
                    if row.error is not None:
                        findings.bad_rows.append(row.error)
                        continue
                    # One bad example spoils its whole row.
                    try:
                        checks = [self._check_example(example, truncator, held_out) for example in row.examples]
                        media_hashes = [self._media_digest(example, file_digests, held_out) for example in row.examples]
                    except UserError as error:
                        findings.bad_rows.append(str(error))
                        continue

                    for turn, example in enumerate(row.examples):
                        entries.append(
                            (source_index, row.row_index, turn, *checks[turn], row.digest, media_hashes[turn])
                        )
                        if holds_out_rows:
                            pixel_hashes = [media.pixel_hash_of(medium) for medium in example.student.media]
                            links += [(example_index, key) for key in _link_keys(example, row.digest, pixel_hashes)]
                            findings.repeat_keys.append(repeat_keys(example, pixel_hashes))
                        self._record_example(example, findings, held_out)
                        example_index += 1

                findings.entries.append(np.array(entries, EXAMPLE_RECORD))
                findings.links.append(np.array(links, np.int64).reshape(-1, 2))
                if findings.bad_rows and self.stop_at_bad_row:
                    break
        return findings

    def _media_digest(self, example: Example, file_digests: FileDigests, held_out: bool) -> int:
        """Return the hash of an example's media files, by which a resumed run notices that they have changed.

        For a held-out example it covers only the student's, since whether teachers see such an example depends on
        `eval.teachers`, which may change when a run resumes.
        """
        views = [example.student] if held_out else example.views.values()
        with blame(example.origin):
            return media_digest(views, file_digests)

    def _record_example(self, example: Example, findings: Findings, held_out: bool) -> None:
        """Add to `findings` what a valid example shows about its teachers, columns and settings, and call `inspect`."""
        views = example.views
        if TEACHER in views:
            findings.overrides.update(overridden_settings(example, self.config.teacher))
        response_prefix = self.config.data.response_prefix
        if response_prefix is not None and example.student.prefill != response_prefix:
            findings.overrides["keep the start of a reply in their prompt over data.response_prefix"] += 1

        findings.used_roles |= views.keys()
        findings.privileged |= {role for role, view in views.items() if view != example.student}
        findings.lendable |= self._views(held_out).roles_with_row_privilege(example)
        findings.unread_columns |= unread_columns(example.roles)
        findings.has_tools |= bool(example.student.tools)
        if self.method.needs_demonstrations and not held_out:
            findings.omitted_thoughts += omits_thought(self.models[STUDENT].family, example)
        self.inspect(example, [self.models[role].family for role in views])

    def _make_truncator(self, media: MediaMeasurer, held_out: bool) -> Truncator:
        """Create the `Truncator` for held-out or training rows, with the reply length and chat template that apply."""
        config = self.config
        max_new_tokens = config.rollout.max_new_tokens
        setting = "rollout.max_new_tokens"
        eval_max_new_tokens = config.eval.max_new_tokens
        if eval_max_new_tokens:
            # Under `data.eval_fraction` any training row may be held out, so it must leave room for the longer reply.
            may_need_more_room = config.data.eval_fraction and eval_max_new_tokens > max_new_tokens
            if held_out or may_need_more_room:
                max_new_tokens = eval_max_new_tokens
                setting = "eval.max_new_tokens"

        student = self.models[STUDENT]
        if held_out:
            student = replace(student, family=student.family.with_template_kwargs(config.eval.chat_template_kwargs))
        return Truncator({**self.models, STUDENT: student}, config, max_new_tokens, setting, media.size_of)

    def _read_row(self, source: Source, index: int, held_out: bool) -> _ParsedRow:
        """Read a row into examples with their teachers' prompts. If that fails, the result holds the error message."""
        try:
            raw_row = source.raw_row(index)
            examples = [self._views(held_out).add(example) for example in source.examples(index, raw_row)]
        except UserError as error:
            return _ParsedRow(index, [], error=str(error))
        return _ParsedRow(index, examples, row_digest(raw_row))

    def _check_example(self, example: Example, truncator: Truncator, held_out: bool) -> _ExampleCheck:
        """Validate one example, and return its truncation, its prompts' lengths, and whether it has a gold answer.

        Raises:
            UserError: If it is too long, or lacks what the run's graders, objectives or teachers need.
        """
        method = self.method
        with blame(example.origin):
            if held_out:
                has_answer = self.check_held_out(example)
                truncation, student_length, teacher_length = truncator.measure(example)
                return _ExampleCheck(truncation, student_length, teacher_length, has_answer)

            self.grader.require_gradable(example, method.needs_correct, method.needs_rewards)
            truncation, student_length, teacher_length = truncator.measure(example)
            for role, view in example.views.items():
                is_on_server = role != STUDENT and self.config.all_teachers[role].url
                if is_on_server and server_would_encode_differently(self.models[role].family, view):
                    raise UserError(unservable_row_message(role))
            if method.needs_demonstrations:
                self._require_demonstration(example, student_length, teacher_length)
        return _ExampleCheck(truncation, student_length, teacher_length, self._could_be_graded_if_held_out(example))

    def _require_demonstration(self, example: Example, student_length: int, teacher_length: int) -> None:
        """Raise a `UserError` unless an example has its own reply to train on, which fits in context after the prompt.

        The lengths are those of the prompts. The teachers' contexts count only under `loss.off_policy_share`, where
        they score that reply too.
        """
        if example.demonstration is None:
            raise UserError(f"the row needs an `answer`, since {self._why_demonstrations()}")
        reply_length = len(demonstration_ids(self.models[STUDENT].family, example))
        roles = list(example.views) if self.config.loss.off_policy_share else [STUDENT]
        for role in roles:
            prompt_length = student_length if role == STUDENT else teacher_length
            context_length = self.models[role].context_length
            if prompt_length + reply_length > context_length:
                raise UserError(
                    f"with its answer's {reply_length} tokens, the prompt is past the {role}'s context of "
                    f"{context_length}"
                )

    def _why_demonstrations(self) -> str:
        """Return the setting that makes the run train on rows' own replies, in words for an error message."""
        for name in self.config.loss.routing.objectives:
            if self.method.terms[name].trains_on_demonstration:
                return f"loss.routing has {name}"
        return "loss.off_policy_share is set" if self.config.loss.off_policy_share else "train.sft_steps is set"

    def _could_be_graded_if_held_out(self, example: Example) -> bool:
        """Return whether `data.eval_fraction` is set and the answer check could grade this training example."""
        if not self.config.data.eval_fraction:
            return False
        try:
            self.grader.require_gradable(example, check=True, rewards=False)
        except UserError:
            return False
        return True


def _link_keys(example: Example, row_hash: int, pixel_hashes: Sequence[int]) -> list[int]:
    """Return the keys that tie an example to the others that must not be split between training and evaluation.

    They are the hash of its row, and the hashes of its media's pixels, or of its prompt if it has no media.
    """
    if pixel_hashes:
        return [row_hash, *pixel_hashes]
    prompt_hash = short_hash(repr(example.student.messages).encode(), example.scenario.encode())
    return [row_hash, prompt_hash]
