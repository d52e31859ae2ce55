"""Print a script that completes this program's commands and options in a shell."""

import argparse
import contextlib
import re

from sekisho import SekishoError
from sekisho.cli import COMMANDS, parser_of
from sekisho.cli.failure import Exit

SCRIPT = """\
_sekisho() {{
  local typed=${{COMP_WORDS[COMP_CWORD]}} words=
  if [ "$COMP_CWORD" = 1 ]; then
    words="{commands} --help --version"
  elif [[ $typed == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{cases}
    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$typed"))
}}
complete -o default -F _sekisho sekisho"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh"])


def main(args: argparse.Namespace) -> int:
    cases = []
    for command in COMMANDS:
        with contextlib.suppress(ImportError, SekishoError):  # Its extra is not installed.
            flags = re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[a-z-]+)", parser_of(command).format_help())
            cases.append(f'      {command}) words="{" ".join(flags)}" ;;')
    if args.shell == "zsh":
        print("autoload -U +X bashcompinit && bashcompinit")
    print(SCRIPT.format(commands=" ".join(COMMANDS), cases="\n".join(cases)))
    return Exit.DONE
