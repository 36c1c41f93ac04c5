"""Loading, validating and correcting a model's processor, which for a text model is just its tokenizer."""

import logging
from collections.abc import Mapping
from typing import Any

from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from opsd.errors import UserError, did_you_mean
from opsd.models.encoding import encode_media
from opsd.models.families.base import Family
from opsd.models.loading.location import Location
from opsd.types import ImageSlot, Message, View

log = logging.getLogger(__name__)

# Valid processor settings that `from_pretrained` consumes itself, and that never become attributes of the processor.
_FROM_PRETRAINED_ARGUMENTS = (
    "backend",
    "cache_dir",
    "local_files_only",
    "mistral_format",
    "revision",
    "trust_remote_code",
    "use_fast",
)


def load_processor(
    role: str,
    location: Location,
    adapter_location: Location | None,
    config: Any,
    is_multimodal: bool,
    settings: Mapping[str, Any],
) -> Any:
    """Load a model's processor, and raise a `UserError` if it lacks something that opsd needs.

    Args:
        role: The model's section in the settings, such as "student", for error messages.
        location: The location of the base model.
        adapter_location: The location of an adapter whose processor files replace the base model's, if any.
        config: The base model's transformers config.
        is_multimodal: Whether the model accepts images.
        settings: The user's `processor` settings, which are passed to `from_pretrained`.
    """
    source = adapter_location or location
    arguments = {"trust_remote_code": False, **settings, **source.hub_arguments}
    if adapter_location and not is_multimodal:
        # An adapter has no config.json from which transformers could choose the tokenizer's class.
        processor = AutoTokenizer.from_pretrained(source.name, config=config, **arguments)
    else:
        processor = AutoProcessor.from_pretrained(source.name, **arguments)

    if is_multimodal:
        if not hasattr(processor, "image_processor"):
            raise UserError("it has no image processor")
        _move_image_settings_out_of_tokenizer(processor)

    tokenizer = getattr(processor, "tokenizer", processor)
    if not hasattr(tokenizer, "backend_tokenizer"):
        class_name = type(tokenizer).__name__
        advice = f"; set {role}.processor.mistral_format to false" if "Mistral" in class_name else ""
        raise UserError(f"its {class_name} is not of the tokenizers library{advice}")

    # opsd's fallback template cannot be used here, since only a model's authors know how it marks an image.
    if is_multimodal and not processor.chat_template:
        raise UserError(f"its processor has no chat template; give it one as {role}.processor.chat_template")
    return processor


def media_processors(family: Family) -> list[Any]:
    """Return the model's image processor and video processor, for the kinds of media that it accepts."""
    return [getattr(family.processor, f"{kind}_processor") for kind in family.modalities]


def check_processor_settings(role: str, family: Family, settings: Mapping[str, Any]) -> None:
    """Raise a `UserError` for a `processor` setting that is unknown or has no effect on this model.

    transformers would silently ignore such a keyword.
    """
    known_keys = {*vars(family.processor), *_FROM_PRETRAINED_ARGUMENTS}
    for media_processor in media_processors(family):
        known_keys.update(media_processor.valid_kwargs.__annotations__)

    for key in settings:
        alternative = family.fixed_processor_settings.get(key)
        if alternative:
            raise UserError(f"{role}.processor.{key} has no effect on this model. Use {alternative}.")
        if key not in known_keys and not hasattr(family.tokenizer, key):
            raise UserError(f"Unknown setting {role}.processor.{key}.{did_you_mean(key, known_keys)}")


def match_processor_to_config(role: str, family: Family) -> None:
    """Overwrite each processor attribute that contradicts the model's config, and warn about it."""
    reported_keys = set()
    for owner, key, required in family.required_processor_settings():
        current = getattr(owner, key)
        if current != required:
            setattr(owner, key, required)
            if key not in reported_keys:  # one keyword reaches both the image and the video processor
                reported_keys.add(key)
                log.warning(
                    f"The {role}'s processor has {key} = {_abbreviate(current)}, but its model needs "
                    f"{_abbreviate(required)}. Using the model's."
                )


def check_processor_runs(role: str, family: Family, settings: Mapping[str, Any]) -> None:
    """Encode a short prompt, with an image if the model accepts one, and raise a `UserError` if that fails.

    A processor validates most of its settings only when it processes an image.
    """
    pictures = [Image.new("RGB", (64, 48))] if family.modalities else []
    slots = [ImageSlot() for _ in pictures]
    question = Message("user", (*slots, "?"))
    try:
        encode_media(family, View((question,), ()), pictures)
    except UserError as error:
        raise UserError(f"{role}.processor is {dict(settings)}, and on a trial image {error}") from None


def _move_image_settings_out_of_tokenizer(processor: Any) -> None:
    """Move image and video settings from the tokenizer's `init_kwargs` to the processors that they belong to.

    transformers also passes such settings to the tokenizer. From there they would override a value that
    `match_processor_to_config` has corrected.
    """
    tokenizer_kwargs = processor.tokenizer.init_kwargs
    moved_keys: set[str] = set()
    for name in ("image_processor", "video_processor"):
        media_processor = getattr(processor, name, None)
        if media_processor is None:
            continue
        valid_keys = media_processor.valid_kwargs.__annotations__
        misplaced = {key: tokenizer_kwargs[key] for key in valid_keys if key in tokenizer_kwargs}
        if misplaced:
            rebuilt = type(media_processor).from_dict(media_processor.to_dict() | misplaced)
            setattr(processor, name, rebuilt)
            moved_keys.update(misplaced)
    for key in moved_keys:
        del tokenizer_kwargs[key]


def _abbreviate(value: Any) -> str:
    """Format a processor setting for a warning, shortening a long list."""
    is_size_dict = hasattr(value, "height")
    text = str(dict(value)) if is_size_dict else str(value)
    if len(text) <= 60:
        return text
    return f"{text[:40]}... ({len(value)} entries)"
