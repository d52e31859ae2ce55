"""The agent of `sekisho code`, whole. To build your own, copy this file and name it with `--agent`."""

from typing import Any

from sekisho import Agent, Call, Context, Harness, ToolError
from sekisho.context import Summarize
from sekisho.harness import VerifyCommand
from sekisho.models import Model
from sekisho.sandbox import Shell
from sekisho.toolkit import Workspace

INSTRUCTIONS = (
    "You are a careful programmer, working in the user's project. Understand the code before you change it, keep to "
    "its conventions, and make the smallest change that does the job. End by saying what you did and what you checked."
)


class AskFirst(Harness):
    """Nothing changes until a person has agreed. Nobody is asked about an edit that could not be made."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def before_tool(self, call: Call, ctx: Context) -> None:
        if ctx.tool.effect != "read":
            try:
                self.workspace.diff(call)
            except ToolError as error:
                ctx.deny(str(error))
            ctx.require_approval("It can change your files.")


def coder(model: str | Model, folder: str = ".", *, verify: str = "", ask: bool = True, **grants: Any) -> Agent:
    """A coding agent for one folder. `grants` are options of its shell, such as network=True."""
    workspace = Workspace(folder)
    shell: dict[str, Any] = {"timeout": 600, "memory_mb": 4096, "processes": 512, **grants}
    harness: list[Harness] = [AskFirst(workspace)] if ask else []
    if verify:
        harness.append(VerifyCommand(verify, Shell(workspace=workspace.root, **shell)))
    tools = [*workspace.tools, workspace.shell(**shell)]  # First, since what the shell hides is hidden from the notes.
    return Agent(
        model,
        name="coder",
        instructions=INSTRUCTIONS + project_notes(workspace),
        tools=tools,
        harness=harness,
        context=[Summarize(tokens=100_000)],
    )


def project_notes(workspace: Workspace) -> str:
    try:
        path = workspace._folder.locate("AGENTS.md")
    except ToolError:  # A link could have a hidden file, or any outside the folder, sent to the model.
        return ""
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as notes:
        return f"\n\nThe project's AGENTS.md:\n{notes.read(100_000)}"
