"""Opens images as RGB."""

import math

import numpy as np
from PIL import Image, ImageOps

from opsd.errors import UserError, first_line
from opsd.types import Box, ImageSource


def load_image(source: ImageSource) -> Image.Image:
    try:
        with Image.open(source.path) as file:
            image = _as_rgb(ImageOps.exif_transpose(file))
    except FileNotFoundError:
        raise UserError(f"image {source.path} does not exist; paths start at data.media_root") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"image {source.path} cannot be read: {first_line(error)}") from None
    return image if source.crop is None else _crop(image, source.crop, source.crop_scale)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which leaves the image white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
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
