"""Checks every row of a split against the models, before any weights load. Each rank takes a share."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opsd.config import Config
from opsd.data import Clip, Source, load_image, load_video, repeat_keys, unread_columns
from opsd.distributed import World
from opsd.errors import UserError, blame
from opsd.file_digests import FileDigests
from opsd.method import Method
from opsd.models import Family, PretrainedModel, demonstration_ids, needs_whole_prompt, omits_thought
from opsd.plugins import STUDENT, TEACHER
from opsd.preprocessing.media_digests import media_digest
from opsd.preprocessing.split import ENTRY, Split, row_digest, short_hash
from opsd.preprocessing.truncation import Truncator
from opsd.rewards import Grader
from opsd.teacher import TeacherViews, cannot_be_served, overridden_settings
from opsd.types import Example, ImageSource, VideoShape, VideoSource

_CHUNK_ROWS = 64  # whose media are decoded side by side
_REMEMBERED_FILES = 100_000

Medium = ImageSource | VideoSource
Measure = tuple[Any, int]  # a size or a video's shape, and a key that is equal for equal pixels


@dataclass
class Findings:
    entries: list[np.ndarray] = field(default_factory=list)
    links: list[np.ndarray] = field(default_factory=list)  # rows of (entry, key), for `choose_held_out`
    questions: list[tuple[int, int]] = field(default_factory=list)  # each entry's `repeat_keys`, if any is held out
    bad: list[str] = field(default_factory=list)
    overridden: Counter[str] = field(default_factory=Counter)
    shown: set[str] = field(default_factory=set)  # the roles of the models that read any row
    privileged: set[str] = field(default_factory=set)  # those that are shown something else than the student
    lendable: set[str] = field(default_factory=set)  # those whose privilege is a row's, which another row can borrow
    unread: dict[str, None] = field(default_factory=dict)  # the columns that went nowhere, in order
    has_tools: bool = False
    omitted_thoughts: int = 0  # of demonstrations, since the student's thinking is off


@dataclass(frozen=True)
class RowValidator:
    sides: Mapping[str, PretrainedModel]  # by role
    method: Method
    grader: Grader
    config: Config
    world: World
    held_out_views: TeacherViews
    # Returns whether a held-out example has an answer, and raises if nothing could measure it.
    check_held_out: Callable[[Example], bool]
    stop_at_bad: bool
    inspect: Callable[[Example, Sequence[Family]], None]  # is shown each good example, and its models' families

    def scan(self, sources: Sequence[Source], held_out: bool) -> tuple[Split, Findings]:
        whole = Findings([np.empty(0, ENTRY)], [np.empty((0, 2), np.int64)])
        for number, source in enumerate(sources):
            for share in self.world.all_gather(self._scan_share(number, source, held_out)):
                earlier = sum(map(len, whole.entries))
                whole.links += [links + np.array([earlier, 0]) for links in share.links]
                whole.entries += share.entries
                whole.questions += share.questions
                whole.bad += share.bad
                whole.overridden += share.overridden
                whole.shown |= share.shown
                whole.privileged |= share.privileged
                whole.lendable |= share.lendable
                whole.unread |= share.unread
                whole.has_tools |= share.has_tools
                whole.omitted_thoughts += share.omitted_thoughts
            if whole.bad and self.stop_at_bad:
                break
        return Split(sources, np.concatenate(whole.entries), self.config, self._views(held_out)), whole

    def _views(self, held_out: bool) -> TeacherViews:
        return self.held_out_views if held_out else self.method.views

    def _scan_share(self, number: int, source: Source, held_out: bool) -> Findings:
        found, rows, count = Findings(), self.world.shard(range(len(source))), 0
        scope = f"media of {source.path} in {Path.cwd()}, share {self.world.rank} of {self.world.size}, {held_out}"
        holds_out_rows = bool(self.config.data.eval or self.config.data.eval_fraction)
        with _Measurer(keyed=holds_out_rows) as media, FileDigests(scope) as digests:
            truncator = self._truncator(media, held_out)
            for start in range(0, len(rows), _CHUNK_ROWS):
                chunk = {row: self._read(source, row, held_out) for row in rows[start : start + _CHUNK_ROWS]}
                media.decode([each for read in chunk.values() if not isinstance(read, str) for each in read[0]])
                entries, links = [], []
                for row, read in chunk.items():
                    try:
                        if isinstance(read, str):
                            raise UserError(read)
                        examples, digest = read
                        checked = [self._check(example, truncator, held_out) for example in examples]
                        files = [self._media_digest(example, digests, held_out) for example in examples]
                    except UserError as error:
                        found.bad.append(str(error))
                        continue
                    for turn, (example, measured) in enumerate(zip(examples, checked, strict=True)):
                        links += [(count, key) for key in media.keys_of(example, digest)]
                        entries.append((number, row, turn, *measured, digest, files[turn]))
                        found.questions += media.questions_of(example)
                        self._note(example, found, held_out)
                        count += 1
                found.entries.append(np.array(entries, ENTRY))
                found.links.append(np.array(links, np.int64).reshape(-1, 2))
                if found.bad and self.stop_at_bad:
                    break
        return found

    def _media_digest(self, example: Example, digests: FileDigests, held_out: bool) -> int:
        # Whether teachers see a held-out row depends on `eval.teachers`, which may change when a run resumes.
        views = [example.student] if held_out else example.views.values()
        with blame(example.origin):
            return media_digest(views, digests)

    def _note(self, example: Example, found: Findings, held_out: bool) -> None:
        views = example.views
        found.overridden.update(overridden_settings(example, self.config.teacher) if TEACHER in views else ())
        if self.config.data.response_prefix not in (None, example.student.prefill):
            found.overridden["keep the start of a reply in their prompt over data.response_prefix"] += 1
        found.shown |= views.keys()
        found.privileged |= {role for role, view in views.items() if view != example.student}
        found.lendable |= self._views(held_out).with_rows_privilege(example)
        found.unread |= unread_columns(example.roles)
        found.has_tools |= bool(example.student.tools)
        if self.method.needs_demonstrations and not held_out:
            found.omitted_thoughts += omits_thought(self.sides[STUDENT].family, example)
        self.inspect(example, [self.sides[role].family for role in views])

    def _truncator(self, media: "_Measurer", held_out: bool) -> Truncator:
        """Under `data.eval_fraction`, any row may be held out, so each must leave room for the longer reply."""
        config, student = self.config, self.sides[STUDENT]
        lengths = {} if held_out and config.eval.max_new_tokens else {"rollout": config.rollout.max_new_tokens}
        if (held_out or config.data.eval_fraction) and config.eval.max_new_tokens:
            lengths["eval"] = config.eval.max_new_tokens
        if held_out:
            student = replace(student, family=student.family.with_template_kwargs(config.eval.chat_template_kwargs))
        longest = max(lengths, key=lengths.__getitem__)
        new_tokens = f"{longest}.max_new_tokens", lengths[longest]
        return Truncator({**self.sides, STUDENT: student}, config, new_tokens, media.size_of)

    def _read(self, source: Source, row: int, held_out: bool) -> tuple[list[Example], int] | str:
        """The row's examples and digest, or what is wrong with it."""
        try:
            written = source.raw_row(row)
            examples = [self._views(held_out).add(example) for example in source.examples(row, written)]
        except UserError as error:
            return str(error)
        return examples, row_digest(written)

    def _check(self, example: Example, truncator: Truncator, held_out: bool) -> tuple[Any, ...]:
        """Return the example's truncation, its two lengths, and whether it has an answer, as `ENTRY` has them."""
        method = self.method
        with blame(example.origin):
            if held_out:
                has_answer = self.check_held_out(example)
                return *truncator.measure(example), has_answer
            self.grader.require_gradable(example, method.needs_correct, method.needs_rewards)
            measured = truncator.measure(example)
            for role, view in example.views.items():
                is_served = role != STUDENT and self.config.all_teachers[role].url
                if is_served and needs_whole_prompt(self.sides[role].family, view):
                    raise UserError(cannot_be_served(role))
            if method.needs_demonstrations:
                self._require_demonstration(example, *measured[1:])
        return *measured, self._could_be_graded_if_held_out(example)

    def _require_demonstration(self, example: Example, student_length: int, teacher_length: int) -> None:
        if example.demonstration is None:
            raise UserError(f"the row needs an `answer`, since {self._why_demonstrations()}")
        ids = demonstration_ids(self.sides[STUDENT].family, example)
        for role in example.views if self.config.loss.off_policy_share else [STUDENT]:
            length, context = student_length if role == STUDENT else teacher_length, self.sides[role].context_length
            if length + len(ids) > context:
                raise UserError(
                    f"with its answer's {len(ids)} tokens, the prompt is past the {role}'s context of {context}"
                )

    def _why_demonstrations(self) -> str:
        for name in self.config.loss.routing.objectives:
            if self.method.terms[name].trains_on_demonstration:
                return f"loss.routing has {name}"
        return "loss.off_policy_share is set" if self.config.loss.off_policy_share else "train.sft_steps is set"

    def _could_be_graded_if_held_out(self, example: Example) -> bool:
        if self.config.data.eval_fraction:
            with suppress(UserError):
                self.grader.require_gradable(example, check=True, rewards=False)
                return True
        return False


