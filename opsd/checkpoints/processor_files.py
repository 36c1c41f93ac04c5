"""Patching of a base model's processor files with the settings that training used.

A processor has up to four parts: itself, its tokenizer, and its image and video processors. Each setting is written to
the file in which the base model keeps it.
"""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoProcessor

from opsd.checkpoints.json_files import edited_json, read_json
from opsd.errors import UserError

Settings = dict[str, Any]

_PROCESSOR = "processor_config.json"
_TOKENIZER = "tokenizer_config.json"
_MEDIA = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
# These say which code read the files, and from where. Some name classes that transformers 4 lacks.
_NOT_SETTINGS = {
    "backend",
    "image_processor_type",
    "video_processor_type",
    "processor_class",
    "tokenizer_class",
    "is_local",
    "local_files_only",
    "name_or_path",
}


def patch_processor(folder: Path, processor: Any, scratch: Path) -> None:
    """Edit the processor files in `folder` so that they load as `processor`. `scratch` is for temporary files.

    Raises:
        UserError: If a setting still differs afterwards.
    """
    expected_settings = _settings_by_part(processor, scratch)
    changes = _differing_settings(folder, expected_settings, scratch)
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

    for part, remaining in _differing_settings(folder, expected_settings, scratch).items():
        if remaining:
            part_name = part.replace("_", " ")
            raise UserError(f"they do not give the {min(remaining)} that the {part_name} had in training")


def name_video_processor(folder: Path, processor: Any) -> None:
    """Name the video processor's class in an adapter's folder, unless it follows from the image processor's name.

    transformers 4 would otherwise look for it in config.json, which an adapter lacks.
    """
    video_processor = getattr(processor, "video_processor", None)
    if not video_processor:
        return
    image_class = read_json(folder / _MEDIA["image_processor"]).get("image_processor_type", "")
    inferred_class = image_class.replace("ImageProcessor", "VideoProcessor")
    if inferred_class != type(video_processor).__name__:
        _create_video_processor_file(folder, processor)


def _differing_settings(folder: Path, expected_settings: dict[str, Settings], scratch: Path) -> dict[str, Settings]:
    """Load the processor in `folder`, and return for each part the trained settings that it does not have.

    A setting that only the folder's processor has is returned as None.
    """
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    loaded_settings = _settings_by_part(processor, scratch)
    differences = {}
    for part, trained in expected_settings.items():
        loaded = loaded_settings.get(part, {})
        keys = sorted(trained.keys() | loaded.keys())
        differences[part] = {key: trained.get(key) for key in keys if trained.get(key) != loaded.get(key)}
    return differences


def _settings_by_part(processor: Any, scratch: Path) -> dict[str, Settings]:
    """Return the settings of a processor, its tokenizer and its media processors, by saving it and reading the files.

    The tokenizer's vocabulary is included as a digest.
    """
    tokenizer = getattr(processor, "tokenizer", processor)
    with TemporaryDirectory(dir=scratch) as folder:
        processor.save_pretrained(folder)
        processor_config = read_json(Path(folder, _PROCESSOR))
        tokenizer_config = read_json(Path(folder, _TOKENIZER))
        tokenizer_file = Path(folder, "tokenizer.json")
        vocabulary = b""
        if tokenizer_file.exists():
            # Skip the start of the file, which has the padding and truncation that the last call left.
            vocabulary = tokenizer_file.read_bytes().partition(b'"added_tokens"')[2]

    parts = {part: processor_config.pop(part) for part in _MEDIA if part in processor_config}
    if processor is not tokenizer:
        processor_config["chat_template"] = processor.chat_template
    parts["processor"] = processor_config
    # A tokenizer also saves keywords that were meant for other parts.
    parts["tokenizer"] = {key: value for key, value in tokenizer_config.items() if hasattr(tokenizer, key)}
    parts["tokenizer"]["chat_template"] = tokenizer.chat_template
    parts["tokenizer"]["vocabulary"] = hashlib.sha256(vocabulary).hexdigest()

    for settings in parts.values():
        for key in _NOT_SETTINGS:
            settings.pop(key, None)
    return parts


def _patch_templates(folder: Path, processor_changes: Settings, tokenizer_changes: Settings) -> None:
    """Write changed chat templates to their own files where the folder keeps them so, and pop them from the changes."""
    json_file = folder / "chat_template.json"  # the older form, which only a processor reads
    jinja_file = folder / "chat_template.jinja"  # shared by the processor and the tokenizer
    if template := processor_changes.pop("chat_template", None):
        if json_file.exists():
            with edited_json(json_file) as content:
                content["chat_template"] = template
        else:
            jinja_file.write_text(template, encoding="utf-8")
    if not jinja_file.exists():
        return
    if template := tokenizer_changes.pop("chat_template", None):
        jinja_file.write_text(template, encoding="utf-8")


def _patch_media(folder: Path, processor: Any, changes: dict[str, Settings]) -> None:
    """Write the changed settings of the image and video processors into each file that already configures them."""
    if "video_processor" in changes and changes["video_processor"] != changes["image_processor"]:
        _create_video_processor_file(folder, processor)
    for part in _MEDIA.keys() & changes.keys():
        media_processor = getattr(processor, part)
        with edited_json(folder / _MEDIA[part]) as media_config, edited_json(folder / _PROCESSOR) as processor_config:
            for content in (media_config, processor_config.get(part)):
                if content:
                    content.update(_with_pixel_bounds(changes[part], content, media_processor))
        with edited_json(folder / _TOKENIZER) as content:  # saved here, a media setting would override the patch
            for key in content.keys() & media_processor.valid_kwargs.__annotations__.keys():
                del content[key]


def _create_video_processor_file(folder: Path, processor: Any) -> None:
    """Give the video processor a config file of its own, as a copy of the image processor's, if it shared that one."""
    image_file = folder / _MEDIA["image_processor"]
    video_file = folder / _MEDIA["video_processor"]
    if image_file.exists() and not video_file.exists():
        with edited_json(video_file) as content:
            content.update(read_json(image_file), video_processor_type=type(processor.video_processor).__name__)


def _with_pixel_bounds(changes: Settings, content: Settings, media_processor: Any) -> Settings:
    """Return `changes` with a changed Qwen `size` also written as `min_pixels` and `max_pixels`.

    Those older names override `size`, and some classes of transformers 4 read only them. `size` itself is kept only if
    the file's `content` already has it.
    """
    if "size" not in changes or "max_pixels" not in media_processor.valid_kwargs.__annotations__:
        return changes
    size = changes["size"]
    bounds = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    updates = changes | bounds
    if "size" not in content:
        del updates["size"]
    return updates
