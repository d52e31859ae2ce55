"""From a script that breaks the invariant to a short one that still does.

Hypothesis shrinks the choices behind a value. Here a choice is made among earlier results, so with one call fewer the
same choices would mean other calls. The script is therefore cut as it is written.
"""

import itertools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from sekisho.answers import Answer, Approve, Reject
from sekisho.testing.fuzzing.script import Move, calls_in
from sekisho.testing.fuzzing.values import is_number
from sekisho.transcript import Call, Reply

Script = list[Move]
ANSWERS = (Approve, Reject, Answer)
MAX_TRIES = 500
ROUND_NUMBERS = [digit * 10**power for power in range(10) for digit in (1, 2, 5)]


async def shrink(script: Script, failing: Callable[[Script], Awaitable[Script | None]]) -> None:
    """Shrinks in place, so that what was gained is kept if the time runs out.

    `failing` plays a script. If that breaks the invariant, it gives the moves that were used.
    """
    tried, before = set[str](), None
    while script != before:
        before = list(script)
        for cuts in (_without_steps, _with_smaller_batches, _with_calls_merged, _with_simpler_values):
            position = 0
            while (candidate := next(itertools.islice(cuts(script), position, None), None)) and len(tried) < MAX_TRIES:
                is_new = repr(candidate) not in tried
                tried.add(repr(candidate))
                if is_new and (played := await failing(candidate)):
                    script[:] = played
                else:
                    position += 1
            if len(script) < len(before) and cuts is not _without_steps:
                break  # Values are simplified last, since a smaller amount may make another call necessary.


def _without_steps(script: Script) -> Iterator[Script]:
    """Answers are taken in order, so a step is a move together with the answers that follow it."""
    starts = [n for n, move in enumerate(script) if n and not isinstance(move, ANSWERS)]
    bounds = [*starts, len(script)]
    for length in (16, 8, 4, 2, 1):
        for first in range(0, len(starts) if length < 2 * len(starts) else 0, length):
            yield script[: bounds[first]] + script[bounds[min(first + length, len(starts))] :]
    yield from (script[:n] + script[n + 1 :] for n in range(1, len(script)) if n not in starts)
    if script[1:] and isinstance(script[1], str):
        yield script[1:]


def _with_smaller_batches(script: Script) -> Iterator[Script]:
    for index, batch in enumerate(script):
        if isinstance(batch, list):
            for fewer in _one_fewer(batch):
                yield from _in_place_of(script, index, index, fewer if len(fewer) > 1 else fewer[0])
            yield [*script[:index], *batch, *script[index + 1 :]]


def _with_calls_merged(script: Script) -> Iterator[Script]:
    """Two calls as one with the sum of their amounts, for a total that was reached in many small steps."""
    calls = [(n, move) for n, move in enumerate(script) if isinstance(move, Call)]
    for (first, one), (second, other) in itertools.pairwise(calls):
        amounts = [key for key, value in one.args.items() if is_number(value) and is_number(other.args.get(key))]
        for key in amounts if one.name == other.name else ():
            yield from _in_place_of(script, first, second, other.with_args(**{key: one.args[key] + other.args[key]}))


def _in_place_of(script: Script, first: int, last: int, move: Move) -> Iterator[Script]:
    """The script with one move for those from `first` to `last`. One of the next answers may then be left over."""
    before, after = script[:first], script[last + 1 :]
    yield [*before, move, *after]
    for n, _ in enumerate(itertools.takewhile(lambda each: isinstance(each, ANSWERS), after)):
        yield [*before, move, *after[:n], *after[n + 1 :]]


def _with_simpler_values(script: Script) -> Iterator[Script]:
    for index, move in enumerate(script):
        yield from ([*script[:index], simpler, *script[index + 1 :]] for simpler in _simpler_moves(move))


def _simpler_moves(move: Move) -> Iterator[Move]:
    if isinstance(move, Answer):
        yield from map(Answer, _simpler(move.value))
    elif not isinstance(move, Reply):
        calls = calls_in(move)
        for index, call in enumerate(calls):
            for args in _simpler(call.args):
                simpler = call.replace(args=args)
                yield simpler if isinstance(move, Call) else [*calls[:index], simpler, *calls[index + 1 :]]


def _simpler(value: Any) -> Iterator[Any]:
    """Numbers become round ones, which are easier to read than the exact edge, and take fewer tries."""
    if isinstance(value, dict):
        yield from map(dict, _one_fewer(list(value.items())))
        yield from (value | {key: each} for key, item in value.items() for each in _simpler(item))
    elif isinstance(value, list):
        yield from _one_fewer(value)
        yield from ([*value[:n], each, *value[n + 1 :]] for n, item in enumerate(value) for each in _simpler(item))
    elif isinstance(value, str) and not (value.isascii() and value.isprintable()):
        yield "a"
    elif is_number(value) and value:
        below = [each if value > 0 else -each for each in ROUND_NUMBERS if each < abs(value)]
        yield from dict.fromkeys([0, *below[:1], *below[-4:-3], *below[-1:]])


def _one_fewer(items: Sequence[Any]) -> Iterator[list[Any]]:
    return ([*items[:n], *items[n + 1 :]] for n in range(len(items)))
