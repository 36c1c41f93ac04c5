"""A step's samples as W&B's media."""

import base64
import io
from statistics import fmean
from typing import Any

from PIL import Image

from opsd.episode_records import episode_as_text
from opsd.reporting.panels import SAMPLES_TABLE
from opsd.reporting.sample_files import SampleRecord

_EPISODE_COLUMNS = ("turns", "finish_reason", "environment_reward", "episode_images")


def as_artifact(record: SampleRecord) -> dict[str, Any]:
    """A table with the images in its cells. W&B stages it outside the run's folder until it is uploaded."""
    return {SAMPLES_TABLE: _table(record, _images(record))}


def as_run_files(record: SampleRecord, run: Any) -> dict[str, Any]:
    """For an offline run, whose folder may move: an artifact's records hold absolute paths, and a run's files do not.

    Only an artifact can hold images in a table, so here each image is logged beside it, under the name in its cell.
    """
    images = {f"sample_images/{number}": image for number, image in enumerate(_images(record), start=1)}
    table = _table(record, list(images))
    table.bind_to_run(run, SAMPLES_TABLE, record["step"])  # W&B makes an artifact only of a table that is not bound
    return {SAMPLES_TABLE: table, **images}


def _images(record: SampleRecord) -> list[Any]:
    import wandb

    return [wandb.Image(Image.open(io.BytesIO(base64.b64decode(each))), file_type="jpg") for each in record["pictures"]]


def _table(record: SampleRecord, pictures: list[Any]) -> Any:
    import wandb

    sides = [f"{side}_{part}" for side in ("student", "teacher") for part in ("images", "prompt")]
    columns: list[str | int] = ["step", "id", *sides, "completion", "answer", "correct", "mean_divergence"]
    has_episodes = any("episode" in completion for shown in record["examples"] for completion in shown["completions"])
    if has_episodes:
        columns += _EPISODE_COLUMNS
    table = wandb.Table(columns=columns, allow_mixed_types=True)
    for example in record["examples"]:
        seen: list[Any] = []
        for side in (example["student"], example["teacher"]):
            seen += (
                [[pictures[number] for number in side["pictures"]] or None, side["prompt"]] if side else [None, None]
            )
        for completion in example["completions"]:
            episode = completion.get("episode")
            text = episode_as_text(episode) if episode else "".join(token["text"] for token in completion["tokens"])
            divergences = [token["divergence"] for token in completion["tokens"] if "divergence" in token]
            judged = example["answer"], completion.get("correct"), fmean(divergences) if divergences else None
            played = _episode_cells(episode, pictures) if has_episodes else []
            table.add_data(record["step"], example["id"], *seen, text, *judged, *played)
    return table


def _episode_cells(episode: dict[str, Any] | None, pictures: list[Any]) -> list[Any]:
    """Return a row's cells under `_EPISODE_COLUMNS`. A demonstration is no episode, and leaves them empty."""
    if episode is None:
        return [None] * len(_EPISODE_COLUMNS)
    images = [pictures[number] for part in (episode, *episode["turns"]) for number in part["pictures"]]
    return [episode["turns"][-1]["number"], episode["finish_reason"], episode["reward"], images or None]
