"""Gives a written model its base's own config, tokenizer and processor files.

transformers 5 saves these in a form that transformers 4 misreads in silence: the rotary base becomes 10,000. The base's
files read alike in both, so they are kept, and only the values that training changed are patched.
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

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tokenizer.model.v*", "tekken.json"),
)
_ALL_FILES = (_CONFIG, _GENERATION, *_PROCESSOR_FILES)
_TIED = "tie_word_embeddings"


def use_base_files(base: PretrainedModel, model: Any, folder: Path) -> None:
    """`folder` holds the model as transformers 5 saved it. A `UserError` leaves it unchanged."""
    with TemporaryDirectory(dir=folder) as scratch:
        staged = Path(scratch, "base")
        try:
            _stage(base, staged)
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


def _stage(base: PretrainedModel, staged: Path) -> None:
    """Copy the base's configs, and the processor files that training read. Those may be an adapter's."""
    _copy(_folder_of(base.location, _CONFIG), staged)
    if base.processor_location:
        for path in _files_in(staged, _PROCESSOR_FILES):
            path.unlink()
        _copy(_folder_of(base.processor_location, ADAPTER_CONFIG), staged, _PROCESSOR_FILES)


def _folder_of(location: Location, filename: str) -> Path:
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
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def _copy(source: Path, target: Path, patterns: Sequence[str] = _ALL_FILES) -> None:
    """Copies contents, since each file in the hub's cache is a link."""
    for path in _files_in(source, patterns):
        copied = target / path.relative_to(source)
        copied.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copied)


def _require_same_model(staged: Path, base: PretrainedModel, model: Any) -> None:
    now = AutoConfig.from_pretrained(staged, trust_remote_code=False)
    if _public(now.to_dict()) != _public(base.family.config.to_dict()):
        raise UserError(f"its {_CONFIG} has changed since the model was loaded")
    if (staged / _GENERATION).exists():
        same = _public(GenerationConfig.from_pretrained(staged).to_dict()) == _public(model.generation_config.to_dict())
    else:
        same = model.generation_config._from_model_config
    if not same:
        raise UserError(f"its {_GENERATION} has changed since the model was loaded")


def _public(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops private keys, which record where the settings were loaded from."""
    return {
        key: _public(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not str(key).startswith("_")
    }


def _patch_config(staged: Path, saved: dict[str, Any]) -> None:
    """`saved` is transformers 5's config of the weights that were written."""
    tied_by_default = AutoConfig.from_pretrained(staged, trust_remote_code=False).tie_word_embeddings
    tied = saved[_TIED]
    with edited_json(staged / _CONFIG) as config:
        for section in (config, config.get("text_config") or {}, config.get("vision_config") or {}):
            section.update({key: saved["dtype"] for key in ("torch_dtype", "dtype") if section.get(key)})
        # transformers 5 ties if either flag says so, and transformers 4 by the text model's alone.
        if config.get(_TIED, tied_by_default) != tied:
            config[_TIED] = tied
        if (text := config.get("text_config")) and text.get(_TIED, False) != tied:
            text[_TIED] = tied
        config.pop("transformers_weights", None)  # the name of the base's own weights file
        if "quantization_config" not in saved:  # it was dequantized on loading
            config.pop("quantization_config", None)
            (config.get("text_config") or {}).pop("quantization_config", None)
