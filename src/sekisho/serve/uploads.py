"""The files of a message. The server fetches no address that a client names, so each comes inside the request."""

import base64
import contextlib
import hashlib
import mimetypes
import re
from collections.abc import Sequence

from sekisho.errors import SekishoError
from sekisho.run import attachments
from sekisho.run.config import AgentConfig
from sekisho.serve.wire import Refusal, invalid
from sekisho.transcript import File

MAX_FILES = 100
MAX_NAME_CHARS = 60  # Of four bytes each, and with the hash, they still fit a file system's 255.
SHOWN_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
DATA_URL = re.compile(r"data:(?P<type>[^;,]*)[^,]{0,200};base64,")


def from_url(url: str, name: str | None = None) -> File:
    if header := DATA_URL.match(url[:500]):
        with contextlib.suppress(ValueError):
            return upload(base64.b64decode(url[header.end() :], validate=True), name, header["type"].lower())
    raise invalid("An attachment must come inside the request, in base64. The server takes no address or file id.")


def upload(data: bytes, name: str | None, media_type: str = "") -> File:
    """Its name begins with a hash of its contents, so that it replaces no other file in a sandbox."""
    name = re.split(r"[/\\]", name or "")[-1] or ("image" if media_type.startswith("image/") else "file")
    if media_type in SHOWN_TYPES and File(name, b"").media_type != media_type:  # A file's type is read from its name.
        name += "." + media_type.partition("/")[2]
    elif "." not in name:
        name += mimetypes.guess_extension(media_type) or ""
    printable = "".join(each if each.isprintable() else "_" for each in name[-MAX_NAME_CHARS:])
    return File(f"{hashlib.sha256(data).hexdigest()[:8]}-{printable}", data)


def check(files: Sequence[File], config: AgentConfig) -> None:
    if len(files) > MAX_FILES:
        raise Refusal(413, "too_large", f"The limit is {MAX_FILES} files in a message. Send fewer.")
    for file in files:
        try:
            attachments.check([file], config)
        except SekishoError:  # Its remedy is for the agent's author.
            name = file.name.partition("-")[2]
            raise invalid(f"This agent cannot read {name}. Send its text, or an image of it.") from None
