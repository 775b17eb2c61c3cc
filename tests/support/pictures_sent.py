"""Pictures as clients send them, sound and not."""

import base64
import random
import struct
import zlib
from io import BytesIO

from PIL import Image


def picture(format="PNG", size=(64, 48), seed=0, **options):
    noise = random.Random(seed).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, noise).save(file := BytesIO(), format, **options)
    return file.getvalue()


def blank_png(width, height):
    """A small file, however many pixels it has."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(bytes(height * (1 + (width + 7) // 8)))
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(rows) + chunk(b"IEND")


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{encoded(data)}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}
