"""Where the files of a prompt go: to the model if it can be shown them, and to the agent's sandboxes."""

import json
from collections.abc import Sequence

from sekisho.errors import SekishoError
from sekisho.models.files import is_pdf
from sekisho.run.config import AgentConfig
from sekisho.transcript import File


def check(files: Sequence[File], config: AgentConfig) -> None:
    """Refuse a file that would reach neither."""
    for file in files:
        if not isinstance(file, File):
            raise SekishoError(f"files= takes a list of File, as File.read(path) gives, not {file!r}.")
        has_sandbox = any(tool.language for tool in config.tools.values())
        if file.is_image or has_sandbox or config.model.file_tokens(file) is not None:
            continue
        reason = "is no PNG, JPEG, GIF or WebP image and no PDF"
        if is_pdf(file):
            reason = f"is a PDF that {config.model.name} cannot be shown (see its quirks, and that it is not encrypted)"
        raise SekishoError(
            f"{file.name} {reason}, so only a sandbox can read it. Add one to the agent's tools, such as Python()."
        )


def remark_on(files: Sequence[File], config: AgentConfig) -> str:
    """What the model is told after the prompt. It would never look for a file that nobody had named."""
    sandboxes = [tool._takes_file for tool in config.tools.values() if tool._takes_file] if files else []
    lines = []
    for file in files if sandboxes else ():
        named = f"The attached file {json.dumps(file.name, ensure_ascii=False)} ({file.size:,} bytes)"
        if any(takes(file) for takes in sandboxes):
            lines.append(f"[{named} is in the sandbox's working folder.]")
        else:
            lines.append(f"[{named} was not copied to the sandbox: its name is taken there, or is no relative path.]")
    return "\n".join(lines)
