"""Patches a base's processor files with the settings that training used, each in the place where the base keeps it."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoProcessor

from opsd.checkpoints.json_files import edited_json, read_json
from opsd.errors import UserError

Settings = dict[str, Any]

_PROCESSOR, _TOKENIZER = "processor_config.json", "tokenizer_config.json"
_MEDIA = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
# These say which code read the files, and from where. Some name classes that transformers 4 lacks.
_NOT_SETTINGS = {"backend", "image_processor_type", "video_processor_type", "processor_class", "tokenizer_class"}
_NOT_SETTINGS |= {"is_local", "local_files_only", "name_or_path"}


def patch_processor(folder: Path, processor: Any, scratch: Path) -> None:
    """Afterwards `folder` loads as `processor`; or a `UserError` names a setting that it does not give."""
    wanted = _settings(processor, scratch)
    changes = _changes(folder, wanted, scratch)
    if not any(changes.values()):
        return
    _patch_templates(folder, changes["processor"], changes["tokenizer"])
    with edited_json(folder / _PROCESSOR) as content:
        content.update(changes["processor"])
    with edited_json(folder / _TOKENIZER) as content:
        content.update(changes["tokenizer"])
    with edited_json(folder / "special_tokens_map.json") as content:
        content.update({key: value for key, value in changes["tokenizer"].items() if key in content})
    if any(changes.get(part) for part in _MEDIA):
        _patch_media(folder, processor, changes)
    for part, left in _changes(folder, wanted, scratch).items():
        if left:
            raise UserError(f"they do not give the {min(left)} that the {part.replace('_', ' ')} had in training")


def name_video_processor(folder: Path, processor: Any) -> None:
    """transformers 4 finds the video processor by the image processor's name, or in config.json. Adapters lack it."""
    if videos := getattr(processor, "video_processor", None):
        images = read_json(folder / _MEDIA["image_processor"]).get("image_processor_type", "")
        if images.replace("ImageProcessor", "VideoProcessor") != type(videos).__name__:
            _give_videos_a_file(folder, processor)


def _changes(folder: Path, wanted: dict[str, Settings], scratch: Path) -> dict[str, Settings]:
    found = _settings(AutoProcessor.from_pretrained(folder, trust_remote_code=False), scratch)
    return {
        part: {key: ours.get(key) for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)}
        for part, ours in wanted.items()
        for theirs in [found.get(part, {})]
    }


def _settings(processor: Any, scratch: Path) -> dict[str, Settings]:
    """The settings of each part of the processor, as it would save them."""
    tokenizer = getattr(processor, "tokenizer", processor)
    with TemporaryDirectory(dir=scratch) as saved:
        processor.save_pretrained(saved)
        own, filed = (read_json(Path(saved, name)) for name in (_PROCESSOR, _TOKENIZER))
        # The file begins with the padding and truncation that the last call left.
        core = [path.read_bytes().partition(b'"added_tokens"')[2] for path in Path(saved).glob("tokenizer.json")]
    parts = {part: own.pop(part) for part in _MEDIA if part in own}
    parts["processor"] = own | ({"chat_template": processor.chat_template} if processor is not tokenizer else {})
    # A tokenizer also saves keywords that were meant for other parts.
    parts["tokenizer"] = {key: value for key, value in filed.items() if hasattr(tokenizer, key)}
    parts["tokenizer"] |= {
        "chat_template": tokenizer.chat_template,
        "vocabulary": hashlib.sha256(b"".join(core)).hexdigest(),
    }
    return {part: {key: each[key] for key in each.keys() - _NOT_SETTINGS} for part, each in parts.items()}


def _patch_templates(folder: Path, processor: Settings, tokenizer: Settings) -> None:
    """Takes the templates out of the changes if they belong in files of their own."""
    legacy, shared = folder / "chat_template.json", folder / "chat_template.jinja"
    if template := processor.pop("chat_template", None):
        if legacy.exists():
            with edited_json(legacy) as content:
                content["chat_template"] = template
        else:
            shared.write_text(template, encoding="utf-8")
    if shared.exists() and (template := tokenizer.pop("chat_template", None)):
        shared.write_text(template, encoding="utf-8")


def _patch_media(folder: Path, processor: Any, changes: dict[str, Settings]) -> None:
    if "video_processor" in changes and changes["video_processor"] != changes["image_processor"]:
        _give_videos_a_file(folder, processor)
    for part in _MEDIA.keys() & changes.keys():
        owner = getattr(processor, part)
        with edited_json(folder / _MEDIA[part]) as own, edited_json(folder / _PROCESSOR) as nested:
            for content in filter(None, (own, nested.get(part))):
                content.update(_in_both_forms(changes[part], content, owner))
        with edited_json(folder / _TOKENIZER) as content:  # saved here, a media setting would override the patch
            for key in content.keys() & owner.valid_kwargs.__annotations__.keys():
                del content[key]


def _give_videos_a_file(folder: Path, processor: Any) -> None:
    """Copies the image processor's file, where that has served the video processor too."""
    images, videos = (folder / name for name in _MEDIA.values())
    if images.exists() and not videos.exists():
        with edited_json(videos) as content:
            content.update(read_json(images), video_processor_type=type(processor.video_processor).__name__)


def _in_both_forms(changes: Settings, content: Settings, owner: Any) -> Settings:
    """Qwen's bounds have older names, which override `size`. Some of transformers 4's classes read only those."""
    if "size" not in changes or "max_pixels" not in owner.valid_kwargs.__annotations__:
        return changes
    size = changes["size"]
    bounds = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    return {key: value for key, value in changes.items() if key != "size" or key in content} | bounds
