"""Review a source tree against a checklist in two ways, to compare what each finds and what it costs.

    python examples/review.py src
    python examples/review.py src --way explore --glob "*.js" --checklist checks.toml

With `--way loop`, code decides what is read. Each check has its own agent, which is run on every file, so nothing is
skipped and the cost grows with the tree. With `--way explore`, one agent decides what to read. It can follow a name
across files, but it can also miss a file. Either way, code verifies that a finding quotes the line that it names.
Whether that line is really at fault is the model's opinion.

The model is the one that SEKISHO_MODEL names, or else the embedded one.
"""

import argparse
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from sekisho import Agent, Budget, Context, Harness, Result, SekishoError, Usage
from sekisho.models import Model, resolve
from sekisho.toolkit import Workspace
from sekisho.transcript import Entry, Reply

CHECKLIST = {
    "secrets": "Passwords, tokens or keys written into the code.",
    "injection": "Outside text joined into SQL, a shell command or HTML.",
    "swallowed-errors": "Errors that are caught, and then neither handled nor reported.",
}
TOKENS = 500_000


class Finding(BaseModel, frozen=True):
    check: str = Field(description="The name of the check.")
    file: str = Field(description="The path, from the top of the tree.")
    line: int = Field(ge=1)
    quote: str = Field(pattern=r"\S", description="That whole line, without its number.")
    problem: str = Field(description="What is wrong, in a sentence.")


@dataclass
class Review:
    """`gaps` says what was not reviewed and why, so that a failure is not taken for clean code."""

    findings: list[Finding] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    def meter(self, run_id: str, entry: Entry) -> None:
        """Add up usage. An observer does this, since a run that ends in an error has no `result.usage`."""
        if isinstance(entry, Reply):
            self.usage += entry.usage

    def take(self, task: str, outcome: Result[list[Finding]] | Exception) -> None:
        if isinstance(outcome, Exception):
            self.gaps.append(f"{task}: {outcome}")
        elif outcome.status != "done":
            self.gaps.append(f"{task}: {outcome.reason}")
        else:
            self.findings += dict.fromkeys(outcome.output)


class Tree:
    """The files under review. Hidden ones and links are left out."""

    def __init__(self, root: str | Path, glob: str = "*.py") -> None:
        self.workspace, self.glob = Workspace(root), glob
        root = self.workspace.root
        found = (path.relative_to(root) for path in root.rglob(glob) if path.is_file() and path == path.resolve())
        self.files = sorted(path.as_posix() for path in found if not any(part[0] == "." for part in path.parts))
        if not self.files:
            raise SekishoError(f"No file in {root} matches {glob}. Name another folder or glob.")

    def lines(self, file: str) -> list[str]:
        """Split at newlines only, so that line numbers match the read tools'. `splitlines` splits at more."""
        try:
            return (self.workspace.root / file).read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        except UnicodeDecodeError:
            raise SekishoError(f"{file} is not UTF-8. Save it as that to have it reviewed.") from None


class Verified(Harness):
    """Sends an answer back unless each finding is for a check that was asked, and quotes the line that it names."""

    def __init__(self, tree: Tree, checklist: Mapping[str, str]) -> None:
        self.tree, self.checklist = tree, checklist

    def before_finish(self, findings: list[Finding], ctx: Context) -> None:
        files = [ctx.state["file"]] if "file" in ctx.state else self.tree.files
        if faults := [f"{each.file}:{each.line}: {fault}" for each in findings if (fault := self._fault(each, files))]:
            ctx.deny("\n".join(["Correct or drop these findings, and give the whole list again.", *faults]))

    def _fault(self, finding: Finding, files: list[str]) -> str | None:
        if finding.check not in self.checklist:
            return f"The check must be one of: {', '.join(self.checklist)}."
        if finding.file not in files:
            return "That is not a file that you were asked to review."
        try:
            lines = self.tree.lines(finding.file)
        except (SekishoError, OSError) as error:
            return str(error)
        places = [number for number, line in enumerate(lines, 1) if line.split() == finding.quote.split()]
        if finding.line in places:
            return None
        # Do not say what the named line contains. The model would copy that as its quote and keep its false claim.
        return f"The quote is on line {places[0]}." if places else "No line of the file reads like the quote."


