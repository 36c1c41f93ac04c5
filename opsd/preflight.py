"""Reads the data, and checks every row against both models before any weights load."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from opsd.config.schema import Config
from opsd.data.charts import BUILTIN_CHARTS, Split, write_chart_task
from opsd.data.images import load_image
from opsd.data.rows import blame, read_examples
from opsd.errors import UserError
from opsd.models.checkpoint import Checkpoint
from opsd.models.encoding import prompt_length
from opsd.runtime.world import World
from opsd.storage import writing_to
from opsd.teacher.context import add_privilege
from opsd.types import Example, ImageSource, Size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    prompt_lengths: list[int]  # of each training row's longer prompt
    held_out: list[Example]


def read_split(split: Split, config: Config, world: World) -> list[Example]:
    source: str | None = getattr(config.data, split)
    if source is None:
        return []
    path = Path(source).expanduser()
    media_root = Path(config.data.media_root).expanduser() if config.data.media_root else None
    if source == BUILTIN_CHARTS:
        path, media_root = Path(config.output_dir, "charts", f"{split}.jsonl"), None
        with world.together(), writing_to(path.parent):
            if world.is_main:
                write_chart_task(path, split, config.seed)
    with world.together():
        if media_root is not None and not media_root.is_dir():
            raise UserError(f"data.media_root: {media_root} is not a folder.")
        examples = add_privilege(read_examples(path, f"data.{split}", media_root), config.teacher)
        if split == "eval" and (unscored := [example for example in examples if not example.answers]):
            raise UserError(f"{unscored[0].origin}: a row of data.eval needs an `answer`")
    return examples


def check_dataset(
    train: list[Example],
    held_out: list[Example],
    student: Checkpoint,
    teacher: Checkpoint,
    config: Config,
    world: World,
) -> Dataset:
    """Each rank checks a share of the rows."""
    log.info(f"Checking {len(train)} training and {len(held_out)} held-out rows.")
    share = world.share_of(train + held_out)
    with world.together():
        size_of = _image_sizes(share).__getitem__
        lengths = [
            max(_checked_length(example, checkpoint, size_of, config) for checkpoint in (student, teacher))
            for example in share
        ]
    lengths = [length for ranks_share in world.gather(lengths) for length in ranks_share][: len(train)]

    budget = config.train.token_budget
    if config.train.gradient_accumulation_steps is None and (count := sum(length >= budget for length in lengths)):
        log.warning(
            f"{count} prompt(s) of up to {max(lengths)} tokens fill train.max_tokens_per_micro_batch ({budget}). "
            "Each of their samples runs alone, and reads the prompt again."
        )
    same_processor = student.family.processor.image_processor.to_dict() == (
        teacher.family.processor.image_processor.to_dict()
    )
    if student.name == teacher.name and same_processor and all(row.student == row.teacher for row in train):
        log.warning(
            "The teacher is the student and is shown the same prompts and images, so there is nothing to learn. "
            "Set teacher.model, teacher.prompt_template or teacher.crop, or give rows a teacher_prompt."
        )
    return Dataset(train, lengths, held_out)


def _image_sizes(examples: Sequence[Example]) -> dict[ImageSource, Size]:
    """Decodes each image in full: a cut-off file has a valid header."""
    first_use: dict[ImageSource, Example] = {}
    for example in examples:
        for source in example.student.images + example.teacher.images:
            first_use.setdefault(source, example)

    def measure(source: ImageSource) -> Size:
        with blame(first_use[source].origin):
            image = load_image(source)
        return image.height, image.width

    with ThreadPoolExecutor(max(4, torch.get_num_threads())) as pool:
        return dict(zip(first_use, pool.map(measure, first_use), strict=True))


def _checked_length(
    example: Example, checkpoint: Checkpoint, size_of: Callable[[ImageSource], Size], config: Config
) -> int:
    view = getattr(example, checkpoint.role)
    with blame(example.origin):
        length = prompt_length(checkpoint.family, view, [size_of(source) for source in view.images])
        found = f"the {checkpoint.role}'s prompt has {length} tokens"
        cap, new_tokens = config.data.max_prompt_tokens, config.rollout.max_new_tokens
        if cap is not None and length > cap:
            raise UserError(f"{found}, more than data.max_prompt_tokens ({cap}); prompts are never cut")
        if length + new_tokens > checkpoint.context_length:
            raise UserError(
                f"{found}; with rollout.max_new_tokens ({new_tokens}) that is past its model's context "
                f"of {checkpoint.context_length}"
            )
    return length
