"""Small files with true headers."""

import io
import zlib

from PIL import Image

from sekisho.transcript import File


def image(width, height, name="shot.png", mode="RGB", **options):
    data = io.BytesIO()
    Image.new(mode, (width, height)).save(data, Image.registered_extensions()[name[name.rindex(".") :]], **options)
    return File(name, data.getvalue())


def pdf(pages=1, name="report.pdf"):
    data, page = io.BytesIO(), Image.new("1", (8, 8))
    page.save(data, "PDF", save_all=True, append_images=[page] * (pages - 1))
    return File(name, data.getvalue())


def packed_pdf(*streams):
    """As PDF 1.5 keeps objects: several to a compressed stream."""
    head = b"%d 0 obj\n<</Type /ObjStm /Filter /FlateDecode>>\nstream\n"
    objects = (head % n + zlib.compress(stream) + b"\nendstream\nendobj\n" for n, stream in enumerate(streams))
    return File("packed.pdf", b"%PDF-1.5\n" + b"".join(objects))
