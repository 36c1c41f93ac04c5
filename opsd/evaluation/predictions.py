"""A reply as a line of JSON, and the file of them that `opsd eval` leaves in the run folder."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from opsd.atomic_io import replace_text
from opsd.config import Config, recorded_settings
from opsd.episode_records import episode_record
from opsd.evaluation.accuracy import Reply
from opsd.evaluation.metrics import student_metrics

log = logging.getLogger(__name__)


def write_predictions(path: Path, replies: Sequence[Reply], model: str, several_sources: bool, config: Config) -> None:
    """An earlier file takes the next free number, so `predictions-1.jsonl` is the oldest."""
    if path.exists():
        numbered = (re.fullmatch(rf"{path.stem}-(\d+)", each.stem) for each in path.parent.iterdir())
        last = max((int(found[1]) for found in numbered if found), default=0)
        log.info(f"The earlier replies are now in {path.rename(path.with_stem(f'{path.stem}-{last + 1}'))}")
    if (folder := Path(model).expanduser()).exists():
        model = str(folder.absolute())
    origin = {"model": model, "scoring": recorded_settings(config, student_metrics(replies))}
    lines = (json.dumps(verdict_of(reply, several_sources) | origin) for reply in replies)
    replace_text(path, "".join(f"{line}\n" for line in lines))


def verdict_of(reply: Reply, several_sources: bool) -> dict[str, Any]:
    record: dict[str, Any] = {"id": reply.id, "text": reply.text}
    if reply.score is not None:
        record |= {"correct": reply.correct, "score": reply.score}
    if reply.divergence is not None:
        record |= {"divergence": reply.divergence, "tokens": len(reply.ids)}
    record |= {"source": reply.source} if several_sources else {}
    if reply.samples_correct:
        record |= {"samples_correct": reply.samples_correct, "samples_score": fmean(reply.samples_scores)}
    if reply.episode:
        record["episode"] = episode_record(reply.episode)
    asked = reply.question
    answers = [] if reply.score is None else [*asked.answers]
    return record | {"key": asked.key, "question": asked.text, "answers": answers, "images": [*asked.images]}
