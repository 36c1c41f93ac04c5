"""Encoding a view (the chat and media that one model is shown) as a prompt, with that model's own processor."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from PIL import Image

from opsd.data import Clip, load_image, load_video, scaled_size
from opsd.errors import UserError, as_user_error
from opsd.models.chat.prompts import render_prompt
from opsd.models.chat.template import is_far_too_long, tokenize
from opsd.models.families.base import Detail, Family
from opsd.models.media import media_arguments
from opsd.types import EncodedImage, ImageSlot, Message, Prompt, Size, VideoShape, View

_TRIAL_IMAGE_SIZE = (64, 64)
# A context manager that reports a failure of the processor as a `UserError`.
_processor_errors = partial(as_user_error, "the processor fails", ValueError, TypeError, RuntimeError)


def encode(family: Family, view: View) -> Prompt:
    """Load a view's images and videos, render its chat, and encode all of it as one model's prompt."""
    return encode_views([(family, view)])[0]


def encode_views(views: Sequence[tuple[Family, View]]) -> list[Prompt]:
    """Encode several views, each for the model of its family, and return their prompts in order.

    A file that several views contain is decoded once, and identical encoded images share one object.
    """
    image_sources = {source for _, view in views for source in view.images}
    picture_by_source = {source: load_image(source) for source in image_sources}
    video_sources = {source for _, view in views for source in view.videos}
    clip_by_source = {source: load_video(source) for source in video_sources}

    prompts = []
    for family, view in views:
        pictures = [picture_by_source[source] for source in view.images]
        clips = [clip_by_source[source] for source in view.videos]
        prompts.append(encode_media(family, view, pictures, clips))
    return _deduplicate_images(prompts)


def _deduplicate_images(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return the prompts with identical encoded images replaced by one shared object, to save memory."""
    image_by_digest = {image.digest: image for prompt in prompts for image in prompt.images}

    def shared_image(image: EncodedImage) -> EncodedImage:
        match = image_by_digest[image.digest]
        is_identical = (match.size, match.tokens, match.is_video) == (image.size, image.tokens, image.is_video)
        return match if is_identical else image

    deduplicated = []
    for prompt in prompts:
        images = tuple(shared_image(image) for image in prompt.images)
        deduplicated.append(replace(prompt, images=images))
    return deduplicated


def encode_media(family: Family, view: View, pictures: Sequence[Image.Image], clips: Sequence[Clip] = ()) -> Prompt:
    """Render and encode a view whose images and videos have already been decoded, as `pictures` and `clips`."""
    with _processor_errors():
        text = render_prompt(family, view)
    # Rows are measured before the run, so only what an environment added can be far too long.
    if view.opening_texts and is_far_too_long(family, text):
        raise UserError(f"what the environment's reset returned is past the model's context of {family.context_length}")
    return encode_text(family, view, text, pictures, clips)


def encode_text(
    family: Family, view: View, text: str, pictures: Sequence[Image.Image], clips: Sequence[Clip] = ()
) -> Prompt:
    """Encode the already rendered `text` of a view with its decoded media, scaling images to `view.image_budget`."""
    # Rows are checked at the start of a run, but an environment's `reset` can add an image later.
    if pictures and "image" not in family.modalities:
        raise UserError(f"the prompt holds an image, and a model of type {family.config.model_type} takes no images")
    with _processor_errors():
        detail, _ = _choose_detail(family, _sizes_of(pictures), view.image_budget)
        return _run_processor(family, view, text, pictures, clips, detail)


def server_would_encode_differently(family: Family, view: View) -> bool:
    """Return whether a server that preprocesses each medium separately would encode this view differently than opsd.

    That is so for videos, whose frames the server would choose itself, and for several images if the model tiles an
    image differently when it is not alone.
    """
    if view.videos:
        return True
    return len(view.images) > 1 and not family.tiles_images_singly


def images_for_server(family: Family, view: View) -> list[Image.Image] | None:
    """Load a view's images and scale them to its token budget, for a server that runs the processor itself.

    Returns:
        The images, or `None` if a processor that gets them one at a time, and without options, would not produce the
        same prompt as opsd.
    """
    if server_would_encode_differently(family, view):
        return None
    pictures = [load_image(source) for source in view.images]
    with _processor_errors():
        detail, _ = _choose_detail(family, _sizes_of(pictures), view.image_budget)
    if detail.options:
        return None
    return _scale_down(pictures, detail)


def trial_prompt(family: Family) -> Prompt:
    """Encode a short question for testing a model, with a small image in the fewest tiles if it accepts images."""
    pictures = []
    if family.modalities:
        pictures.append(Image.radial_gradient("L").resize(_TRIAL_IMAGE_SIZE).convert("RGB"))
    slots = [ImageSlot() for _ in pictures]
    question = Message("user", (*slots, "How many?"))
    view = View((question,), ())
    with _processor_errors():
        coarsest = family.details([_TRIAL_IMAGE_SIZE])[-1]
        return _run_processor(family, view, render_prompt(family, view), pictures, (), Detail(options=coarsest.options))


