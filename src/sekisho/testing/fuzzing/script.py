"""A script: what the user, the model and the people say in one attempt, and where the process dies."""

import keyword
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeGuard, get_args

from sekisho.answers import Answer, AnyAnswer, Approve, Reject
from sekisho.errors import DefinitionError
from sekisho.models.base import Request
from sekisho.text import clip
from sekisho.transcript import Call, Pending, Reply

Moment = Literal["started", "ran", "saved"]
DONE = Reply("Done.")
WIDTH = 120


@dataclass(frozen=True)
class Crash:
    """In a fuzzer's script: the process dies in the next call of `tool`, and a new one resumes the run.

    It dies when the call has "started" and its function has not, when the function "ran" and its result is not saved,
    or when the result is "saved". With no tool, the process is replaced before the next prompt or answer.
    """

    tool: str = ""
    when: Moment = "ran"

    def __post_init__(self) -> None:
        if self.when not in get_args(Moment):
            raise DefinitionError(f'Crash: when must be "started", "ran" or "saved", not {self.when!r}.')


Move = str | Call | Sequence[Call] | Reply | Approve | Reject | Answer | Crash


class Moves(Protocol):
    """Where an attempt gets its moves."""

    crashes: list[Crash]  # Those that are due. The attempt removes each when it strikes.

    def prompt(self) -> str | None:
        """The next prompt, or None at the end."""

    def reply(self, request: Request) -> Reply: ...

    def answer(self, pending: Pending) -> AnyAnswer: ...


class Scripted:
    """Plays a script. The agent may have been fixed since, so a move for which no occasion comes is passed over."""

    def __init__(self, script: Sequence[Move]) -> None:
        self.crashes: list[Crash] = []
        self.played: list[Move] = []  # The moves that were used, in the order in which they were.
        self._rest = list(script)

    def prompt(self) -> str | None:
        index = next((n for n, move in enumerate(self._rest) if isinstance(move, str)), None)
        if index is None:
            return None
        *passed, prompt = self._rest[: index + 1]
        del self._rest[: index + 1]
        self._play([Crash() for move in passed if move == Crash()], prompt)
        return str(prompt)

    def reply(self, request: Request) -> Reply:
        offered = {tool.name for tool in request.tools}
        for index, move in self._this_turn():
            if isinstance(move, Reply) or any(call.name in offered for call in calls_in(move)):
                self._take(index)
                return move if isinstance(move, Reply) else Reply(calls=calls_in(move))
        return DONE

    def answer(self, pending: Pending) -> AnyAnswer:
        yes = Answer if pending.kind == "input" else Approve
        for index, move in self._this_turn():
            if isinstance(move, Approve | Answer | Reject) and isinstance(move, yes | Reject):
                self._take(index)
                return move
        return Reject()

    def _this_turn(self) -> Iterator[tuple[int, Move]]:
        for index, move in enumerate(self._rest):
            if isinstance(move, str):
                return
            yield index, move

    def _take(self, index: int) -> None:
        passed = self._rest[:index]
        self._play([move for move in passed if isinstance(move, Crash)], self._rest[index])
        self._rest[: index + 1] = [move for move in passed if not isinstance(move, Crash)]

    def _play(self, crashes: Sequence[Crash], move: Move) -> None:
        self.crashes += crashes
        self.played += [*crashes, move]


def calls_in(move: Move) -> tuple[Call, ...]:
    if isinstance(move, Reply):
        return move.calls
    return (move,) if isinstance(move, Call) else tuple(move) if _is_batch(move) else ()


def _is_batch(move: object) -> TypeGuard[Sequence[Call]]:
    return isinstance(move, list | tuple) and all(isinstance(each, Call) for each in move)


def checked(script: Iterable[Move]) -> list[Move]:
    moves = list(script) if isinstance(script, list | tuple) else []
    if not (moves and isinstance(moves[0], str)):
        raise DefinitionError('A script is a list that begins with a prompt, such as ["Hello.", call("refund")].')
    for move in moves:
        if not (isinstance(move, str | Call | Reply | Approve | Reject | Answer | Crash) or _is_batch(move)):
            raise DefinitionError(
                f"{clip(repr(move), 200)} is no move of a script. A move is a prompt, a call(...), a list of calls, "
                "a Reply, Approve(), Reject(), Answer(value) or Crash(...)."
            )
    return moves


def as_test(script: Sequence[Move], module: str, name: str, unchecked: Sequence[str]) -> str:
    """A test for pytest. Where the fuzzer is in no `module`, the test takes it as a fixture."""
    used = {"call" if calls_in(move) else type(move).__name__ for move in script}
    homes = {
        "sekisho": ("Answer", "Approve", "Reject"),
        "sekisho.testing": ("Crash", "call"),
        "sekisho.transcript": ("Reply",),
    }
    wanted = {home: [each for each in names if each in used] for home, names in homes.items()}
    imports = [f"from {home} import {', '.join(names)}" for home, names in wanted.items() if names]
    if module and all(part.isidentifier() for part in module.split(".")):
        imports += ["", f"from {module} import {name}"]
    elif module:  # A file such as my-shop.py.
        imports = ["import importlib", "", *imports, "", f"{name} = importlib.import_module({_literal(module)}).{name}"]
    option = f", unchecked={_literal(list(unchecked))}" if unchecked else ""
    return "\n".join(
        [
            *imports,
            "",
            "",
            f"def test_the_invariant_holds({'' if module else name}):",
            "    script = [",
            *(f"        {source_of(move, 8)}," for move in script),
            "    ]",
            f"    {name}.play(script, run_tools=True{option})",
            "",
        ]
    )


def source_of(move: Move, indent: int = 0) -> str:
    match move:
        case Call(name=name, args=args):
            return _enclosed("call(", [_literal(name), *_keywords(args)], ")", indent)
        case Reply(text=text):
            return f"Reply({_literal(text)})"
        case Answer(value=value):
            return f"Answer({_literal(value)})"
        case Crash(tool=tool, when=when):
            return f"Crash({_literal(tool)}, when={_literal(when)})" if tool else "Crash()"
        case Approve() | Reject():
            return f"{type(move).__name__}()"
        case str():
            return _literal(move)
    return _enclosed("[", [source_of(call, indent + 4) for call in move], "]", indent)


def _keywords(args: dict[str, Any]) -> list[str]:
    if all(key.isascii() and key.isidentifier() and not keyword.iskeyword(key) for key in args):
        return [f"{key}={_literal(value)}" for key, value in args.items()]
    return [f"**{_literal(args)}"]


def _enclosed(opening: str, parts: Sequence[str], closing: str, indent: int) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if indent + len(line) < WIDTH and "\n" not in line:
        return line
    margin = "\n" + " " * indent
    return f"{opening}{''.join(f'{margin}    {part},' for part in parts)}{margin}{closing}"


def _literal(value: Any) -> str:
    """JSON data as Python source. `repr` spells out whatever could act on a terminal."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_literal(key)}: {_literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'"{repr(value)[1:-1]}"' if isinstance(value, str) and '"' not in value else repr(value)