class _Measurer(ThreadPoolExecutor):
    """Decodes each medium in full, since a file that was cut off still has a valid header."""

    def __init__(self, keyed: bool) -> None:
        super().__init__(max(4, torch.get_num_threads()))
        self._keyed = keyed
        self._measure_file = lru_cache(_REMEMBERED_FILES)(self._measure)
        self._chunk: dict[Medium, Measure | str] = {}

    def decode(self, examples: Sequence[Example]) -> None:
        views = (view for example in examples for view in example.views.values())
        media = list({medium: None for view in views for medium in view.media})
        self._chunk = dict(zip(media, self.map(self._measure_once, media), strict=True))

    def size_of(self, medium: Medium) -> Any:
        return self._measured(medium)[0]

    def keys_of(self, example: Example, digest: int) -> Iterator[int]:
        """Examples that share a key must not be split between training and evaluation."""
        if self._keyed:
            view = example.student
            yield digest
            yield from (self._measured(medium)[1] for medium in view.media)
            if not view.media:
                yield short_hash(repr(view.messages).encode(), example.scenario.encode())

    def questions_of(self, example: Example) -> Iterator[tuple[int, int]]:
        """Yield the example's `repeat_keys`, in a run that holds out rows."""
        if self._keyed:
            yield repeat_keys(example, [self._measured(medium)[1] for medium in example.student.media])

    def _measured(self, medium: Medium) -> Measure:
        if isinstance(measure := self._chunk[medium], str):
            raise UserError(measure)
        return measure

    def _measure_once(self, medium: Medium) -> Measure | str:
        """Embedded bytes are not remembered, since that would keep them in memory."""
        files = medium.path if isinstance(medium, ImageSource) else medium.content
        embedded = any(isinstance(file, bytes) for file in (files if isinstance(files, tuple) else [files]))
        return self._measure(medium) if embedded else self._measure_file(medium)

    def _measure(self, medium: Medium) -> Measure | str:
        try:
            clip = Clip([load_image(medium)], 0) if isinstance(medium, ImageSource) else load_video(medium)
        except UserError as error:
            return str(error)
        frames = clip.frames
        size = frames[0].height, frames[0].width
        key = short_hash(*(frame.tobytes() for frame in frames)) if self._keyed else 0
        return size if isinstance(medium, ImageSource) else VideoShape(len(frames), *size, clip.fps), key
