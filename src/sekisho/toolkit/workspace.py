"""A folder's tools, and their contracts."""

import dataclasses
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from sekisho import Call, Context, DefinitionError, File, Tool, ToolError, tool
from sekisho.sandbox import Shell, layout
from sekisho.sandbox.policy import hidden_paths
from sekisho.toolkit import git, search
from sekisho.toolkit.folder import Folder
from sekisho.toolkit.text import BinaryError, Document, unified_diff

MAX_RESULT_CHARS = 40_000
MAX_LINE_CHARS = 10_000
MAX_IMAGE_BYTES = 5 << 20
MAX_NAMES = 500
MAX_MATCHES = 200
NOTHING = "Nothing found."
PYTHON_PARTS = ("bin", "Scripts", "lib", "pyvenv.cfg")


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("not a text encoding. Use one such as utf-8, cp1252 or cp932") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]
Positive = Annotated[int, Field(ge=1)]
NotEmpty = Annotated[str, Field(min_length=1)]


def _if_nothing(advice: str) -> Any:
    return lambda result: advice if str(result).startswith(NOTHING) else None


def _shares_files(made: Tool) -> Tool:
    """Mark a tool as one that files can carry labels to: another tool may have written labelled content there."""
    return dataclasses.replace(made, _shares_files=True)


