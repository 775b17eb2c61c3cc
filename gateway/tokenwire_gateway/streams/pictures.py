"""Finds out whether a worker will be able to decode a picture, off the event loop."""

import asyncio
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import PIL.Image

from tokenwire import limits
from tokenwire.content import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DECODED_PIXELS = (
    2**24
)  # a larger one would take hundreds of megabytes, so only its file is checked
_END_OF_JPEG = b"\xff\xd9"
_REMEMBERED = 16_384
_TOO_LARGE = f"an image of over {limits.IMAGE_PIXELS // 10**6} megapixels"
_DAMAGED = "an image whose file is damaged or cut short"

_checker = ThreadPoolExecutor(1, "pictures")  # one at a time, which bounds the memory
_faults: OrderedDict[str, str | None] = OrderedDict()  # by digest: each turn resends them all

warnings.filterwarnings("ignore", module=r"PIL\.")  # about callers' files


async def fault_of(image: Image) -> str | None:
    """What is wrong with it, if anything. One without bytes was checked before it was stored."""
    if image.data is None:
        return None
    if image.digest not in _faults:
        loop = asyncio.get_running_loop()
        _faults[image.digest] = await loop.run_in_executor(_checker, _fault, image.data)
        if len(_faults) > _REMEMBERED:
            _faults.popitem(last=False)
    _faults.move_to_end(image.digest)
    return _faults[image.digest]


def _fault(data: bytes) -> str | None:
    try:
        file = BytesIO(data)
        picture = PIL.Image.open(file, formats=_FORMATS)  # which fails for a WebP that is cut short
        if (pixels := picture.width * picture.height) > limits.IMAGE_PIXELS:
            return _TOO_LARGE
        header_end = file.tell()
        picture.verify()  # a PNG's checksums
        if pixels <= _DECODED_PIXELS or picture.format == "GIF":  # which takes a byte a pixel
            PIL.Image.open(BytesIO(data), formats=_FORMATS).load()
        elif picture.format in ("JPEG", "MPO") and data.find(_END_OF_JPEG, header_end) < 0:
            return _DAMAGED
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        return _TOO_LARGE
    except PIL.UnidentifiedImageError:
        return "an image whose file is no PNG, JPEG, WebP or GIF, or is damaged"
    except Exception:  # Pillow raises errors of many kinds for a damaged file
        return _DAMAGED
    return None