def _run_processor(
    family: Family, view: View, text: str, pictures: Sequence[Image.Image], clips: Sequence[Clip], detail: Detail
) -> Prompt:
    """Run the processor on rendered text and decoded media, with images at `detail`, and build the `Prompt`."""
    scaled = _scale_down(pictures, detail)
    encoded = family.process(text, media_arguments(scaled, detail.options, clips))
    images = family.split_images(encoded, _sizes_of(scaled), detail.options) if pictures else []
    videos = family.split_videos(encoded) if clips else []
    # Only the plain path, which calls transformers' own forward, needs the processor's other outputs.
    inputs = {} if family.capabilities.runs_parts else family.model_inputs(encoded)
    ids = encoded["input_ids"][0]  # [tokens]
    positions = family.grid_positions(encoded)  # [axes, tokens], or None
    return Prompt(ids, (*images, *videos), family.feature_ids, positions, inputs, view=view, text=text)


def _sizes_of(pictures: Sequence[Image.Image]) -> tuple[Size, ...]:
    """Return the height and width of each image, which is the reverse of Pillow's order."""
    return tuple((picture.height, picture.width) for picture in pictures)


def _scale_down(pictures: Sequence[Image.Image], detail: Detail) -> list[Image.Image]:
    """Resize each image to at most `detail.max_pixels` pixels, keeping its proportions."""
    scaled = []
    for picture in pictures:
        height, width = scaled_size((picture.height, picture.width), detail.max_pixels)
        scaled.append(picture.resize((width, height)))
    return scaled


def prompt_length(family: Family, view: View, sizes: Sequence[Size], shapes: Sequence[VideoShape] = ()) -> int:
    """Predict the number of tokens in a view's prompt from the `sizes` of its images and the `shapes` of its videos.

    No media are decoded. If the text alone exceeds the model's context, the result may be only a lower bound.

    Raises:
        UserError: If the rendered text does not have exactly one marker for each image and video.
    """
    text_view = replace(view, images=(), videos=(), image_budget=None)
    text_tokens, marker_count = _count_text_tokens(family, text_view)
    if text_tokens > family.context_length:
        return text_tokens  # tokenizing may have stopped early, so markers may be missing

    if marker_count != len(sizes) + len(shapes):
        names = " or ".join(family.tokenizer.convert_ids_to_tokens(list(family.placeholder_ids)))
        videos = f" and {len(shapes)} video(s)" if shapes else ""
        raise UserError(f"the rendered prompt holds {marker_count} {names} marker(s) for {len(sizes)} image(s){videos}")

    with _processor_errors():
        image_tokens = sum(image_lengths(family, sizes, view.image_budget))
        video_tokens = sum(family.video_length(shape) for shape in shapes)
    return text_tokens + image_tokens + video_tokens


def image_lengths(family: Family, sizes: Sequence[Size], budget: int | None) -> list[int]:
    """Return how many tokens each image of one prompt takes, once the images are scaled to `budget` tokens each.

    The counts exceed `budget` if the model cannot show an image in so few tokens. `None` means no limit.
    """
    with _processor_errors():
        _, lengths = _choose_detail(family, tuple(sizes), budget)
    return lengths


@lru_cache(maxsize=8)  # a row is measured once for each image budget
def _count_text_tokens(family: Family, view: View) -> tuple[int, int]:
    """Render a view, and return the number of its text tokens and the number of its markers for media."""
    text = render_prompt(family, view)
    ids = tokenize(family, text)
    marker_count = family.count_markers(text, ids)
    return len(ids) - marker_count, marker_count


@lru_cache(maxsize=8192)
def _choose_detail(family: Family, sizes: tuple[Size, ...], budget: int | None) -> tuple[Detail, list[int]]:
    """Find the finest level of detail at which no image takes more than `budget` tokens, or else the coarsest level.

    Returns:
        That level, and the number of tokens of each image at it.
    """

    def lengths_at(detail: Detail) -> list[int]:
        scaled_sizes = [scaled_size(size, detail.max_pixels) for size in sizes]
        return family.image_lengths(scaled_sizes, detail.options)

    full_lengths = lengths_at(Detail()) if sizes else []
    if budget is None or max(full_lengths, default=0) <= budget:
        return Detail(), full_lengths

    levels = family.details(sizes)
    # Coarser levels are nearly always shorter. Where they are not, bisection still ends on a level that fits.
    first_fitting = bisect_left(levels, True, key=lambda detail: max(lengths_at(detail)) <= budget)
    detail = levels[min(first_fitting, len(levels) - 1)]
    return detail, lengths_at(detail)
