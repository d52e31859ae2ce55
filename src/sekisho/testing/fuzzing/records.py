"""Giving each record of the fakes its turn. Chance alone keeps to the ones that it met first."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sekisho.testing.fuzzing.drawing import Shape
from sekisho.testing.fuzzing.values import Values, data_of
from sekisho.transcript import Call

MAX_TEXTS = 2_000
CHANCES = 2  # For an id that has never worked.


class Records:
    """The ids that were seen before any write, and so are there in every attempt."""

    def __init__(self, rng: random.Random) -> None:
        self.details: dict[str, Values] = {}  # By id, what a read of it gave.
        self._rng, self._seen = rng, Values()
        self._texts: set[tuple[str, str]] = set()
        self._given: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # By tool and parameter.
        self._worked: set[tuple[str, str]] = set()  # A parameter and its text, in a call of any tool.

    def read(self, name: str, text: str, args: Mapping[str, Any]) -> None:
        if (name, text) not in self._texts and len(self._texts) < MAX_TEXTS:
            self._texts.add((name, text))
            self._seen.add(data := data_of(text), name)
            (details := Values(data, name)).add(args)
            for each in _texts(args).values():
                self.details.setdefault(each, details)

    def note_call(self, call: Call, *, worked: bool) -> None:
        for name, each in _texts(call.args).items():
            self._given[call.name, name][each] += 1
            if worked:
                self._worked.add((name, each))

    def neglected(self, tool: str, shape: Shape) -> tuple[str, str] | None:
        """One of a tool's parameters, and the id that it has been given least often."""
        if not shape.fields:
            return None
        name = self._rng.choice(list(shape.fields))
        ids = [each for each in self._candidates(name) if shape.fields[name].fits(each)]
        given = self._given[tool, name]
        worth_trying = [each for each in ids if (name, each) in self._worked or given[each] < CHANCES]
        return (name, min(worth_trying, key=given.__getitem__)) if worth_trying else None

    def seldom_tried(self, tool: str, calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The arguments of one of these calls, likelier if they have a text that the tool has seldom been given."""

        def rarity(args: Mapping[str, Any]) -> float:
            return 1 / (1 + min((self._given[tool, name][each] for name, each in _texts(args).items()), default=0))

        return self._rng.choices(calls, list(map(rarity, calls)))[0]

    def _candidates(self, name: str) -> Iterator[str]:
        """The texts that were seen under a name like this one, as an id, or beside one that has worked for it."""
        likely = {*self._seen.names_like(name), "id", "<id>"}
        for key, values in self._seen.by_name.items():
            texts = [each for each in values if isinstance(each, str)]
            if key in likely or (key != "<word>" and any((name, each) in self._worked for each in texts)):
                yield from texts


def _texts(args: Mapping[str, Any]) -> dict[str, str]:
    return {name: each for name, each in args.items() if isinstance(each, str)}
