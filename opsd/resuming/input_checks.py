"""Compares a job's inputs with those that its run has recorded, and collects the identity that it will record."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from opsd.checkpoints import RunIdentity
from opsd.config import Config, StudentSettings, TeacherSettings, build_config, is_import_path
from opsd.distributed import World
from opsd.identity import (
    Kind,
    Part,
    changed_parts,
    data_parts,
    model_parts,
    plugin_parts,
    scored_rows_part,
    template_part,
)
from opsd.plugins import STUDENT, TEACHER, Plugin, role_of
from opsd.preprocessing import Dataset, Inputs, Split
from opsd.resuming.lost_rows import rows_at_the_start, splits_of, stored_entries, without_lost_rows

log = logging.getLogger(__name__)

S = TypeVar("S", StudentSettings, TeacherSettings)


def with_pinned_revisions(config: Config, recorded: RunIdentity | None) -> Config:
    """Keep each hub model at the run's commit, though its branch may have moved on."""
    if recorded is None:
        return config
    earlier = build_config(recorded.settings, {})
    revisions = recorded.revisions

    def pinned(role: str, now: S, then: S | None) -> S:
        is_same = then is not None and (now.model, now.revision) == (then.model, then.revision)
        if is_same and role in revisions:
            return now.model_copy(update={"revision": revisions[role]})
        return now

    student = pinned(STUDENT, config.student, earlier.student)
    teacher = pinned(TEACHER, config.teacher, earlier.teacher)
    teachers = {
        name: pinned(role_of(name), settings, earlier.teachers.get(name)) for name, settings in config.teachers.items()
    }
    return config.model_copy(update={"student": student, "teacher": teacher, "teachers": teachers})


class JobInputs:
    """The parts of a job's identity, beside what its run has `recorded` at `checkpoint`. Every rank has the same."""

    def __init__(
        self,
        inputs: Inputs,
        callbacks: Sequence[Plugin],
        config: Config,
        world: World,
        recorded: RunIdentity | None,
        checkpoint: Path | None,
    ) -> None:
        self._inputs = inputs
        self._callbacks = callbacks
        self._config = config
        self._world = world
        self._recorded = recorded
        self._stored_entries = stored_entries(checkpoint)
        self._state: set[str] = set()  # the keys of values that the user's objects have changed by themselves

        self.data: Dataset = inputs.data  # what the job goes on with
        self.splits = splits_of(inputs.data)  # what the run began with
        if began := self._splits_before_rows_went_bad():
            self.data = without_lost_rows(inputs.data, began, config)
            self.splits = began

        self.parts = [self._marked(template_part(model), model.role) for model in inputs.sides]
        for setting, split in self.splits.items():
            self.parts += data_parts(setting, split, self._first_row_with_other_media(setting, split))
        if self.data.retained:
            self.parts += data_parts("eval.retain", self.data.retained.prompts)
        self.parts.append(scored_rows_part(self.data.held_out))
        self.parts += world.run_on_main(self._code_parts)

    def add_model_files(self) -> None:
        """Add the files of the student and of each frozen, local teacher. The first time, that reads all of them."""
        teachers = self._config.all_teachers
        models = [self._inputs.student]
        for role, teacher in self._inputs.teachers.items():
            if not teachers[role].url and not teachers[role].update_rate:
                models.append(teacher)
        self.parts += self._world.run_on_main(
            lambda: [self._marked(part, model.role) for model in models for part in model_parts(model)]
        )

    def changes(self, *kinds: Kind) -> list[str]:
        """Return a sentence about each part of these kinds that differs from the run's record."""
        recorded = self._recorded.fingerprints if self._recorded else {}
        sentences = [part.change for part in changed_parts(recorded, self.parts) if part.kind in kinds]
        return list(dict.fromkeys(sentences))

    def fingerprints(self) -> dict[str, str]:
        """Return the digests to record, on the main rank.

        A value that has changed while the job ran, such as a counter, is a plug-in's state and no input.
        """
        digests = {part.key: part.digest for part in self.parts}
        self._state |= {part.key for part in changed_parts(digests, self._code_parts())}
        return {key: digest for key, digest in digests.items() if key not in self._state}

    def _marked(self, part: Part, role: str) -> Part:
        """Mark a teacher's part as one that decides the scores, if the divergence from it ranks the run."""
        data = self._inputs.data
        ranks_the_run = role in data.scoring_teachers and not data.held_out.entries["answered"].any()
        return replace(part, decides_scores=True) if ranks_the_run else part

    def _code_parts(self) -> list[Part]:
        parts = []
        environments = self._inputs.environments
        for plugin in (*self._inputs.method.plugins, *self._callbacks, *(environments.plugins if environments else ())):
            if is_import_path(plugin.name):
                parts += plugin_parts(plugin.kind, plugin.name, plugin.fingerprint, self._config)
        for name, fingerprint in self._inputs.grader.fingerprints.items():
            parts += plugin_parts("reward", name, fingerprint, self._config)
        return parts

    def _splits_before_rows_went_bad(self) -> dict[str, Split] | None:
        recorded = self._recorded
        if recorded is None or not self._stored_entries or not self.data.skipped:
            return None
        if all(recorded.fingerprints[setting] == split.fingerprint() for setting, split in self.splits.items()):
            return None
        if recorded.settings["data"]["max_prompt_tokens"] != self._config.data.max_prompt_tokens:
            return None
        return rows_at_the_start(self.data, self._stored_entries, self._config)

    def _first_row_with_other_media(self, setting: str, split: Split) -> str | None:
        stored = self._stored_entries.get(setting)
        if stored is None or not np.array_equal(stored["digest"], split.entries["digest"]):
            return None
        differing = np.flatnonzero(stored["media"] != split.entries["media"])
        return split.origin(int(differing[0])) if len(differing) else None
