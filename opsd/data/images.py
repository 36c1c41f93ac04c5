"""Opens images as RGB."""

import io
import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from opsd.data.limits import MAX_IMAGE_PIXELS
from opsd.errors import UserError, as_user_error, first_line
from opsd.types import Box, ImageSource, Size

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # such an image is past our limit, and is refused


def load_image(source: ImageSource) -> Image.Image:
    path = source.path
    try:
        with Image.open(path if isinstance(path, Path) else io.BytesIO(path)) as file:
            require_pixels(*file.size)
            image = _as_rgb(ImageOps.exif_transpose(file))
    except FileNotFoundError:
        raise UserError(f"image {describe(path)} does not exist") from None
    except Image.DecompressionBombError:
        raise UserError(f"image {describe(path)} is past the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"image {describe(path)} cannot be read: it is in no known image format") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"image {describe(path)} cannot be read: {first_line(error)}") from None
    return image if source.crop is None else _crop(image, source.crop, source.crop_scale)


def as_png(image: Image.Image) -> bytes:
    """Encode an image that is in memory, so that `load_image` gives what it would have given for its file."""
    content = io.BytesIO()
    with as_user_error("an image cannot be read", OSError, ValueError):
        require_pixels(*image.size)
        _as_rgb(ImageOps.exif_transpose(image)).save(content, "PNG", compress_level=1)
    return content.getvalue()


def describe(file: Path | bytes) -> str:
    return str(file) if isinstance(file, Path) else f"of {len(file)} embedded bytes"


def require_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_IMAGE_PIXELS:,} pixels")


def scaled_size(size: Size, max_pixels: int | None) -> Size:
    """Never larger, and in the same proportions."""
    height, width = size
    if max_pixels is None or height * width <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (height * width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of unknown range")
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        # Pillow's own conversion clips at 255, which leaves the image white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        # Charts often have a clear background over black, which would hide their text.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _crop(image: Image.Image, box: Box, scale: float | None) -> Image.Image:
    width, height = image.size
    extents = (width, height, width, height)
    pixels = box if scale is None else [round(edge * size / scale, 6) for edge, size in zip(box, extents, strict=True)]
    left, top, right, bottom = pixels
    # Boxes that were rescaled or rounded overshoot by a fraction of a pixel.
    if min(left, top) <= -1 or right >= width + 1 or bottom >= height + 1 or left >= width or top >= height:
        raise UserError(f"`bbox` {list(box)} reaches outside the {width}x{height} image; check teacher.bbox_scale")
    corner = max(0, math.floor(left)), max(0, math.floor(top))
    return image.crop((*corner, min(width, max(1, math.ceil(right))), min(height, max(1, math.ceil(bottom)))))
