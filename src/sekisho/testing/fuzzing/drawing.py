"""What Hypothesis draws: the plan of each attempt, and values that fit a schema."""

import functools
import itertools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import hypothesis
import jsonschema_rs
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from sekisho.testing.fuzzing.moments import FORMATS

T = TypeVar("T")

PLANS_AT_ONCE = 100
EXAMPLES = 25  # Of each schema.
_PROSE = ("title", "description", "default", "examples")


@dataclass(frozen=True)
class Plan:
    """Each turn is a prompt, and the number of calls in each reply. The rest are the odds of a move.

    Attempts differ in their odds, since some faults need many crashes, and others a long run with none.
    """

    turns: Sequence[tuple[str, Sequence[int]]]
    crash: float
    reject: float
    repeat: float


def plans(prompts: Sequence[str], seed: int) -> Iterator[Plan]:
    replies = st.lists(st.sampled_from([1, 1, 1, 1, 2, 3]), min_size=3, max_size=16)
    strategy = st.builds(
        Plan,
        turns=st.lists(st.tuples(st.sampled_from(prompts), replies), min_size=1, max_size=3),
        crash=st.sampled_from([0, 0, 0.03, 0.25]),
        reject=st.sampled_from([0, 0, 0.1, 0.5]),
        repeat=st.sampled_from([0.05, 0.05, 0.2, 0.9]),
    )
    for number in itertools.count():
        yield from _examples(strategy, f"{seed}.{number}", PLANS_AT_ONCE)


def _examples(strategy: st.SearchStrategy[T], seed: str, count: int) -> list[T]:
    found: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        found.append(example)

    collect()
    return found


class Shapes:
    """The schemas met in one search. Each attempt makes its tools anew, and their schemas are read only once."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._known: dict[str, Shape] = {}

    def of(self, schema: Any, root: Mapping[str, Any] | None = None) -> "Shape":
        """`root` is the schema that `schema` is a part of."""
        own = {key: each for key, each in schema.items() if key not in _PROSE} if isinstance(schema, dict) else {}
        if root and '"$ref"' in json.dumps(own):
            own = {key: root[key] for key in ("$defs", "definitions") if key in root} | own
        if (text := json.dumps(own)) not in self._known:
            self._known[text] = Shape(own, self, f"{self._seed}.{text}")
        return self._known[text]


class Shape:
    """A schema, taken apart far enough to put known values in it."""

    def __init__(self, schema: dict[str, Any], shapes: Shapes, seed: str) -> None:
        self.schema, self._shapes, self._seed = schema, shapes, seed

    @functools.cached_property
    def options(self) -> list["Shape"]:
        """The shapes that it is one of, if it only stands for others."""
        schema = self.schema
        _, table, name = [*schema.get("$ref", "").split("/"), "", ""][:3]
        if name in schema.get(table, ()):
            return [self._part(schema[table][name])]
        return [] if "properties" in schema else list(map(self._part, schema.get("anyOf") or schema.get("oneOf", ())))

    @functools.cached_property
    def fields(self) -> dict[str, "Shape"]:
        return {name: self._part(each) for name, each in self.schema.get("properties", {}).items()}

    @functools.cached_property
    def item(self) -> "Shape | None":
        is_list = isinstance(self.schema.get("items"), dict) and "prefixItems" not in self.schema
        return self._part(self.schema["items"]) if is_list else None

    @functools.cached_property
    def positions(self) -> list["Shape"]:
        """Those of a tuple."""
        return list(map(self._part, self.schema.get("prefixItems", ())))

    @functools.cached_property
    def examples(self) -> list[Any]:
        """Empty where the library cannot read the schema, as when it is recursive. Known values are still tried."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return _examples(from_schema(self.schema), self._seed, EXAMPLES)
        except Exception:
            return []

    def fits(self, value: Any) -> bool:
        return self._validator is None or self._validator.is_valid(value)

    @functools.cached_property
    def _validator(self) -> jsonschema_rs.Validator | None:
        try:
            return jsonschema_rs.validator_for(
                self.schema, validate_formats=True, formats=FORMATS, retriever=_no_retrieval
            )
        except ValueError:  # It refers to something outside itself. The gate has the last word anyway.
            return None

    def _part(self, schema: Any) -> "Shape":
        return self._shapes.of(schema, self.schema)


def _no_retrieval(address: str) -> Any:
    raise LookupError(address)