class OneFile(Harness):
    """Replaces the prompt, a file's name, with that file's numbered lines, and notes the name for `Verified`."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def before_prompt(self, prompt: str, ctx: Context) -> str:
        ctx.state["file"] = prompt
        try:
            lines = self.tree.lines(prompt)
        except (SekishoError, OSError) as error:
            ctx.terminate(str(error))
        return "\n".join([f"File: {prompt}", *(f"{number}\t{line}" for number, line in enumerate(lines, 1))])


def loop(model: str | Model, tree: Tree, checklist: Mapping[str, str] = CHECKLIST, tokens: int = TOKENS) -> Review:
    review = Review()
    for name, concern in checklist.items():
        specialist = Agent(
            model,
            instructions=f"You review a file for one check and nothing else. It may well pass.\n{name}: {concern}",
            harness=[OneFile(tree), Verified(tree, {name: concern})],
            observers=[review.meter],
            name=name,
        )
        left = Budget(steps=None, tokens=max(tokens - review.usage.total_tokens, 0))
        outcomes = specialist.map(tree.files, output=list[Finding], concurrency=4, budget=left)
        for file, outcome in zip(tree.files, outcomes, strict=True):
            review.take(f"{file}, {name}", outcome)
    return review


def explore(model: str | Model, tree: Tree, checklist: Mapping[str, str] = CHECKLIST, tokens: int = TOKENS) -> Review:
    review = Review()
    explorer = Agent(
        model,
        instructions="You review source code. Report only what you have read. The code may well pass.",
        tools=[tool for tool in tree.workspace.tools if tool.effect == "read"],
        harness=[Verified(tree, checklist)],
        budget=Budget(tokens=tokens),
        observers=[review.meter],
        name="explorer",
    )
    checks = "\n".join(f"{name}: {concern}" for name, concern in checklist.items())
    # `map` returns an error where `run` would raise it, so both ways can report failures alike.
    (outcome,) = explorer.map([f"Review the {tree.glob} files for these checks.\n{checks}"], output=list[Finding])
    review.take("the tree", outcome)
    return review


WAYS = {"loop": loop, "explore": explore}


def report(way: str, review: Review) -> Iterator[str]:
    for each in sorted(review.findings, key=lambda each: (each.file, each.line)):
        yield f"{each.file}:{each.line}: {each.problem} [{each.check}]"
    yield from (f"Not reviewed: {gap}" for gap in review.gaps)
    usage = review.usage
    price = "price unknown" if usage.usd is None else f"${usage.usd:.4f}"
    yield f"{way}: {len(review.findings)} findings, {usage.requests} requests, {usage.total_tokens:,} tokens, {price}"


def read_checklist(path: Path) -> dict[str, str]:
    try:
        checklist = TypeAdapter(dict[str, str]).validate_python(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise SekishoError(f'{path} must be UTF-8 lines of name = "what to look for": {error}') from None
    if not checklist:
        raise SekishoError(f'{path} has no checks. Add lines of name = "what to look for".')
    return checklist


def main() -> int:
    parser = argparse.ArgumentParser(description="Review a source tree. The exit code is 1 if the review has gaps.")
    parser.add_argument("root")
    parser.add_argument("--glob", default="*.py")
    parser.add_argument("--way", choices=WAYS, help="left out, both")
    parser.add_argument("--checklist", type=Path, help='a TOML file of name = "what to look for"')
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the most that each way may spend")
    options = parser.parse_args()
    complete = True
    try:
        tree = Tree(options.root, options.glob)
        checklist = read_checklist(options.checklist) if options.checklist else CHECKLIST
        model = resolve(os.environ.get("SEKISHO_MODEL") or "local")
        for way in [options.way] if options.way else WAYS:
            review = WAYS[way](model, tree, checklist, options.tokens)
            complete &= not review.gaps
            for line in report(way, review):  # Blank out any terminal escape codes that a model wrote.
                print("".join(each if each.isprintable() else " " for each in line))
    except SekishoError as error:
        parser.error(str(error))
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
