"""Which shell commands begin with given words.

Only a small part of bash is understood: plain and quoted words, joined by ; && || | or a new line. A command with
anything else, such as a substitution, a variable or a redirection to a file, matches no prefix.
"""

import itertools
import re
import shlex
from collections.abc import Iterable

Words = tuple[str, ...]

_TOKEN = re.compile(
    r"""[ \t]* (?: (?P<joint> && | \|\| | [;|\n] )
    | (?: [12]?>&[12] | [12]?>[ ]?/dev/null ) (?= [ \t\n;|&] | \Z )
    | (?P<word> (?: [\w@%+=:,./*?~^\[\]-] | '[^']*' | "[^"$`\\!]*" )++ ) (?! [<>] ) )""",
    re.VERBOSE,
)
_SEPARATORS = {";", "&", "|", "\n"}
_BARE_WORD = re.compile(r"""[;&|\n] | [^\s;&|()<>`'"]+""", re.VERBOSE)
_ARGUMENT = re.compile(r"""[;&|\n] | (?: "[^"]*" | '[^']*' | `[^`]*` | \$\([^()]*\) | [^\s;&|()<>`'"] )+""", re.VERBOSE)
_PROGRAM = re.compile(r"[\w./+-]+")
_SUBCOMMAND = re.compile(r"[a-z][a-z0-9:_-]*")
_INTERPRETER = re.compile(r"(.*/)?(python[\d.]*|node|deno|bun|ruby|perl|(ba|z|da)?sh)")
# Their arguments decide what they do, so allowing the name would allow anything.
_OPEN_ENDED = re.compile(
    r"(.*/)?(rm|mv|cp|dd|ln|tee|chmod|find|sed|awk|env|xargs|eval|exec|source|\.|sudo|time|timeout|nice|nohup|command"
    r"|builtin|export|alias|trap|if|then|else|for|while|until|do)"
)
_NEEDS_MORE = re.compile(r"git|npx|uvx|(npm|pnpm|yarn|uv|poetry|cargo|go)( run| exec)?")


def simple_commands(command: str) -> list[Words] | None:
    """The words of each command in a list or pipeline, or None if it is anything more than that."""
    commands: list[list[str]] = [[]]
    position, command = 0, command.strip(" \t\n")
    while position < len(command):
        if not (token := _TOKEN.match(command, position)):
            return None
        if token["joint"]:
            commands.append([])
        elif token["word"]:
            if not (commands[-1] or _PROGRAM.fullmatch(token["word"])):
                return None
            commands[-1] += shlex.split(token["word"])
        position = token.end()
    return [tuple(words) for words in commands if words] or None


def is_covered(command: str, prefixes: Iterable[Words]) -> bool:
    return still_needed(command, prefixes) == []


def still_needed(command: str, prefixes: Iterable[Words]) -> list[Words] | None:
    """The further prefixes that would cover a command, or None if there are none that could sensibly be allowed."""
    if not (commands := simple_commands(command)):
        return None
    known = list(prefixes)
    needed = [_prefix(words) for words in commands if not any(words[: len(each)] == each for each in known)]
    return list(dict.fromkeys(needed)) if all(needed) else None


def mentions(command: str, words: Words) -> bool:
    """Whether a command has these words in turn anywhere, even if the rest of it is not understood.

    It is read twice. A quoted string may be one argument, as in `git -C "a b" push`, or a command, as after `bash -c`.
    """
    command = command.replace("\\\n", " ")
    readings = (_ARGUMENT.findall(command), _BARE_WORD.findall(command))
    return any(_has_in_turn([each.strip("'\"") for each in found], words) for found in readings)


def _has_in_turn(found: list[str], words: Words) -> bool:
    """Options and their values may stand between the words. A word that is an option may come after any arguments."""
    matched: set[int] = set()  # How many of the words each partial match has so far.
    for previous, word in itertools.pairwise(["", *found]):
        longer = {count + 1 for count in matched if word == words[count]}
        if words[0] in (word, word.rpartition("/")[2]):
            longer.add(1)
        if len(words) in longer:
            return True
        may_be_skipped = word.startswith("-") or previous.startswith("-")
        unbroken = {count for count in matched if may_be_skipped or words[count].startswith("-")}
        matched = set() if word in _SEPARATORS else longer | unbroken
    return False


def _prefix(words: Words) -> Words:
    """Such as `pytest`, `git commit`, `npm run build` or `python -m pytest`."""
    if _OPEN_ENDED.fullmatch(words[0]):
        return ()
    if _INTERPRETER.fullmatch(words[0]):
        if words[1:2] == ("-m",):
            return words[:3] if words[2:] else ()
        return words[:2] if words[1:] and not words[1].startswith("-") else ()
    length = 1
    while _NEEDS_MORE.fullmatch(" ".join(words[:length])):
        if not (words[length:] and _SUBCOMMAND.fullmatch(words[length])):
            return ()
        if _INTERPRETER.fullmatch(words[length]) or _OPEN_ENDED.fullmatch(words[length]):
            return words[:length] + rest if (rest := _prefix(words[length:])) else ()
        length += 1
    return words[:length]
