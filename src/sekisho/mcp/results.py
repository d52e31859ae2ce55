"""Turning the result of an MCP call into the result of a tool."""

import base64
import json
import mimetypes
from typing import Any

import mcp

from sekisho import Content, File, ToolError


def to_tool_result(result: mcp.types.CallToolResult) -> str | Content:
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
    written = [block.text for block in result.content if block.type == "text"]
    if result.structured_content is not None and not _repeats(written, result.structured_content):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(texts) or ("It failed, and the server did not say why." if result.is_error else "Done.")
    if result.is_error and not files:
        raise ToolError(text)
    return Content(text, tuple(files), result.is_error) if files else text


def _repeats(texts: list[str], structured: Any) -> bool:
    """Whether the text has all that the structured content has. Servers are asked to send it both ways."""
    if any(_encodes(text, structured) for text in texts):
        return True
    if not (texts and isinstance(structured, dict) and structured.keys() == {"result"}):
        return False
    value = structured["result"]  # The Python SDK wraps non-objects like this, and gives each list item a block.
    if isinstance(value, list) and len(value) == len(texts) and all(map(_encodes, texts, value)):
        return True
    return any(_encodes(text, value) for text in texts)


def _encodes(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
