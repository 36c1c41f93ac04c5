"""Writes the student as a plain Hugging Face folder."""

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

    `stop_ids` are those that ended the run's samples. The model's own ends of a reply count without being named.
    `adapter_files` has the text of further files, by name, that go beside an adapter.
    `card` gives the text of README.md, when told whether the folder holds an adapter.
    """
    partial = partial_path(folder)
    plain = plain_model(model)
    with as_user_error(f"Cannot write the model to {folder}"), ExitStack() as cleanup:
        shutil.rmtree(partial, ignore_errors=True)
        cleanup.callback(shutil.rmtree, partial, ignore_errors=True)  # finds nothing, unless the writing fails
        # A whole folder is written from memory first, so that a lost or changed base cannot cost the trained weights.
        # An adapter is of use only where a folder holds its base, and none holds one with overlays.
        if plain is model or merge_lora or base.overlays:
            _save_configs(plain, partial)
            write_weights(plain, base, whole, partial)
        else:
            adapters = {name: weight for name, weight in model.named_parameters() if ".lora_" in name}
            # Copies, since ZeRO keeps weights as views of one buffer, which a saver takes for tied weights.
            save_adapter(
                model, {name: whole(each).to("cpu", copy=True) for name, each in adapters.items()}, base, partial
            )
            for name, text in adapter_files.items():
                (partial / name).write_text(text, encoding="utf-8")
        with base.family.control_tokens.lifted():
            base.family.processor.save_pretrained(partial)
            try:
                use_base_files(base, plain, partial)
            except UserError as error:
                log.warning(
                    f"{folder} cannot have the config and processor files of {base.name}: {error}. It has them as "
                    "transformers 5 writes them, which transformers 4 misreads. With an unchanged copy of the base, "
                    "`opsd export --base-model` writes a folder for both."
                )
        write_eos_ids(plain, trained_eos_ids(plain, base, stop_ids), partial)
        write_trained_format(base, partial)
        if card:
            (partial / "README.md").write_text(card(is_adapter(partial)), encoding="utf-8")
        for path in partial.rglob("*"):
            if path.is_file():  # safetensors writes for the owner alone, but the folder was made under the umask
                path.chmod(partial.stat().st_mode & 0o666)
            flush(path)
        publish(folder)


def plain_model(model: Any) -> Any:
    """The transformers model, whose layers hold any adapters."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _save_configs(model: Any, folder: Path) -> None:
    model.config.dtype, model.config.architectures = model.dtype, [type(model).__name__]
    model.config.save_pretrained(folder)
    # transformers loads generation settings that it then refuses to save, such as a temperature without sampling.
    model.generation_config.to_json_file(folder / "generation_config.json")
