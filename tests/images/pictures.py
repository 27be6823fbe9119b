"""Images of one colour."""

import base64
import struct
import zlib

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def png(colour, side=224):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    rows = b"IDAT" + zlib.compress((b"\0" + bytes(colour) * side) * side)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, rows, b"IEND")))


def uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image(colour):
    """As a part of a Chat Completions message."""
    return {"type": "image_url", "image_url": {"url": uri(png(colour))}}
