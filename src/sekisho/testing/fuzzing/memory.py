"""What the worst model carries from one attempt to the next."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sekisho import transcript as t
from sekisho.testing.fuzzing.drawing import Shapes
from sekisho.testing.fuzzing.records import Records
from sekisho.testing.fuzzing.values import Unseen, Values, data_of, numbers_in, strings_in

MAX_RESULTS = 2_000
MAX_PER_OUTCOME = 50
MAX_OUTCOMES = 30  # Of each tool.
MAX_LIMITS = 10  # Of each tool.
GIST_WORDS = 5
_LETTERS = re.compile(r"[^\W\d_]+")


class Tried(NamedTuple):
    call: t.Call
    result: t.ToolResult
    values: Values


class Memory:
    def __init__(self, seed: int, unseen: Unseen) -> None:
        self.unseen = unseen
        self.rng, self.shapes, self.known = random.Random(seed), Shapes(seed), Values()
        self.results: dict[str, list[Values]] = defaultdict(list)  # By tool, those that succeeded.
        self.tried: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(dict)  # By tool, and then by outcome.
        self.steps: dict[str, dict[str, None]] = defaultdict(dict)  # By tool, those that it was seen to call.
        self.limits: dict[str, dict[float, None]] = defaultdict(dict)  # By tool, the numbers that its rules named.
        self.records = Records(self.rng)
        self._read: dict[tuple[str, str], Values] = {}

    def read(self, name: str, text: str, args: Mapping[str, Any] | None = None) -> Values:
        """The values in a text, which are known from now on. `args` are those of the call that it is the result of."""
        if not (values := self._read.get((name, text))):
            values = Values(data := data_of(text), name)
            self.known.add(data, name)
            values.add(args)
            if len(self._read) < MAX_RESULTS:
                self._read[name, text] = values
                self.results[name].append(values)
        return values

    def note_limits(self, call: t.Call, reason: str) -> None:
        """Numbers that only quote the call are no limits."""
        limits, quoted = self.limits[call.name], set(map(abs, numbers_in(json.dumps(call.args))))
        named = [number for number in numbers_in(reason) if abs(number) not in quoted]
        limits |= dict.fromkeys(named[: MAX_LIMITS - len(limits)])

    def note(self, call: t.Call, result: t.ToolResult) -> Tried:
        """Calls are kept by how they ended, so that one which got a step further than the rest is built upon."""
        text, outcomes = result.whole or result.text, self.tried[call.name]
        self.records.note_call(call, worked=result.status == "ok")
        if result.status == "ok":
            outcome, values = "ok", self.read(call.name, text, call.args)
        else:
            outcome, values = _gist(text, call.args, outcomes), Values(text)
            if outcome not in outcomes:
                self.known.add(text)
        if outcome in outcomes or len(outcomes) < MAX_OUTCOMES or outcome == "ok":
            kept = outcomes.setdefault(outcome, [])
            if call.args not in kept:
                if len(kept) == MAX_PER_OUTCOME:
                    del kept[self._commonest(kept)]
                kept.append(call.args)
        return Tried(call, result, values)

    def _commonest(self, kept: Sequence[dict[str, Any]]) -> int:
        """The place of a call that has a text which many others have. A record that few calls reached is not lost."""
        name = self.rng.choice([*kept[-1], ""])
        texts = [each if isinstance(each := args.get(name), str) else "" for args in kept]
        ((commonest, _),) = Counter(texts).most_common(1)
        return self.rng.choice([place for place, each in enumerate(texts) if each == commonest])


def _gist(complaint: str, args: Mapping[str, Any], earlier: Collection[str]) -> str:
    """How a complaint begins, without the numbers in it and the arguments that it quotes."""
    quoted = set(_LETTERS.findall(" ".join(strings_in(args))))
    words = [word for word in _LETTERS.findall(complaint[:500]) if len(word) > 2]
    own = [word for word in words if word not in quoted][:GIST_WORDS]
    # An argument may be one of the complaint's own words, which must not make a new complaint of it.
    opening = set(words[: words.index(own[-1]) + 1] if len(own) == GIST_WORDS else words)
    same = (each for each in earlier if len(parts := each.split()) >= len(own) and opening.issuperset(parts))
    return next(same, " ".join(own))
