"""Generated types, each with a way to draw the JSON that a model would send for it."""

import dataclasses
import datetime
import decimal
import enum
import itertools
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from hypothesis import strategies as st
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, RootModel, create_model, model_validator
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


WORDS = st.text("ab1é関 ", max_size=4)
NUMBERS = st.integers(-1000, 1000)
DAYS = st.dates().map(str)
HASHABLE = [
    (int, NUMBERS),
    (str, WORDS),
    (bool, st.booleans()),
    (float, st.floats(-1e6, 1e6)),
    (datetime.date, DAYS),
    (decimal.Decimal, NUMBERS.map(lambda number: f"{number}.50")),
    (uuid.UUID, st.uuids().map(str)),
    (pathlib.Path, st.sampled_from(["a/b", "/c"])),
    (bytes, WORDS),
    (Colour, st.sampled_from(["red", "blue"])),
    (Literal["x", 1], st.sampled_from(["x", 1])),
    (Annotated[int, AfterValidator(lambda dollars: dollars * 100)], NUMBERS),
    (Annotated[str, AfterValidator(lambda name: f"Dr {name}")], WORDS),
    (Annotated[int, BeforeValidator(lambda text: int(str(text).removeprefix("$")))], NUMBERS.map("${}".format)),
    (Annotated[str, AfterValidator(datetime.date.fromisoformat)], DAYS),
    (Annotated[datetime.date | str, BeforeValidator(lambda day: datetime.date.fromisoformat(str(day)))], DAYS),
]
JSON = st.recursive(
    NUMBERS | WORDS, lambda inner: st.dictionaries(st.sampled_from(["a", "$sekisho"]), inner), max_leaves=3
)
_names = (f"Made{number}" for number in itertools.count())


@st.composite
def models(draw, inner):
    """A model whose fields have aliases, are excluded or are changed by a model validator."""
    fields, sent = {}, {}
    for name in ["first", "second", "third"][: draw(st.integers(1, 3))]:
        annotation, values = draw(inner)
        options = draw(
            st.sampled_from(
                [
                    {},
                    {"exclude": True},
                    {"alias": name.title()},
                    {"serialization_alias": f"{name}Out"},
                    {"validation_alias": f"{name}In", "serialization_alias": f"{name}Out"},
                ]
            )
        )
        fields[name] = (annotation, Field(**options))
        sent[options.get("alias") or options.get("validation_alias") or name] = values

    def count(self):
        vars(self)["validations"] += 1
        return self

    config = ConfigDict(frozen=draw(st.booleans()), use_enum_values=draw(st.booleans()))
    validators = {"count": model_validator(mode="after")(count)}
    made = create_model(next(_names), __config__=config, __validators__=validators, validations=(int, 0), **fields)
    return made, st.fixed_dictionaries(sent)


def _around(inner):
    def wrappings(pair):
        kind, values = pair
        lists, named = st.lists(values, max_size=2), st.fixed_dictionaries({"item": values})
        return st.sampled_from(
            [
                (list[kind], lists),
                (tuple[kind, ...], lists),
                (tuple[kind, int], st.tuples(values, NUMBERS).map(list)),
                (kind | None, st.none() | values),
                (dict[str, kind], st.dictionaries(WORDS, values, max_size=2)),
                (dict[int, kind], st.dictionaries(NUMBERS.map(str), values, max_size=2)),
                (dict[datetime.date, kind], st.dictionaries(DAYS, values, max_size=2)),
                (dataclasses.make_dataclass(next(_names), [("item", kind)]), named),
                (TypedDict(next(_names), {"item": kind}), named),
                (NamedTuple(next(_names), [("item", kind)]), st.tuples(values).map(list)),
                (RootModel[list[kind]], lists),
            ]
        )

    unions = st.tuples(models(inner), models(inner)).map(lambda two: (two[0][0] | two[1][0], two[0][1] | two[1][1]))
    return inner.flatmap(wrappings) | models(inner) | unions


_sets = st.sampled_from(
    [(kind[each], st.lists(sent, max_size=4)) for each, sent in HASHABLE for kind in (set, frozenset)]
)
TYPES = st.recursive(st.sampled_from([*HASHABLE, (Any, JSON)]) | _sets, _around, max_leaves=5)


@st.composite
def models_with_json(draw):
    kind, values = draw(models(TYPES))
    return kind, draw(values)