class Workspace:
    """Tools that work in one folder and cannot leave it. Neither they nor its shell can open the `hidden` paths."""

    def __init__(self, root: str | os.PathLike[str] = ".", *, hidden: Iterable[str | os.PathLike[str]] = ()) -> None:
        self.root = Path(root).expanduser().resolve()
        if not self.root.is_dir():
            raise DefinitionError(f"The workspace {self.root} is not a folder. Create it, or name another.")
        try:
            self._folder = Folder(self.root, hidden_paths(hidden, [self.root], self.root))
        except ValueError as error:
            raise DefinitionError(str(error)) from None

    @property
    def tools(self) -> list[Tool]:
        """The five file tools."""
        return [self.read_file, self.list_files, self.search_files, self.edit_file, self.write_file]

    @_shares_files
    @tool(
        effect="read",
        usage="Read a file before you change it. In a long one, search first and read just that part.",
        evaluation="The numbers before the lines are not part of the file.",
    )
    def read_file(
        self, path: str, start: Positive = 1, lines: Positive = 1000, encoding: Encoding = "utf-8"
    ) -> str | File:
        """Read a text file with line numbers, or look at an image.

        Args:
            path: Relative to the workspace.
            start: The first line to show.
            lines: How many to show.
        """
        real = self._folder.locate(path)
        file = File(self._folder.name(real), self._folder.read(real))
        if file.is_image:
            if len(file.data) > MAX_IMAGE_BYTES:
                raise ToolError(f"{path} is over {MAX_IMAGE_BYTES >> 20} MB, too large to show. Make a smaller copy.")
            return file
        every = Document.decode(file.name, file.data, encoding).lines
        if start > len(every):
            return f"[The file has only {len(every)} lines.]" if every else "[The file is empty.]"
        wanted = enumerate(every[start - 1 : start - 1 + lines], start)
        shown, _ = _take_lines(
            (f"{number}\t{search.shortened(line, MAX_LINE_CHARS)}" for number, line in wanted), lines
        )
        if (following := start + len(shown)) <= len(every):
            shown.append(f"[The file has {len(every)} lines. Go on with start={following}.]")
        return "\n".join(shown)

    @_shares_files
    @tool(
        effect="read",
        usage="For finding your way around, or a file by its name. Not for what is in files.",
        evaluation=_if_nothing("Try a wider glob, or the folder above, before you conclude that there is none."),
    )
    def list_files(self, path: str = ".", glob: str = "") -> str:
        """List a folder or, with a glob, the matching files at any depth that git does not ignore.

        Args:
            glob: Such as "*.py" or "tests/*.json".
        """
        top = self._folder.locate(path)
        if glob:
            return _listing(map(self._folder.name, search.files(self._folder, top, glob)), MAX_NAMES)
        return _listing(search.children(self._folder, top), MAX_NAMES)

    @_shares_files
    @tool(
        effect="read",
        usage="For finding where something is defined or used.",
        evaluation=_if_nothing("That proves little: try a shorter pattern, or start it with (?i) to ignore case."),
    )
    def search_files(self, pattern: NotEmpty, path: str = ".", glob: str = "", encoding: Encoding = "utf-8") -> str:
        """Find the lines that match a pattern, in the text files that git does not ignore.

        Args:
            pattern: A regular expression, without look-around or back-references.
            path: A folder or a file.
            glob: Only files like this, such as "*.py".
        """
        top = self._folder.locate(path)
        if os.path.isfile(top):  # A file that was asked for by name is not passed over in silence.
            Document.decode(self._folder.name(top), self._folder.read(top), encoding)
        paths = [top] if os.path.isfile(top) else search.files(self._folder, top, glob or "*")
        return _listing(search.matches(self._folder, paths, pattern, encoding), MAX_MATCHES)

    @_shares_files
    @tool(
        usage="For any change to a file that exists.",
        evaluation="Check that the diff is what you meant. A change is not known to work until it has been tested.",
    )
    def edit_file(
        self, path: str, old: NotEmpty, new: str, replace_all: bool = False, encoding: Encoding = "utf-8"
    ) -> str:
        """Replace a piece of a text file.

        Args:
            old: The exact text to replace, without line numbers. It must occur once, unless replace_all is set.
        """
        real = self._target(path)
        before = self._editable(real, encoding)
        after = before.edited(old, new, replace_all)
        self._folder.write(real, after.encode())
        return unified_diff(before.name, before.text, after.text)

    @_shares_files
    @tool(
        idempotent=True,
        usage="For a new file, or to rewrite one that you have read. To change a part, edit it instead.",
        evaluation="What you wrote is not known to work until it has been tested.",
    )
    def write_file(self, path: str, content: str, encoding: Encoding = "utf-8") -> str:
        """Create a text file with its folders, or replace all of its content."""
        real = self._target(path)
        before, after = self._rewrite(real, content, encoding)
        self._folder.write(real, after.encode())
        return f"{'Replaced' if before else 'Created'} {after.name}: {len(after.lines)} lines."

    @write_file.guard
    @edit_file.guard
    @search_files.guard
    @list_files.guard
    @read_file.guard
    def inside_workspace(self, path: str, ctx: Context) -> None:
        try:
            self._folder.locate(path)
        except ToolError as error:
            ctx.deny(str(error))

    @write_file.guard
    @edit_file.guard
    def runs_unconfined(self, path: str, ctx: Context) -> None:
        try:
            real = self._target(path)
        except ToolError as error:
            ctx.deny(str(error))
        if reason := self._why_dangerous(real):
            ctx.require_approval(f"{self._folder.name(real)} {reason}.")

    def shell(self, **options: Any) -> Tool:
        """The confined shell, as a tool. `options` are those of `sekisho.sandbox.Shell`.

        Where this host cannot keep it from git's hooks and config, every command needs approval. What is
        `hidden` from the shell is hidden from this workspace's file tools too.
        """
        more = options.pop("hidden", ())
        hidden = [*self._folder.hidden, *([more] if isinstance(more, str | os.PathLike) else more)]
        engine = Shell(workspace=self.root, hidden=hidden, **{"timeout": 120, **options})
        self._folder = Folder(self.root, [path for path in engine._policy.hidden if self.root in path.parents])
        shell = engine.as_tool(
            usage="For tests, builds and git. Use the file tools to read and change files. "
            f"It has no terminal{'' if options.get('network') else ' and no network'}.",
            evaluation="Read the output: a command can succeed without doing what you meant.",
        )

        @shell.guard
        def git_unprotected(ctx: Context) -> None:
            for guard in engine.guards():
                if guard.name == "git" and not guard.in_force:
                    ctx.require_approval(guard.detail)

        return shell

    def diff(self, call: Call) -> str:
        """The unified diff that a call of `edit_file` or `write_file` would make now; "" for any other call.

        Raises `ToolError` where the call itself would.
        """
        args, encoding = call.args, call.args.get("encoding", "utf-8")
        before: Document | None
        if call.name == self.edit_file.name:
            before = self._editable(self._target(args["path"]), encoding)
            after = before.edited(args["old"], args["new"], args.get("replace_all", False))
        elif call.name == self.write_file.name:
            before, after = self._rewrite(self._target(args["path"]), args["content"], encoding)
        else:
            return ""
        return unified_diff(after.name, before.text if before else None, after.text)

    def _target(self, path: str) -> Path:
        """The real path to write. A link to a dangerous path is refused, as it could be changed after an approval."""
        real = self._folder.locate(path)
        if path.endswith(("/", os.sep)):
            raise ToolError(f"{path} names a folder. Name a file, and its folders are made with it.")
        if real != Path(os.path.normpath(self.root / path)) and (reason := self._why_dangerous(real)):
            raise ToolError(f"{path} is a link to {self._folder.name(real)}, which {reason}. Use that name.")
        return real

    def _why_dangerous(self, real: Path) -> str:
        if git.controls(self.root, real):
            return "can make git run commands outside the sandbox"
        own = (Path(sys.prefix, part).resolve() for part in PYTHON_PARTS)
        if any(real.is_relative_to(path) for path in (*own, *map(Path, layout.host_python_files().values()))):
            return "belongs to the Python that runs this agent, outside the sandbox"
        return ""

    def _editable(self, real: Path, encoding: str) -> Document:
        data = self._folder.read(real)
        document = Document.decode(self._folder.name(real), data, encoding)
        if document.encode() != data:
            raise ToolError(f"Saving {document.name} as {encoding} would change other bytes too, so it is left alone.")
        return document

    def _rewrite(self, real: Path, content: str, encoding: str) -> tuple[Document | None, Document]:
        name = self._folder.name(real)
        if not os.path.lexists(real):
            return None, Document(name, content, encoding)
        try:
            before = Document.decode(name, self._folder.read(real), encoding)
        except BinaryError:
            raise ToolError(f"{name} is binary, so it is not replaced with text. Choose another name.") from None
        return before, before.rewritten(content)


def _take_lines(lines: Iterable[str], limit: int) -> tuple[list[str], bool]:
    """As many lines as one result can take, and whether there were more."""
    taken: list[str] = []
    room = MAX_RESULT_CHARS
    for line in lines:
        room -= len(line) + 1
        if room < 0 or len(taken) == limit:
            return taken, True
        taken.append(line)
    return taken, False


def _listing(lines: Iterable[str], limit: int) -> str:
    shown, more = _take_lines(lines, limit)
    if more:
        shown.append(f"[There are more than these {len(shown)}. Narrow it down with path or glob.]")
    return "\n".join(shown) or NOTHING
