"""A server's result, as a tool's."""

import base64
import json
import mimetypes
from typing import Any

import mcp

from sekisho import Content, File, ToolError


def carried_over(result: mcp.types.CallToolResult) -> str | Content:
    texts: list[str] = []
    files: list[File] = []
    for block in result.content:
        part: Any = getattr(block, "resource", block)
        if hasattr(part, "text"):
            texts.append(part.text)
        elif data := getattr(part, "data", None) or getattr(part, "blob", None):
            kind = (part.mime_type or "").partition(";")[0].strip().lower()
            extension = ".webp" if kind == "image/webp" else mimetypes.guess_extension(kind) or ".bin"
            try:
                files.append(File(f"{block.type}-{len(files) + 1}{extension}", base64.b64decode(data)))
                texts.append(f"File: {files[-1].name}")
            except ValueError:
                texts.append(f"[The server sent {block.type} data that is not base64.]")
        elif hasattr(part, "uri"):
            texts.append(f"Resource: {part.uri}")
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(texts) or ("It failed, and the server did not say why." if result.is_error else "Done.")
    if result.is_error and not files:
        raise ToolError(text)
    return Content(text, tuple(files), result.is_error) if files else text
