"""Loading of images as upright RGB, and their cropping and scaling."""

import io
import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from opsd.data.limits import MAX_IMAGE_PIXELS
from opsd.errors import UserError, as_user_error, first_line
from opsd.types import Box, ImageSource, Size

# Such an image is past `MAX_IMAGE_PIXELS` too, and is rejected with a clearer message.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def load_image(source: ImageSource) -> Image.Image:
    """Load an image from its file or bytes as RGB, rotated as its EXIF data says, and cropped if `source` has a box.

    Raises:
        UserError: If the image is missing, damaged or too large, or the box reaches outside it.
    """
    path = source.path
    try:
        with Image.open(path if isinstance(path, Path) else io.BytesIO(path)) as file:
            require_pixel_limit(*file.size)
            image = _as_rgb(ImageOps.exif_transpose(file))
    except FileNotFoundError:
        raise UserError(f"image {describe_file(path)} does not exist") from None
    except Image.DecompressionBombError:
        raise UserError(f"image {describe_file(path)} is past the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"image {describe_file(path)} cannot be read: it is in no known image format") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"image {describe_file(path)} cannot be read: {first_line(error)}") from None
    return image if source.crop is None else _crop(image, source.crop, source.crop_scale)


def as_png(image: Image.Image) -> bytes:
    """Encode an in-memory image as PNG, with the same rotation and RGB conversion that `load_image` gives a file."""
    content = io.BytesIO()
    with as_user_error("an image cannot be read", OSError, ValueError):
        require_pixel_limit(*image.size)
        _as_rgb(ImageOps.exif_transpose(image)).save(content, "PNG", compress_level=1)
    return content.getvalue()


def describe_file(file: Path | bytes) -> str:
    """Return the words that follow "image" or "video" in a message: its path, or its size if it is embedded."""
    return str(file) if isinstance(file, Path) else f"of {len(file)} embedded bytes"


def require_pixel_limit(width: int, height: int) -> None:
    """Raise a `ValueError` if an image of this size has more than `MAX_IMAGE_PIXELS` pixels."""
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_IMAGE_PIXELS:,} pixels")


def scaled_size(size: Size, max_pixels: int | None) -> Size:
    """Scale `(height, width)` down to about `max_pixels` pixels, keeping the aspect ratio.

    A size that already fits is never enlarged, and `None` sets no limit.
    """
    height, width = size
    if max_pixels is None or height * width <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (height * width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _as_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB, scaling 16-bit values down and putting transparent areas on white."""
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of unknown range")
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255)
    if is_16_bit:
        # Pillow's own conversion clips at 255, which leaves the image white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        # A chart's transparent background is often black underneath, which would hide its text.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _crop(image: Image.Image, box: Box, scale: float | None) -> Image.Image:
    """Crop an image to `box` (left, top, right, bottom), rounded outwards to whole pixels.

    `scale` is the coordinate of the image's far edges, such as 1 or 1000, or `None` if the box is in pixels.
    """
    width, height = image.size
    left, top, right, bottom = box
    if scale is not None:
        left = round(left * width / scale, 6)
        top = round(top * height / scale, 6)
        right = round(right * width / scale, 6)
        bottom = round(bottom * height / scale, 6)

    # Boxes that were rescaled or rounded can overshoot by a fraction of a pixel, which is allowed.
    overshoots = min(left, top) <= -1 or right >= width + 1 or bottom >= height + 1
    starts_outside = left >= width or top >= height
    if overshoots or starts_outside:
        raise UserError(f"`bbox` {list(box)} reaches outside the {width}x{height} image; check teacher.bbox_scale")

    pixel_box = (
        max(0, math.floor(left)),
        max(0, math.floor(top)),
        min(width, max(1, math.ceil(right))),
        min(height, max(1, math.ceil(bottom))),
    )
    return image.crop(pixel_box)
