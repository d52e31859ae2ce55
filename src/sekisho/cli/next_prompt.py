"""What goes to the model along with a chat's next prompt: files, and notes such as a command's output."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from sekisho import Agent, File
from sekisho.cli import attachments, grants
from sekisho.cli.agent_spec import AgentSpec
from sekisho.cli.failure import UsageError
from sekisho.cli.screen import Screen

MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]+)"|(\S+))')
MAX_OUTPUT_CHARS = 16_000


class NextPrompt:
    def __init__(self, spec: AgentSpec) -> None:
        self._spec = spec
        self.notes: list[str] = []
        self.paths: list[str] = []

    def clear(self) -> None:
        self.notes, self.paths = [], []

    def attach(self, path: str, agent: Agent) -> None:
        self._with_files("", [path], agent)  # So that a file that cannot be sent is refused now.
        self.paths.append(path)

    def run_command(self, command: str, screen: Screen) -> None:
        """Run a `!COMMAND` as the user, outside the sandbox, and keep its output for the model."""
        printed = ""
        with (
            subprocess.Popen(
                command,
                shell=True,
                executable=os.environ.get("SHELL"),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            ) as process,
            contextlib.suppress(KeyboardInterrupt),  # Ctrl-C reaches the command as well, and ends it.
        ):
            for line in process.stdout or ():
                screen.write(line)
                printed = (printed + line)[-MAX_OUTPUT_CHARS:]
        if printed and not printed.endswith("\n"):
            screen.line()
        if process.returncode:
            screen.line((f"Exit code {process.returncode}.", "red"))
        self.notes.append(f"[I ran `{command}` myself. Its exit code was {process.returncode}.]\n{printed}".rstrip())

    def complete(self, prompt: str, agent: Agent, mentioned: list[str]) -> tuple[str, list[File]]:
        """The prompt with the notes and the files' descriptions before it, and the files to send with it."""
        return self._with_files("\n\n".join([*self.notes, prompt]), [*dict.fromkeys([*self.paths, *mentioned])], agent)

    def _with_files(self, prompt: str, paths: list[str], agent: Agent) -> tuple[str, list[File]]:
        if self._spec.coder is None:
            return attachments.attach(prompt, attachments.read(paths), agent)
        hidden, described, shown = grants.paths_in(self._spec.coder, "hidden", "secrets"), [], []
        for path in (Path(each).expanduser().resolve() for each in paths):
            if any(map(path.is_relative_to, hidden)):
                raise UsageError(f"{path} is hidden from the agent, so nothing was sent.")
            # A file with an absolute name is not copied into the workspace, which here is the user's own folder.
            file = File(str(path), attachments.read_bytes(str(path), attachments.MAX_JOURNALLED_BYTES))
            if attachments.is_shown(file, agent):
                shown.append(file)
            elif attachments.fits_in_prompt(file):
                described.append(attachments.whole(file))
            elif path.is_relative_to(self._spec.folder):
                described.append(f"The file {file.name!r} is large or binary. Look into it with your tools.")
            else:
                raise UsageError(f"{path} is large or binary, so it cannot be sent. Copy it into this folder.")
        return "\n\n".join([*described, prompt]), shown


def mentioned_in(prompt: str) -> list[str]:
    """The files named after an @. Any other such word, such as a decorator, is just text."""
    words = (quoted or bare for quoted, bare in MENTION.findall(prompt))
    spellings = ((word, word.rstrip(".,;:!?)。、")) for word in words)
    found = (next((each for each in pair if os.path.isfile(os.path.expanduser(each))), "") for pair in spellings)
    return list(filter(None, found))
