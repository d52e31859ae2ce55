"""What a provider's limits and prices depend on in an image or a PDF, read without decoding either."""

import base64
import re
import struct
import zlib
from collections.abc import Iterator

from sekisho.transcript import File

IMAGE_TOKENS = 6000  # The most that an image costs, on all but a few models.
PAGE_TEXT_TOKENS = 3000  # The text of a dense page. Providers show the model an image of the page as well.
MAX_UNPACKED_BYTES, MAX_OBJECT_STREAMS = 32 << 20, 10_000

_IMAGE_SIGNATURES = {b"\x89PNG": "image/png", b"\xff\xd8": "image/jpeg", b"GIF8": "image/gif", b"RIFF": "image/webp"}
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 10_000
_PAGE = re.compile(rb"/Type\s*/Page(?![a-zA-Z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm(.{0,500}?stream\r?\n)?", re.DOTALL)
_ENCRYPTION = re.compile(rb"/Encrypt\s*(\d+\s+\d+\s+R|<<)")
_SMALLEST_PAGE_BYTES = 2000
_PIECE_BYTES = 4096


def is_pdf(file: File) -> bool:
    return file.name.lower().endswith(".pdf") and b"%PDF" in file.data[:1024]


def media_type(file: File) -> str:
    """Providers check the type against the bytes, and a JPEG is often saved under a name that ends in .png."""
    return next((kind for start, kind in _IMAGE_SIGNATURES.items() if file.data.startswith(start)), file.media_type)


def in_base64(file: File) -> str:
    return base64.b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{media_type(file)};base64,{in_base64(file)}"


def longest_side(image: File) -> int:
    """In pixels, or 0 where the header does not say."""
    data = image.data
    try:
        match media_type(image):
            case "image/png" if data[12:16] == b"IHDR":
                return int(max(struct.unpack_from(">II", data, 16)))
            case "image/gif":
                return int(max(struct.unpack_from("<HH", data, 6)))
            case "image/jpeg":
                return _jpeg_side(data)
            case "image/webp":
                return _webp_side(data)
    except struct.error:
        pass
    return 0


def _jpeg_side(data: bytes) -> int:
    position = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker in _JPEG_FRAMES:
            return int(max(struct.unpack_from(">HH", data, position + 5)))
        position += 1 if marker == 0xFF else 2 + length
    return 0


def _webp_side(data: bytes) -> int:
    if data[12:16] == b"VP8X":
        return 1 + max(int.from_bytes(data[24:27], "little"), int.from_bytes(data[27:30], "little"))
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return 1 + max(bits & 0x3FFF, bits >> 14 & 0x3FFF)
    return int(max(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26)))


def is_encrypted(pdf: File) -> bool:
    if "encrypted" not in pdf.__dict__:
        pdf.__dict__["encrypted"] = bool(_ENCRYPTION.search(pdf.data))
    return bool(pdf.__dict__["encrypted"])


def page_count(pdf: File) -> int:
    """It errs upwards: a page that an edit replaced counts twice, and without legible pages the size decides."""
    if "pages" not in pdf.__dict__:
        found = sum(len(_PAGE.findall(part)) for part in (pdf.data, *_object_streams(pdf.data)))
        pdf.__dict__["pages"] = found or 1 + len(pdf.data) // _SMALLEST_PAGE_BYTES
    return int(pdf.__dict__["pages"])


def _object_streams(data: bytes) -> Iterator[bytes]:
    """Since PDF 1.5, the objects that describe pages may be compressed together."""
    room, position = MAX_UNPACKED_BYTES, 0
    for _ in range(MAX_OBJECT_STREAMS):
        if not (room > 0 and (header := _OBJECT_STREAM.search(data, position))):
            return
        inflater, position, pieces = zlib.decompressobj(), header.end(), []
        while room > 0 and position < len(data) and not inflater.eof:
            piece = data[position : position + _PIECE_BYTES]
            try:
                pieces.append(inflater.decompress(piece, room))
            except zlib.error:
                break
            position += len(piece) - len(inflater.unused_data)
            room -= len(pieces[-1])
        yield b"".join(pieces)
