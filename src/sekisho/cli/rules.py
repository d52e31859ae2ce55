"""The rules of `sekisho code`: what is asked about, and what is refused."""

from collections.abc import Iterable
from pathlib import Path

from sekisho import Call, Context, Harness, ToolError
from sekisho.cli import prefixes
from sekisho.cli.config import PROJECT_FILE
from sekisho.toolkit import Workspace

EDITS = ("edit_file", "write_file")
CONNECT = "connect_to_host"


class AskFirst(Harness):
    """Nothing changes until a person has agreed. Nobody is asked about an edit that could not be made.

    `allow` has the prefixes of commands, and the names of tools, that need no question.
    """

    def __init__(self, workspace: Workspace, allow: Iterable[str] = ()) -> None:
        self.workspace = workspace
        self._allowed = [tuple(each.split()) for each in allow]

    def before_tool(self, call: Call, ctx: Context) -> None:
        if ctx.tool.effect == "read" or (call.name,) in self._allowed:
            return
        if call.name == "shell" and prefixes.is_covered(call.args["command"], self._allowed):
            return
        try:
            self.workspace.diff(call)
        except ToolError as error:
            ctx.deny(str(error))
        ctx.require_approval("It can change your files.")


class AskAboutHosts(Harness):
    """A host that is not listed is asked about once in a conversation."""

    def __init__(self, listed: Iterable[str]) -> None:
        self._listed = {each.lower() for each in listed}

    def before_tool(self, call: Call, ctx: Context) -> None:
        if call.name != CONNECT or self._is_listed(host := call.args["host"], call.args["port"]):
            return
        if not any(each.name == CONNECT and each.args["host"] == host for each in ctx.calls):
            ctx.require_approval(f"A command wants to reach {host}. Yes allows that for this conversation.")

    def _is_listed(self, host: str, port: int) -> bool:
        labels = host.split(".")
        names = [host, f"[{host}]", *(".".join(["*", *labels[start:]]) for start in range(1, len(labels)))]
        return any(name in self._listed or f"{name}:{port}" in self._listed for name in names)


class OffLimits(Harness):
    """The rules that hold even under --yes. Commands are kept from `protected` paths by the sandbox, not here."""

    def __init__(self, root: Path, protected: Iterable[Path], denied: Iterable[str]) -> None:
        self._root, self._protected, self._denied = root, list(protected), list(denied)

    def before_tool(self, call: Call, ctx: Context) -> None:
        if call.name in EDITS:
            named = self._root / call.args["path"]
            if any(map(named.resolve().is_relative_to, self._protected)):
                ctx.deny(f"The user has protected {call.args['path']}. Do the job without changing it.")
            if PROJECT_FILE in (named.name.casefold(), named.resolve().name.casefold()):
                ctx.require_approval(f"{PROJECT_FILE} decides what the agent may do.")
        elif ctx.tool.language == "bash":
            for words in self._denied:
                if prefixes.mentions(call.args["command"], tuple(words.split())):
                    ctx.deny(f"The user does not allow `{words}`.")
