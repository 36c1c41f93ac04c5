"""The digests of a job's inputs, to compare with those that its run has recorded and to record in turn."""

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
    InputKind,
    InputPart,
    changed_parts,
    data_parts,
    model_parts,
    plugin_parts,
    scored_rows_part,
    template_part,
)
from opsd.plugins import STUDENT, TEACHER, Plugin, role_of
from opsd.preprocessing import Dataset, Inputs, Split
from opsd.resuming.lost_rows import restore_original_splits, splits_of, stored_entries, without_lost_rows

log = logging.getLogger(__name__)

S = TypeVar("S", StudentSettings, TeacherSettings)


def with_pinned_revisions(config: Config, recorded: RunIdentity | None) -> Config:
    """Return the config with each hub model pinned to the commit that the run `recorded`, since a branch can move.

    A model whose name or revision the user has changed is left as it is.
    """
    if recorded is None:
        return config
    earlier = build_config(recorded.settings, {})
    revisions = recorded.revisions

    def pinned(role: str, settings: S, earlier_settings: S | None) -> S:
        if earlier_settings is None or role not in revisions:
            return settings
        if (settings.model, settings.revision) != (earlier_settings.model, earlier_settings.revision):
            return settings
        return settings.model_copy(update={"revision": revisions[role]})

    student = pinned(STUDENT, config.student, earlier.student)
    teacher = pinned(TEACHER, config.teacher, earlier.teacher)
    teachers = {
        name: pinned(role_of(name), settings, earlier.teachers.get(name)) for name, settings in config.teachers.items()
    }
    return config.model_copy(update={"student": student, "teacher": teacher, "teachers": teachers})


class JobInputs:
    """The digests of a job's inputs, beside those that its run has `recorded`. Every rank builds the same one.

    Attributes:
        data: The rows that the job trains and evaluates on.
        splits: The rows that the run began with, by setting, including any that have become unreadable since.
        parts: The digest of each input. The models' files are added later, by `add_model_files`.
    """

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
        # The keys of values that the user's objects have changed by themselves.
        self._plugin_state_keys: set[str] = set()

        self.data: Dataset = inputs.data
        self.splits = splits_of(inputs.data)
        original_splits = self._splits_before_rows_went_bad()
        if original_splits:
            self.data = without_lost_rows(inputs.data, original_splits, config)
            self.splits = original_splits

        self.parts = [self._mark_if_scoring(template_part(model), model.role) for model in inputs.models]
        for setting, split in self.splits.items():
            self.parts += data_parts(setting, split, self._first_row_with_other_media(setting, split))
        if self.data.retained:
            self.parts += data_parts("eval.retain", self.data.retained.prompts)
        self.parts.append(scored_rows_part(self.data.held_out))
        self.parts += world.run_on_main(self._code_parts)

    def add_model_files(self) -> None:
        """Add to `parts` the digests of the files of the student and of each frozen, local teacher.

        Every rank must call it. The main rank reads all of the weights, unless their digests are cached.
        """
        models = [self._inputs.student]
        for role, teacher in self._inputs.teachers.items():
            settings = self._config.all_teachers[role]
            if not settings.url and not settings.update_rate:
                models.append(teacher)

        def hash_models() -> list[InputPart]:
            parts = []
            for model in models:
                parts += [self._mark_if_scoring(part, model.role) for part in model_parts(model)]
            return parts

        self.parts += self._world.run_on_main(hash_models)

    def changes(self, *kinds: InputKind) -> list[str]:
        """Return a sentence about each input of these `kinds` that differs from the run's record."""
        recorded = self._recorded.fingerprints if self._recorded else {}
        sentences = [part.change for part in changed_parts(recorded, self.parts) if part.kind in kinds]
        return list(dict.fromkeys(sentences))

    def fingerprints(self) -> dict[str, str]:
        """Return the digests to record for this job, by key. Only the main rank calls it.

        A plug-in's value that has changed while the job ran, such as a counter, is state and not an input, so it is
        left out.
        """
        digests = {part.key: part.digest for part in self.parts}
        self._plugin_state_keys |= {part.key for part in changed_parts(digests, self._code_parts())}
        return {key: digest for key, digest in digests.items() if key not in self._plugin_state_keys}

    def _mark_if_scoring(self, part: InputPart, role: str) -> InputPart:
        """Return a model's `part`, with `decides_scores` set if the divergence from that model picks the best step.

        That is so if `role` is a teacher that scores the held-out replies, and no held-out row has a gold answer.
        """
        data = self._inputs.data
        ranks_the_run = role in data.scoring_teachers and not data.held_out.entries["answered"].any()
        return replace(part, decides_scores=True) if ranks_the_run else part

    def _code_parts(self) -> list[InputPart]:
        """Return the current digests of all the user's code: method plug-ins, callbacks, environments and rewards."""
        parts = []
        plugins = [*self._inputs.method.plugins, *self._callbacks]
        if self._inputs.environments:
            plugins += self._inputs.environments.plugins
        for plugin in plugins:
            if is_import_path(plugin.name):
                parts += plugin_parts(plugin.kind, plugin.name, plugin.fingerprint, self._config)
        for name, fingerprint in self._inputs.grader.fingerprints.items():
            parts += plugin_parts("reward", name, fingerprint, self._config)
        return parts

    def _splits_before_rows_went_bad(self) -> dict[str, Split] | None:
        """Return the splits that the run began with if the current ones only lack rows that have become unreadable.

        Return None if nothing has changed, or if anything else has.
        """
        recorded = self._recorded
        if recorded is None or not self._stored_entries or not self.data.skipped:
            return None
        if all(recorded.fingerprints[setting] == split.fingerprint() for setting, split in self.splits.items()):
            return None
        if recorded.settings["data"]["max_prompt_tokens"] != self._config.data.max_prompt_tokens:
            return None
        return restore_original_splits(self.data, self._stored_entries, self._config)

    def _first_row_with_other_media(self, setting: str, split: Split) -> str | None:
        """Return the file and line of the first row whose images or videos differ from the checkpoint's record.

        Return None if there is none, or if the rows themselves have changed.
        """
        stored = self._stored_entries.get(setting)
        if stored is None or not np.array_equal(stored["digest"], split.entries["digest"]):
            return None
        changed_indices = np.flatnonzero(stored["media"] != split.entries["media"])
        return split.origin(int(changed_indices[0])) if len(changed_indices) else None
