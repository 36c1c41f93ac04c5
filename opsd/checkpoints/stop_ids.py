"""The EOS ids of a written model, which make it stop at the same tokens as its run's sampling did."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from opsd.checkpoints.json_files import edited_json
from opsd.models import PretrainedModel, end_of_turn_ids, is_adapter

log = logging.getLogger(__name__)


def trained_eos_ids(model: Any, base: PretrainedModel, stop_ids: Collection[int]) -> list[int]:
    """List the model's own EOS ids, and then the other ids at which its samples ended.

    A base model learns to end a reply with its template's end of turn, or with its teacher's EOS, which is among the
    run's `stop_ids`. Its own ids stay first, since transformers pads with the first.
    """
    configured_ids = _configured_eos_ids(model)
    width = min(len(base.tokenizer), base.head_width)
    extra_ids = {*base.eos_ids(model), *end_of_turn_ids(base.family), *stop_ids} - set(configured_ids)
    return configured_ids + sorted(token for token in extra_ids if token < width)


def write_eos_ids(model: Any, eos_ids: list[int], folder: Path) -> None:
    """Put `eos_ids` into the folder's generation config, where transformers and vLLM look for them."""
    if eos_ids == _configured_eos_ids(model):
        return
    if is_adapter(folder):
        log.warning(
            f"The adapter ends its replies at the ids {eos_ids}, which its base does not all list. transformers and "
            "vLLM take these from the base, so give them these ids when you sample, or write whole weights "
            "with `opsd export --merge-lora`."
        )
    with edited_json(folder / "generation_config.json") as settings:
        if not settings:  # the base has no such file, and took these from its config.json
            settings.update(model.generation_config.to_diff_dict())
        settings.pop("_from_model_config", None)  # with it, transformers 4 may go back to config.json
        settings["eos_token_id"] = eos_ids


def _configured_eos_ids(model: Any) -> list[int]:
    """Return the EOS ids in a model's generation config, as a list."""
    configured_ids = model.generation_config.eos_token_id
    if configured_ids is None:
        return []
    return [configured_ids] if isinstance(configured_ids, int) else list(configured_ids)
