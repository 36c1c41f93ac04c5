"""The writing of a trained student as a plain Hugging Face folder."""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any

from torch import Tensor

from opsd.atomic_io import flush, partial_path, publish
from opsd.checkpoints.base_files import use_base_files
from opsd.checkpoints.lora import save_adapter
from opsd.checkpoints.stop_ids import trained_eos_ids, write_eos_ids
from opsd.checkpoints.weight_files import Whole, write_weights
from opsd.errors import UserError, as_user_error
from opsd.models import PretrainedModel, is_adapter, write_trained_format

log = logging.getLogger(__name__)


def write_model(
    model: Any,
    base: PretrainedModel,
    folder: Path,
    merge_lora: bool,
    whole: Whole = Tensor.detach,
    stop_ids: Collection[int] = (),
    adapter_files: Mapping[str, str] = MappingProxyType({}),
    card: Callable[[bool], str] | None = None,
) -> None:
    """Write a transformers or PEFT model to `folder`, which appears only once it is complete.

    Args:
        model: The model to write.
        base: The pretrained model that it was loaded from, which supplies the config and processor files.
        folder: The folder to create.
        merge_lora: Whether to merge a PEFT model's adapter into whole weights.
        whole: A function that returns all values of a weight, which may be sharded or still on disk.
        stop_ids: The ids that ended the run's samples. The model's own stop tokens count without being listed.
        adapter_files: The text of further files to write beside an adapter, by name.
        card: A function from whether the folder has an adapter to the text of README.md.
    """
    partial = partial_path(folder)
    transformers_model = unwrap_peft(model)
    with as_user_error(f"Cannot write the model to {folder}"), ExitStack() as cleanup:
        shutil.rmtree(partial, ignore_errors=True)
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)  # finds nothing, unless the writing fails

        # A complete folder is written from memory first, so that a lost or changed base cannot lose trained weights.
        # An adapter needs its base as a folder, and no folder has a base with other weights merged into it.
        if transformers_model is model or merge_lora or base.overlays:
            _save_configs(transformers_model, partial)
            write_weights(transformers_model, base, whole, partial)
        else:
            save_adapter(model, _adapter_state(model, whole), base, partial)
            for name, text in adapter_files.items():
                (partial / name).write_text(text, encoding="utf-8")

        with base.family.control_tokens.original_tokenizer():
            base.family.processor.save_pretrained(partial)
            try:
                use_base_files(base, transformers_model, partial)
            except UserError as error:
                log.warning(
                    f"{folder} cannot have the config and processor files of {base.name}: {error}. It has them as "
                    "transformers 5 writes them, which transformers 4 misreads. With an unchanged copy of the base, "
                    "`opsd export --base-model` writes a folder for both."
                )
        write_eos_ids(transformers_model, trained_eos_ids(transformers_model, base, stop_ids), partial)
        write_trained_format(base, partial)
        if card:
            (partial / "README.md").write_text(card(is_adapter(partial)), encoding="utf-8")

        for path in partial.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, but the folder was made under the umask
                path.chmod(partial.stat().st_mode & 0o666)
            flush(path)
        publish(folder)


def unwrap_peft(model: Any) -> Any:
    """Return the transformers model inside a PEFT model, whose layers keep their adapters, or else `model` itself."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _adapter_state(model: Any, whole: Whole) -> dict[str, Tensor]:
    """Return copies on the host of a PEFT model's LoRA weights, by name."""
    lora_weights = {name: weight for name, weight in model.named_parameters() if ".lora_" in name}
    # They must be copies: ZeRO keeps weights as views of one buffer, which saving mistakes for tied weights.
    return {name: whole(weight).to("cpu", copy=True) for name, weight in lora_weights.items()}


def _save_configs(model: Any, folder: Path) -> None:
    """Write a transformers model's config.json and generation_config.json."""
    model.config.dtype = model.dtype
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    # transformers loads generation settings that it then refuses to save, such as a temperature without sampling.
    model.generation_config.to_json_file(folder / "generation_config.json")
