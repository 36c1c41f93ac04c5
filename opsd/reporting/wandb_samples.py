"""Conversion of an explained step's samples to a W&B table and images."""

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
    """Return a step's samples for an online W&B run to log, as one table with the images in its cells.

    W&B stages such a table as an artifact, outside the run's folder, until it is uploaded.
    """
    return {SAMPLES_TABLE: _build_table(record, _decode_images(record))}


def as_run_files(record: SampleRecord, run: Any) -> dict[str, Any]:
    """Return a step's samples for an offline W&B run to log, as a table and separate images.

    An offline run's folder may move, and an artifact's records hold absolute paths, so these are stored as the run's
    own files. Only an artifact can hold images in a table, so each cell has the name under which its image is logged.
    """
    images = {f"sample_images/{number}": image for number, image in enumerate(_decode_images(record), start=1)}
    table = _build_table(record, list(images))
    table.bind_to_run(run, SAMPLES_TABLE, record["step"])  # W&B makes an artifact only of a table that is not bound
    return {SAMPLES_TABLE: table, **images}


def _decode_images(record: SampleRecord) -> list[Any]:
    """Decode the base64 pictures of a step's record to `wandb.Image` objects."""
    import wandb

    images = []
    for encoded in record["pictures"]:
        picture = Image.open(io.BytesIO(base64.b64decode(encoded)))
        images.append(wandb.Image(picture, file_type="jpg"))
    return images


def _build_table(record: SampleRecord, pictures: list[Any]) -> Any:
    """Build a `wandb.Table` with a row for each completion in a step's record.

    `pictures` has what a cell should hold for each of the record's pictures: the image itself, or its name.
    """
    import wandb

    prompt_columns = [f"{side}_{part}" for side in ("student", "teacher") for part in ("images", "prompt")]
    columns: list[str | int] = ["step", "id", *prompt_columns, "completion", "answer", "correct", "mean_divergence"]
    completions = [completion for example in record["examples"] for completion in example["completions"]]
    has_episodes = any("episode" in completion for completion in completions)
    if has_episodes:
        columns += _EPISODE_COLUMNS

    table = wandb.Table(columns=columns, allow_mixed_types=True)
    for example in record["examples"]:
        prompt_cells = _prompt_cells(example["student"], pictures) + _prompt_cells(example["teacher"], pictures)
        for completion in example["completions"]:
            episode = completion.get("episode")
            tokens = completion["tokens"]
            text = episode_as_text(episode) if episode else "".join(token["text"] for token in tokens)
            divergences = [token["divergence"] for token in tokens if "divergence" in token]
            mean_divergence = fmean(divergences) if divergences else None

            row = [record["step"], example["id"], *prompt_cells, text]
            row += [example["answer"], completion.get("correct"), mean_divergence]
            if has_episodes:
                row += _episode_cells(episode, pictures)
            table.add_data(*row)
    return table


def _prompt_cells(prompt: dict[str, Any] | None, pictures: list[Any]) -> list[Any]:
    """Return the cells of images and of text for the student's or the teacher's prompt, empty if it has none."""
    if not prompt:
        return [None, None]
    images = [pictures[index] for index in prompt["pictures"]]
    return [images or None, prompt["prompt"]]


def _episode_cells(episode: dict[str, Any] | None, pictures: list[Any]) -> list[Any]:
    """Return a row's cells under `_EPISODE_COLUMNS`. They are empty for a demonstration, which is no episode."""
    if episode is None:
        return [None] * len(_EPISODE_COLUMNS)
    images = [pictures[index] for index in episode["pictures"]]  # those of the opening
    for turn in episode["turns"]:
        images += [pictures[index] for index in turn["pictures"]]
    turn_count = episode["turns"][-1]["number"]
    return [turn_count, episode["finish_reason"], episode["reward"], images or None]
