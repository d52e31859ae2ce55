"""Check what works on this machine: each sandbox's guards, the model, the journal and the extras.

No model is contacted. The exit code is 1 if the Python sandbox, the model or the journal cannot be used.
"""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from sekisho import SekishoError
from sekisho.cli import config, options, places, provider_keys
from sekisho.cli.agent_spec import journal_at, model_named
from sekisho.cli.failure import Exit, explain
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json
from sekisho.models import Local
from sekisho.sandbox import Engine, Guard, JavaScript, Python, Shell

EXTRAS = {
    "local": ("mistralrs", "the embedded model"),
    "data": ("pandas", "pandas, charts and workbooks in the sandbox"),
    "js": ("deno", "the JavaScript sandbox"),
    "portable": ("eryx", "a Python sandbox without Landlock, on Python 3.12 or later"),
    "postgres": ("psycopg", "a journal in PostgreSQL"),
    "temporal": ("temporalio", "workers on Temporal"),
    "serve": ("starlette", "serving over HTTP"),
    "otel": ("opentelemetry", "traces"),
    "mcp": ("mcp", "tools from MCP servers"),
    "fuzz": ("hypothesis_jsonschema", "the fuzzer"),
    "azure": ("azure", "signing in to Azure"),
}
ESSENTIAL = {("python", "runs"), ("setup", "model"), ("setup", "journal")}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_journal(parser)
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    report = {
        "python": list(_sandbox(Python(), "print(6 * 7)")),
        "javascript": list(_sandbox(JavaScript(), "console.log(6 * 7)")),
        "shell": list(_sandbox(Shell(), "echo $((6 * 7))")) + _workspace_guards(),
        "setup": [
            _model(args.model or config.load(Path.cwd()).default_model),
            _journal(args.journal),
        ],
        "extras": [_extra(name, *about) for name, about in EXTRAS.items()],
    }
    if args.json:
        print(as_json({part: list(map(msgspec.structs.asdict, checks)) for part, checks in report.items()}, indent=2))
    else:
        _show(report, Screen(sys.stdout))
    passed = {(part, check.name) for part, checks in report.items() for check in checks if check.in_force}
    return Exit.DONE if passed >= ESSENTIAL else Exit.ERROR


def _sandbox(engine: Engine, program: str) -> Iterator[Guard]:
    yield from (guards := engine.guards())
    if guards[0].in_force:
        try:
            execution = engine.execute(program)
            problem = "" if execution.stdout == "42\n" else execution.error or "It printed something else."
        except SekishoError as error:
            problem = str(error)
        yield Guard("runs", not problem, problem or "a test program gave the right answer")


def _workspace_guards() -> list[Guard]:
    """Those that only a sandbox with a folder of the user's has, as in `sekisho code`."""
    usual = {guard.name for guard in Shell().guards()}
    with tempfile.TemporaryDirectory() as folder:
        return [guard for guard in Shell(workspace=folder).guards() if guard.name not in usual]


def _model(name: str) -> Guard:
    try:
        model = model_named(name)
    except SekishoError as error:
        return Guard("model", False, name, explain(error))
    if isinstance(model, Local):
        if not importlib.util.find_spec("mistralrs"):
            return Guard(
                "model", False, f"{name} has no engine", f"Set SEKISHO_MODEL, or install it. {_install('local')}"
            )
        return Guard("model", True, f"{model.name}, {'ready' if model.context_window else 'fetched at its first use'}")
    if variables := provider_keys.missing_for(name):
        return Guard("model", False, f"{name}, with no key", f"Set {' or '.join(variables)}.")
    return Guard("model", True, f"{name}, not contacted")


def _journal(location: str | None) -> Guard:
    try:
        (journal := journal_at(location or places.default_journal())).runs(limit=1)
    except SekishoError as error:
        return Guard("journal", False, str(error), "Choose another with --journal or SEKISHO_JOURNAL.")
    return Guard("journal", True, repr(journal).strip("<>").removeprefix("Journal in "))


def _extra(name: str, module: str, purpose: str) -> Guard:
    present = importlib.util.find_spec(module) is not None
    return Guard(name, present, purpose, "" if present else _install(name))


def _install(extra: str) -> str:
    return f"In your clone of Sekisho, run: pip install '.[{extra}]'"


def _show(report: dict[str, list[Guard]], screen: Screen) -> None:
    width = max(len(check.name) for checks in report.values() for check in checks)
    for part, checks in report.items():
        screen.line((part, "bold"))
        for check in checks:
            mark = ("yes", "green") if check.in_force else ("no ", "yellow")
            screen.line("  ", mark, f"  {check.name:{width}}  ", (check.detail, "dim"))
            if check.remedy and not check.in_force:
                screen.line(" " * (width + 9), check.remedy)
