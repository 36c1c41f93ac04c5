"""The parts that an identity consists of, and the one comparison that every caller makes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto


class Kind(Enum):
    """What a change to a part means for a run that resumes."""

    WEIGHTS = auto()  # the run cannot go on, since what it has trained belongs to these
    CONTENT = auto()  # it goes on only under `train.allow_changed_inputs`
    CODE = auto()  # it goes on with a warning, since mending a plug-in is how a run gets past its failure
    DERIVED = auto()  # it follows from other parts, which decide


@dataclass(frozen=True)
class Part:
    """One input of a run, such as the training rows or a teacher's weights."""

    key: str  # its name in a checkpoint's `fingerprints`
    digest: str
    kind: Kind
    change: str  # the sentence that tells the user that it has changed
    decides_scores: bool = False  # whether held-out scores from before and after a change measure different things
    unrecorded: str | None = None  # the digest that it had in every run which did not record it, if that is known


def changed_parts(recorded: Mapping[str, str], parts: Iterable[Part]) -> list[Part]:
    """Return the parts that differ from the `recorded` digests.

    Earlier versions recorded fewer parts, so one without a record counts as unchanged unless its digest then is known.
    """
    return [part for part in parts if recorded.get(part.key, part.unrecorded or part.digest) != part.digest]
