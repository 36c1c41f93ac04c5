"""Replacement of a written model's config, tokenizer and processor files by those of its base model.

transformers 5 saves these in a form that transformers 4 silently misreads: the rotary base becomes 10,000. The base
model's files load alike in both, so they are kept, and only the values that training changed are patched.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, GenerationConfig

from opsd.checkpoints.json_files import edited_json, read_json
from opsd.checkpoints.processor_files import name_video_processor, patch_processor
from opsd.errors import UserError, first_line
from opsd.models import ADAPTER_CONFIG, Location, PretrainedModel, is_adapter

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.model.v*",
    "tekken.json",
)
_ALL_FILES = (_CONFIG, _GENERATION, *_PROCESSOR_FILES)
_TIED = "tie_word_embeddings"


def use_base_files(base: PretrainedModel, model: Any, folder: Path) -> None:
    """Replace the config and processor files that transformers 5 saved in `folder` by patched copies of the base's.

    Raises:
        UserError: If the base's files are gone, have changed or cannot be patched. `folder` is then unchanged.
    """
    with TemporaryDirectory(dir=folder) as scratch:
        staged = Path(scratch, "base")
        try:
            _stage_base_files(base, staged)
            _require_same_model(staged, base, model)
            patch_processor(staged, base.family.processor, Path(scratch))
            if is_adapter(folder):
                (staged / _CONFIG).unlink()  # with it, the folder would pass for a whole model
                name_video_processor(staged, base.family.processor)
            else:
                _patch_config(staged, read_json(folder / _CONFIG))
        except Exception as error:  # each file format's reader raises its own kinds, some of them a bare Exception
            raise UserError(first_line(error).rstrip(".")) from None
        for path in _files_in(folder):
            path.unlink()
        for path in list(staged.iterdir()):
            path.replace(folder / path.name)


def _stage_base_files(base: PretrainedModel, staged: Path) -> None:
    """Copy the base's configs into `staged`, with the processor files that training used, which may be an adapter's."""
    _copy_files(_local_folder_of(base.location, _CONFIG), staged)
    if base.processor_location:
        for path in _files_in(staged, _PROCESSOR_FILES):
            path.unlink()
        _copy_files(_local_folder_of(base.processor_location, ADAPTER_CONFIG), staged, _PROCESSOR_FILES)


def _local_folder_of(location: Location, filename: str) -> Path:
    """Return the local folder, or the hub cache's snapshot, that has a model's `filename`. Nothing is fetched."""
    if Path(location.name).is_absolute():
        path = Path(location.name, filename)
    else:
        cache_dir = location.hub_arguments.get("cache_dir")
        cached = try_to_load_from_cache(location.name, filename, cache_dir, location.revision)
        path = Path(cached if isinstance(cached, str) else "")
    if not path.is_file():
        raise UserError("they are gone")
    return path.parent


def _files_in(folder: Path, patterns: Sequence[str] = _ALL_FILES) -> list[Path]:
    """List the files in `folder` that match any of the glob `patterns`."""
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _copy_files(source: Path, target: Path, patterns: Sequence[str] = _ALL_FILES) -> None:
    """Copy the files that match `patterns` by their content, since each file in the hub's cache is a link."""
    for path in _files_in(source, patterns):
        copied = target / path.relative_to(source)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copied)


def _require_same_model(staged: Path, base: PretrainedModel, model: Any) -> None:
    """Raise a `UserError` if the staged config or generation config is not the one that `model` was loaded with."""
    staged_config = AutoConfig.from_pretrained(staged, trust_remote_code=False)
    if not _have_same_settings(staged_config, base.family.config):
        raise UserError(f"its {_CONFIG} has changed since the model was loaded")
    if (staged / _GENERATION).exists():
        is_unchanged = _have_same_settings(GenerationConfig.from_pretrained(staged), model.generation_config)
    else:
        is_unchanged = model.generation_config._from_model_config  # it had no such file when it was loaded either
    if not is_unchanged:
        raise UserError(f"its {_GENERATION} has changed since the model was loaded")


def _have_same_settings(first: Any, second: Any) -> bool:
    """Return whether two transformers configs are equal, apart from where they were loaded from."""
    return _without_private_keys(first.to_dict()) == _without_private_keys(second.to_dict())


def _without_private_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop, at any depth, the keys that start with an underscore. They record where a config was loaded from."""
    public = {}
    for key, value in settings.items():
        if not str(key).startswith("_"):
            public[key] = _without_private_keys(value) if isinstance(value, dict) else value
    return public


def _patch_config(staged: Path, saved: dict[str, Any]) -> None:
    """Update the staged config.json to the dtype, weight tying and quantization of the weights that were written.

    `saved` is the config that transformers 5 wrote for those weights.
    """
    is_tied_by_default = AutoConfig.from_pretrained(staged, trust_remote_code=False).tie_word_embeddings
    is_tied = saved[_TIED]
    with edited_json(staged / _CONFIG) as config:
        text_config = config.get("text_config") or {}
        vision_config = config.get("vision_config") or {}
        for section in (config, text_config, vision_config):
            for key in ("torch_dtype", "dtype"):
                if section.get(key):
                    section[key] = saved["dtype"]

        # transformers 5 ties if either flag says so, and transformers 4 by the text model's alone.
        if config.get(_TIED, is_tied_by_default) != is_tied:
            config[_TIED] = is_tied
        if text_config and text_config.get(_TIED, False) != is_tied:
            text_config[_TIED] = is_tied

        config.pop("transformers_weights", None)  # the name of the base's own weights file
        if "quantization_config" not in saved:  # it was dequantized on loading
            config.pop("quantization_config", None)
            text_config.pop("quantization_config", None)
