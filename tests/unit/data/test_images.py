import numpy as np
import pytest
from PIL import Image

from opsd.data.images import load_image
from opsd.errors import UserError
from opsd.types import ImageSource
from tests.support.files import write_picture


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("L", 7, (7, 7, 7)),
        ("I;16", 0x8000, (128, 128, 128)),
        ("LA", (0, 0), (255, 255, 255)),
        ("1", 1, (255, 255, 255)),
    ],
)
def test_modes_become_what_a_viewer_shows(tmp_path, mode, colour, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / "a.png")
    assert load_image(ImageSource(tmp_path / "a.png")).getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected"),
    [
        ("a.png", "P", (9, 8, 7), {}, (9, 8, 7)),
        ("a.gif", "P", (9, 8, 7), {"transparency": 0}, (255, 255, 255)),
        ("a.jpg", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("a.tif", "I;16B", 0x4000, {}, (64, 64, 64)),
        ("a.pgm", "I;16", 0x4000, {}, (64, 64, 64)),
    ],
)
def test_other_formats_from_files_and_from_bytes(tmp_path, name, mode, colour, options, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / name, **options)
    for source in (tmp_path / name, (tmp_path / name).read_bytes()):
        assert load_image(ImageSource(source)).getpixel((0, 0)) == expected


@pytest.mark.parametrize("side", [9000, 60000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(UserError, match="past the limit of 80,000,000 pixels"):
        load_image(ImageSource(b"P5 %d %d 255 " % (side, side)))


def test_exif_rotation_applies(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert load_image(ImageSource(tmp_path / "a.jpg")).size == (4, 8)


@pytest.mark.parametrize(
    ("box", "scale"), [((10, 7, 50, 28), None), ((0.1, 0.14, 0.5, 0.56), 1), ((100, 140, 500, 560), 1000)]
)
def test_crops(tmp_path, box, scale):
    write_picture(tmp_path / "a.png", 100, 50)
    whole = np.asarray(load_image(ImageSource(tmp_path / "a.png")))
    assert np.array_equal(load_image(ImageSource(tmp_path / "a.png", box, scale)), whole[7:28, 10:50])


def test_a_crop_is_never_padded(tmp_path):
    write_picture(tmp_path / "a.png", 100, 50)
    assert load_image(ImageSource(tmp_path / "a.png", (-0.4, 0, 100.4, 50))).size == (100, 50)
    with pytest.raises(UserError, match="outside the 100x50 image"):
        load_image(ImageSource(tmp_path / "a.png", (10, 10, 500, 40)))


@pytest.mark.parametrize("content", [b"", b"<html>not found</html>"])
def test_a_file_that_is_no_image(tmp_path, content):
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.png cannot be read"):
        load_image(ImageSource(tmp_path / "a.png"))
