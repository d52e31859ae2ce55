"""Run a program in a sandbox, with no model. It reaches nothing on this machine but what is granted here."""

import argparse
import os
import sys
from pathlib import Path

import msgspec

from sekisho.cli import attachments, grants, options, outputs
from sekisho.cli.failure import Exit, UsageError, as_usage_error
from sekisho.cli.screen import Screen
from sekisho.cli.text import as_json, as_text
from sekisho.sandbox import Engine, Execution, JavaScript, Python, Shell
from sekisho.transcript import Printed

ENGINES = {"python": Python, "javascript": JavaScript, "shell": Shell}
SUFFIXES = {".js": "javascript", ".mjs": "javascript", ".sh": "shell", ".bash": "shell"}
MAX_PROGRAM_BYTES = 16 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("program", nargs="?", metavar="PROGRAM", help="a file (default: standard input)")
    source.add_argument("-c", "--code", help="the program itself")
    parser.add_argument("-l", "--language", choices=ENGINES, help="(default: by the file's suffix, else python)")
    options.add_file(parser)
    parser.add_argument("--inputs", type=options.json_object, metavar="JSON", help="variables for the program")
    options.add_out(parser)
    options.add_json(parser)
    options.add_grants(parser).add_argument(
        "--workspace", metavar="DIR", help="work in this folder, not a temporary one"
    )


def main(args: argparse.Namespace) -> int:
    engine, files = _engine(args), attachments.read(args.file)
    out, errors = Screen(sys.stdout), Screen(sys.stderr)

    def show(printed: Printed) -> None:
        (out if printed.stream == "stdout" else errors).write(printed.text)

    with as_usage_error(ValueError):  # An input that cannot be a variable.
        execution = engine.execute(_source(args), args.inputs, files=files, on_output=None if args.json else show)
    if not args.json:
        _show_ending(execution, out, errors)
    saved = [] if args.workspace else outputs.save(execution.files, args.out, errors)
    if args.json:
        names = [Path(args.workspace, file.name) for file in execution.files] if args.workspace else saved
        print(as_json(msgspec.structs.asdict(execution) | {"files": [str(name) for name in names]}, indent=2))
    return {"ok": Exit.DONE, "error": Exit.ERROR}.get(execution.status, Exit.EXHAUSTED)


def _engine(args: argparse.Namespace) -> Engine:
    language = args.language or SUFFIXES.get(Path(args.program or "").suffix.lower(), "python")
    if args.workspace and args.file:
        raise UsageError("--file would overwrite what is in --workspace. Put the file there yourself.")
    if language == "javascript" and (args.python or args.packages):
        raise UsageError("--python and --package are for Python and the shell. Leave them out.")
    given = grants.from_flags(args)
    if language == "shell" and args.workspace and os.path.isdir(args.workspace):
        given, _ = grants.with_toolchain(given, Path(args.workspace).resolve())
    with as_usage_error(ValueError):
        engine: Engine = ENGINES[language](workspace=args.workspace, **grants.engine_options(given))
    return engine


def _source(args: argparse.Namespace) -> str:
    if args.code is not None:
        return str(args.code)
    if args.program is None and sys.stdin.isatty():
        raise UsageError("Give a program: as a file, with -c, or on standard input.")
    from_stdin = args.program in (None, "-")
    data = (
        options.read_stdin(MAX_PROGRAM_BYTES) if from_stdin else attachments.read_bytes(args.program, MAX_PROGRAM_BYTES)
    )
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"The program is not UTF-8, from byte {error.start:,}. Save it as UTF-8.") from None


def _show_ending(execution: Execution, out: Screen, errors: Screen) -> None:
    if execution.value is not None:
        out.line("\n" if execution.stdout[-1:] not in "\n" else "", as_text(execution.value))
    if execution.error:
        errors.line((execution.error.rstrip(), "red"))
    for note in execution.notes:
        errors.line((note, "yellow"))
