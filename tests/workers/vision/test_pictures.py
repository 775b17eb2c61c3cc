"""Pictures as people save them. Equal pixels give a model equal logits."""

import numpy as np
import pytest
from PIL import Image

from tests.support.vision import picture, saved
from tokenwire_workers.vision.pictures import decode

PLAIN = picture(0, 12, 8)
GREY = PLAIN.convert("L")
HOLE = (2, 2, 6, 5)


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    return saved(PLAIN.rotate(90, expand=True), format, exif=exif, **options)


def with_hole(image, fill):
    image = image.copy()
    image.paste(fill, HOLE)
    return image


def sixteen_bits(grey):
    return Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)


PALETTE = with_hole(PLAIN.quantize(20), 20)
PALETTE.putpalette([*PALETTE.getpalette()[:60], 9, 9, 9])
DARK = GREY.point(lambda level: level | 1)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned("PNG"), PLAIN),
        (turned("WEBP", lossless=True), PLAIN),
        (saved(PLAIN, exif=b"Exif\0\0damaged"), PLAIN),
        (saved(with_hole(PLAIN.convert("RGBA"), (9, 9, 9, 0))), with_hole(PLAIN, "white")),
        (saved(with_hole(GREY.convert("LA"), (9, 0))), with_hole(GREY, 255)),
        (saved(with_hole(PLAIN, (1, 2, 3)), transparency=(1, 2, 3)), with_hole(PLAIN, "white")),
        (saved(PALETTE, transparency=20), with_hole(PALETTE.convert("RGB"), "white")),
        (saved(PALETTE, "GIF", transparency=20), with_hole(PALETTE.convert("RGB"), "white")),
        (saved(sixteen_bits(GREY)), GREY),
        (saved(sixteen_bits(with_hole(DARK, 0)), transparency=0), with_hole(DARK, 255)),
        (saved(PLAIN, save_all=True, append_images=[picture(1, 12, 8)]), PLAIN),
    ],
    ids=range(11),
)
def test_a_file_is_read_as_it_looks(data, expected):
    assert np.array_equal(decode(data), expected.convert("RGB"))


def test_a_jpeg_in_cmyk_or_turned():
    red = decode(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    assert red.getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=2)
    assert decode(turned("JPEG")).size == PLAIN.size


@pytest.mark.parametrize("data", [saved(PLAIN)[:-100], b"text", saved(PLAIN, "BMP")], ids=range(3))
def test_anything_else_is_damaged(data):
    with pytest.raises(ValueError, match="damaged"):
        decode(data)
