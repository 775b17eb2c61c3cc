"""An image's file, as the picture that a person sees on opening it."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LONGEST_SHAPE = 200  # the long side over the short. Qwen's processor refuses more


def decode(data: bytes) -> Image.Image:
    """Upright, in RGB and on white; of an animation, the first frame."""
    try:
        picture: Image.Image = Image.open(BytesIO(data), formats=_FORMATS)
        picture.load()
    except Exception:  # each of Pillow's decoders has its own
        raise ValueError("its file is damaged") from None
    with suppress(Exception):  # viewers too pass over damaged EXIF
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        layer, picture = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
        picture.paste(layer, mask=layer)
    longest = _LONGEST_SHAPE * min(picture.size)
    return picture.convert("RGB").resize([min(side, longest) for side in picture.size])


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip all but the darkest levels to white."""
    levels = np.asarray(grey)
    scaled = (levels >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        scaled[levels == grey.info["transparency"]] = 255
    return Image.fromarray(scaled)
