"""Turns a view into one model's prompt, with that model's own processor and chat template."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from PIL import Image

from opsd.data import Clip, load_image, load_video, scaled_size
from opsd.errors import UserError, as_user_error
from opsd.models.chat.prompts import render
from opsd.models.chat.template import is_far_too_long, tokenize
from opsd.models.families.base import Detail, Family
from opsd.models.media import media_arguments
from opsd.types import EncodedImage, ImageSlot, Message, Prompt, Size, VideoShape, View

_TRIAL_SIZE = (64, 64)
_processing = partial(as_user_error, "the processor fails", ValueError, TypeError, RuntimeError)


def encode(family: Family, view: View) -> Prompt:
    return encode_views([(family, view)])[0]


def encode_views(views: Sequence[tuple[Family, View]]) -> list[Prompt]:
    """A file that several views show is decoded once, and equal tiles are held once."""
    pictures = {source: load_image(source) for source in {each for _, view in views for each in view.images}}
    clips = {source: load_video(source) for source in {each for _, view in views for each in view.videos}}
    prompts = [
        encode_media(family, view, [pictures[each] for each in view.images], [clips[each] for each in view.videos])
        for family, view in views
    ]
    tiles = {image.digest: image for prompt in prompts for image in prompt.images}

    def shared(image: EncodedImage) -> EncodedImage:
        held = tiles[image.digest]
        return held if (held.size, held.tokens, held.is_video) == (image.size, image.tokens, image.is_video) else image

    return [replace(prompt, images=tuple(map(shared, prompt.images))) for prompt in prompts]


def encode_media(family: Family, view: View, pictures: Sequence[Image.Image], clips: Sequence[Clip] = ()) -> Prompt:
    with _processing():
        text = render(family, view)
    if view.opening_texts and is_far_too_long(family, text):  # the row itself was measured before the run
        raise UserError(f"what the environment's reset returned is past the model's context of {family.context_length}")
    return encode_text(family, view, text, pictures, clips)


def encode_text(
    family: Family, view: View, text: str, pictures: Sequence[Image.Image], clips: Sequence[Clip] = ()
) -> Prompt:
    """Encode what the chat template has written of a view, with that view's media."""
    if pictures and "image" not in family.takes:  # rows are checked at the start, but `reset` can add an image later
        raise UserError(f"the prompt holds an image, and a model of type {family.config.model_type} takes no images")
    with _processing():
        detail, _ = _detail_for(family, tuple(picture.size[::-1] for picture in pictures), view.image_budget)
        return _encode(family, view, text, pictures, clips, detail)


def needs_whole_prompt(family: Family, view: View) -> bool:
    """Whether a processor that takes media one by one, and picks a video's frames itself, would make another prompt."""
    return bool(view.videos) or (len(view.images) > 1 and not family.tiles_images_singly)


def unprocessed(family: Family, view: View) -> list[Image.Image] | None:
    """Return a view's images within their budget, for a server that runs the processor itself.

    Return None if a processor that takes those images one by one, with no options, would make another prompt.
    """
    if needs_whole_prompt(family, view):
        return None
    pictures = [load_image(source) for source in view.images]
    with _processing():
        detail, _ = _detail_for(family, tuple(picture.size[::-1] for picture in pictures), view.image_budget)
    return None if detail.options else _scaled(pictures, detail)


def trial_prompt(family: Family) -> Prompt:
    """A short question, with a small picture in as few tiles as the family allows."""
    pictures = [Image.radial_gradient("L").resize(_TRIAL_SIZE).convert("RGB")] if family.takes else []
    view = View((Message("user", (*(ImageSlot() for _ in pictures), "How many?")),), ())
    with _processing():
        detail = Detail(options=family.details([_TRIAL_SIZE])[-1].options)
        return _encode(family, view, render(family, view), pictures, (), detail)


def _encode(
    family: Family, view: View, text: str, pictures: Sequence[Image.Image], clips: Sequence[Clip], detail: Detail
) -> Prompt:
    scaled = _scaled(pictures, detail)
    sizes = [(picture.height, picture.width) for picture in scaled]
    encoded = family.process(text, media_arguments(scaled, detail.options, clips))
    images = family.split_images(encoded, sizes, detail.options) if pictures else []
    videos = family.split_videos(encoded) if clips else []
    inputs = {} if family.capabilities.runs_parts else family.model_inputs(encoded)
    ids, positions = encoded["input_ids"][0], family.grid_positions(encoded)
    return Prompt(ids, (*images, *videos), family.feature_ids, positions, inputs, view=view, text=text)


def _scaled(pictures: Sequence[Image.Image], detail: Detail) -> list[Image.Image]:
    return [each.resize(scaled_size((each.height, each.width), detail.max_pixels)[::-1]) for each in pictures]


def prompt_length(family: Family, view: View, sizes: Sequence[Size], shapes: Sequence[VideoShape] = ()) -> int:
    """The length of `encode`'s prompt, from the sizes of its media alone."""
    text, placeholders = _text_length(family, replace(view, images=(), videos=(), image_budget=None))
    if text > family.context_length:
        return text  # not all of it may have been read
    if placeholders != len(sizes) + len(shapes):
        names = " or ".join(family.tokenizer.convert_ids_to_tokens(list(family.placeholder_ids)))
        videos = f" and {len(shapes)} video(s)" if shapes else ""
        raise UserError(f"the rendered prompt holds {placeholders} {names} marker(s) for {len(sizes)} image(s){videos}")
    with _processing():
        return text + sum(image_lengths(family, sizes, view.image_budget)) + sum(map(family.video_length, shapes))


def image_lengths(family: Family, sizes: Sequence[Size], budget: int | None) -> list[int]:
    """Each image's tokens, scaled down to `budget`, or as near to it as the family can get."""
    with _processing():
        return _detail_for(family, tuple(sizes), budget)[1]


@lru_cache(maxsize=8)  # a row is measured once for each budget
def _text_length(family: Family, view: View) -> tuple[int, int]:
    """Counts the prompt's text ids, and its placeholders."""
    ids = tokenize(family, text := render(family, view))
    placeholders = family.count_markers(text, ids)
    return len(ids) - placeholders, placeholders


@lru_cache(maxsize=8192)
def _detail_for(family: Family, sizes: tuple[Size, ...], budget: int | None) -> tuple[Detail, list[int]]:
    def lengths(detail: Detail) -> list[int]:
        return family.image_lengths([scaled_size(size, detail.max_pixels) for size in sizes], detail.options)

    full = lengths(Detail()) if sizes else []
    if budget is None or max(full, default=0) <= budget:
        return Detail(), full
    details = family.details(sizes)
    # Coarser is nearly always shorter. Where it is not, the search still ends on a level that it saw fit.
    fitting = bisect_left(details, True, key=lambda detail: max(lengths(detail)) <= budget)
    detail = details[min(fitting, len(details) - 1)]
    return detail, lengths(detail)
