"""The JSON form of an evaluated reply, and the file of such replies that `opsd eval` and `opsd probe` write."""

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
from opsd.evaluation.accuracy import GradedReply
from opsd.evaluation.metrics import student_metrics

log = logging.getLogger(__name__)


def write_predictions(
    path: Path, replies: Sequence[GradedReply], model: str, several_sources: bool, config: Config
) -> None:
    """Write one JSON line for each reply, with the model's name and the settings that decided its score.

    An existing file at `path` is kept under a numbered name.
    """
    if path.exists():
        renamed = path.rename(_next_numbered_path(path))
        log.info(f"The earlier replies are now in {renamed}")
    model_folder = Path(model).expanduser()
    if model_folder.exists():
        model = str(model_folder.absolute())
    provenance = {"model": model, "scoring": recorded_settings(config, student_metrics(replies))}
    lines = (json.dumps(verdict_record(reply, several_sources) | provenance) for reply in replies)
    replace_text(path, "".join(f"{line}\n" for line in lines))


def _next_numbered_path(path: Path) -> Path:
    """Return `path` with a number above all those in use, so that `predictions-1.jsonl` is the oldest."""
    last_number = 0
    for sibling in path.parent.iterdir():
        if match := re.fullmatch(rf"{path.stem}-(\d+)", sibling.stem):
            last_number = max(last_number, int(match[1]))
    return path.with_stem(f"{path.stem}-{last_number + 1}")


def verdict_record(reply: GradedReply, several_sources: bool) -> dict[str, Any]:
    """Return a reply as a JSON record, with its grades and its question. What was not measured is left out."""
    record: dict[str, Any] = {"id": reply.id, "text": reply.text}
    if reply.score is not None:
        record |= {"correct": reply.correct, "score": reply.score}
    if reply.divergence is not None:
        record |= {"divergence": reply.divergence, "tokens": len(reply.ids)}
    if several_sources:
        record["source"] = reply.source
    if reply.samples_correct:
        record |= {"samples_correct": reply.samples_correct, "samples_score": fmean(reply.samples_scores)}
    if reply.episode:
        record["episode"] = episode_record(reply.episode)

    question = reply.question
    record["key"] = question.key
    record["question"] = question.text
    record["answers"] = [] if reply.score is None else list(question.answers)
    record["images"] = list(question.images)
    return record
