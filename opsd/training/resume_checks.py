"""Checks that a resumed job has the data and the models that its run began with."""

import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from opsd.config import Config, StudentSettings, TeacherSettings, build_config, is_import_path
from opsd.distributed import World
from opsd.plugins import STUDENT, TEACHER, Plugin, role_of
from opsd.preprocessing import Dataset, Inputs, Split
from opsd.training.model_loading import Models
from opsd.training.resume import ResumePoint
from opsd.training.run_settings import changed_sources, refuse_changes

log = logging.getLogger(__name__)

S = TypeVar("S", StudentSettings, TeacherSettings)

_ROWS_FILE = "rows.npz"  # the examples that a run began with, so that it can go on without those that have gone bad


class ResumeChecker:
    """It also collects the `fingerprints` and `files` that this job's checkpoints will record for the next check."""

    def __init__(self, start: ResumePoint, config: Config, world: World) -> None:
        self._start, self._config, self._world = start, config, world
        self._recorded = start.manifest.run.fingerprints if start.manifest else None
        self.fingerprints: dict[str, str] = {}
        self.files: dict[str, bytes] = {}

    def pinned_config(self) -> Config:
        """A hub model stays at the run's commit, though its branch has moved on."""
        if not self._start.manifest:
            return self._config
        run, config = self._start.manifest.run, self._config
        earlier = build_config(run.settings, {})

        def pinned(role: str, now: S, then: S | None) -> S:
            is_same = then and (now.model, now.revision) == (then.model, then.revision)
            return (
                now.model_copy(update={"revision": run.revisions[role]}) if is_same and role in run.revisions else now
            )

        teachers = {
            name: pinned(role_of(name), each, earlier.teachers.get(name)) for name, each in config.teachers.items()
        }
        student = pinned(STUDENT, config.student, earlier.student)
        teacher = pinned(TEACHER, config.teacher, earlier.teacher)
        return config.model_copy(update={"student": student, "teacher": teacher, "teachers": teachers})

    def check_inputs(self, inputs: Inputs) -> Dataset:
        """Returns the data to go on with."""
        self._check({f"{side.role}.chat_template": side.template_fingerprint for side in inputs.sides})
        data, splits = inputs.data, _splits(inputs.data)
        if self._recorded is not None and changed_sources(self._recorded, _fingerprints(splits)):
            if data.skipped and (began := self._rows_at_the_start(data)):
                data, splits = self._without_lost_rows(data, began), began
        self._check(_fingerprints(splits))
        np.savez(file := io.BytesIO(), allow_pickle=False, **{key: split.entries for key, split in splits.items()})
        self.files[_ROWS_FILE] = file.getvalue()
        return data

    def check_plugins(self, plugins: Sequence[Plugin], rewards: Mapping[str, str]) -> None:
        """A changed one is not refused, since mending it is how a run gets past its failure."""
        found = {f"{each.kind} {each.name}": each.fingerprint for each in plugins if is_import_path(each.name)}
        found |= {f"reward {name}": fingerprint for name, fingerprint in rewards.items()}
        self.fingerprints |= found
        for name, fingerprint in found.items():
            if (self._recorded or {}).get(name, fingerprint) != fingerprint:
                log.warning(
                    f"The {name} has changed since step {self._start.step} was saved. The run goes on with the new "
                    "code, so its results may differ from those it would have had."
                )

    def check_models(self, models: Models) -> None:
        self._check(models.fingerprints)

    def _check(self, fingerprints: Mapping[str, str]) -> None:
        self.fingerprints |= fingerprints
        if self._recorded is not None:
            refuse_changes(changed_sources(self._recorded, fingerprints), self._config)

    def _rows_at_the_start(self, data: Dataset) -> dict[str, Split] | None:
        """None unless the data is the same, but for rows that have gone bad."""
        assert self._start.checkpoint and self._start.manifest
        if self._start.manifest.run.settings["data"]["max_prompt_tokens"] != self._config.data.max_prompt_tokens:
            return None
        with np.load(self._start.checkpoint / _ROWS_FILE) as file:
            stored = dict(file)
        began = {key: replace(split, entries=stored[key]) for key, split in _splits(data).items()}
        for key, split in began.items():
            good = self._good(data, key)
            lost = split.entries[~_among(split.entries, good)]
            if not all(split.is_as_written(entry) for entry in lost) or _among(lost, good, ["source", "row"]).any():
                return None
        everything = np.concatenate(list(stored.values()))
        return began if all(_among(split.entries, everything).all() for split in _splits(data).values()) else None

    def _without_lost_rows(self, data: Dataset, began: Mapping[str, Split]) -> Dataset:
        """The next good row of the same source takes a lost row's place, so that no other row moves or is held out."""
        train, held_out = began["data.train"], began["data.eval"]
        good = np.flatnonzero(_among(train.entries, self._good(data, "data.train")))
        stand_ins, sources = np.arange(len(train)), train.entries["source"]
        for lost in np.setdiff1d(stand_ins, good):
            own = good[sources[good] == sources[lost]]  # a blend's order depends on each source's size
            choices = own if len(own) else good
            stand_ins[lost] = choices[np.searchsorted(choices, lost) % len(choices)]
        train = replace(train, entries=train.entries[stand_ins], donors=None)
        held_out = held_out.where(_among(held_out.entries, self._good(data, "data.eval")))
        log.warning(
            f"{len(train) - len(good)} training and {len(began['data.eval']) - len(held_out)} held-out example(s) have "
            "gone bad since the run began. Other rows take the turns of the first, and the second are not scored."
        )
        if data.train.donors is not None:
            train, held_out = (split.shuffled(data.train.borrowers) for split in (train, held_out))
        return replace(data, train=train, held_out=held_out)

    def _good(self, data: Dataset, key: str) -> np.ndarray:
        """Under `data.eval_fraction`, the good rows were split anew, so both splits are searched."""
        splits = _splits(data).values() if self._config.data.eval_fraction else [_splits(data)[key]]
        return np.concatenate([split.entries for split in splits])


def _splits(data: Dataset) -> dict[str, Split]:
    return {"data.train": data.train, "data.eval": data.held_out}


def _fingerprints(splits: Mapping[str, Split]) -> dict[str, str]:
    return {key: split.fingerprint() for key, split in splits.items()}


def _among(entries: np.ndarray, others: np.ndarray, fields: list[str] | None = None) -> np.ndarray:
    def keys(table: np.ndarray) -> list[bytes]:
        columns = [table[name] for name in fields or ("source", "row", "turn", "fit", "digest")]
        return [b"".join(value.tobytes() for value in values) for values in zip(*columns, strict=True)]

    known = set(keys(others))
    return np.array([key in known for key in keys(entries)], bool)
