"""The parts that a run's identity consists of, and their comparison with a record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto


class InputKind(Enum):
    """What a change to a part means for a run that resumes."""

    WEIGHTS = auto()  # the run cannot go on, since what it has trained belongs to these
    CONTENT = auto()  # it goes on only under `train.allow_changed_inputs`
    CODE = auto()  # it goes on with a warning, since mending a plug-in is how a run gets past its failure
    DERIVED = auto()  # it follows from other parts, which decide


@dataclass(frozen=True)
class InputPart:
    """One input of a run, such as the training rows or a teacher's weights, with its digest."""

    key: str  # its name in a checkpoint's `fingerprints`
    digest: str
    kind: InputKind
    change: str  # the sentence that tells the user that it has changed
    decides_scores: bool = False  # whether held-out scores from before and after a change measure different things
    unrecorded: str | None = None  # the digest that it had in every run which did not record it, if that is known


def changed_parts(recorded: Mapping[str, str], parts: Iterable[InputPart]) -> list[InputPart]:
    """Return the parts whose digests differ from those `recorded` under their keys.

    Earlier versions recorded fewer parts. One without a record counts as unchanged, unless its `unrecorded` says what
    its digest was in those versions.
    """
    changed = []
    for part in parts:
        assumed_digest = part.unrecorded or part.digest
        if recorded.get(part.key, assumed_digest) != part.digest:
            changed.append(part)
    return changed
