"""The shapes that are made of other shapes: sequences, sets, mappings and unions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from sekisho.tools.data import in_order
from sekisho.tools.shapes import NATIVE, TAG, Lost, MisfitError, Shape, is_tagged, within


class Items(Shape):
    """A list, set or the like. With `fixed`, a tuple that has one shape for each place."""

    def __init__(self, kind: Any, shapes: Sequence[Shape], *, fixed: bool = False) -> None:
        self.kind, self._shapes, self._fixed = kind, shapes, fixed

    def _paired(self, items: Any) -> Iterator[tuple[Shape, Any]]:
        if self._fixed and len(items) != len(self._shapes):
            raise MisfitError(f"Input should have {len(self._shapes)} items")
        return ((self._shapes[index if self._fixed else 0], item) for index, item in enumerate(items))

    def write(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise MisfitError
        items = [shape.dump(item) for shape, item in self._paired(value)]
        return in_order(items) if isinstance(value, set | frozenset) else items

    def read(self, data: Any) -> Any:
        if not isinstance(data, list):
            raise MisfitError("Input should be a valid array")
        items = [within(index, shape, item) for index, (shape, item) in enumerate(self._paired(data))]
        return self.kind(*items) if hasattr(self.kind, "_fields") else self.kind(items)

    def recognises(self, data: Any) -> bool:
        if not isinstance(data, list) or (self._fixed and len(data) != len(self._shapes)):
            return False
        return all(is_tagged(item) or shape.recognises(item) for shape, item in self._paired(data))


class Entries(Shape):
    """A mapping. Keys that JSON cannot hold as text make it a list of pairs."""

    def __init__(self, kind: Any, keys: Shape, values: Shape, make: Callable[[dict[Any, Any]], Any]) -> None:
        self.kind, self._keys, self._values, self._make = kind, keys, values, make

    def write(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise MisfitError
        pairs = [[self._keys.dump(key), self._values.dump(item)] for key, item in value.items()]
        texts = [key if type(key) is str else msgspec.json.encode(key).decode() for key, _ in pairs]
        if TAG in texts or not all(self._reads_as(text, key) for text, (key, _) in zip(texts, pairs, strict=True)):
            return {TAG: "pairs", "value": pairs}
        return {text: item for text, (_, item) in zip(texts, pairs, strict=True)}

    def _reads_as(self, text: str, key: Any) -> bool:
        return type(key) in NATIVE and type(again := self._key_in(text)) is type(key) and again == key

    def _key_in(self, text: str) -> Any:
        if not self._keys.recognises(text):
            with contextlib.suppress(ValueError):
                return msgspec.json.decode(text)
        return text

    def read(self, data: Any) -> Any:
        if not isinstance(data, dict):
            raise MisfitError("Input should be an object")
        pairs = data["value"] if is_tagged(data) else ((self._key_in(key), item) for key, item in data.items())
        return self._make({within(key, self._keys, key): within(key, self._values, item) for key, item in pairs})

    def load(self, data: Any) -> Any:
        return self.read(data) if is_tagged(data) and data[TAG] == "pairs" else super().load(data)

    def recognises(self, data: Any) -> bool:
        if not isinstance(data, dict) or is_tagged(data):
            return False
        keys_fit = all(self._keys.recognises(self._key_in(key)) for key in data)
        return keys_fit and all(is_tagged(item) or self._values.recognises(item) for item in data.values())


class Choice(Shape):
    """A union. Where the JSON alone would be read as another of its types, a tag has the number of the right one."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        # As pydantic does, take text for text before taking it for a date.
        self._by_preference = sorted(shapes, key=lambda shape: shape.kind not in NATIVE)
        others = [shape for shape in shapes if shape.kind is not type(None)]
        self._optional = others[0] if len(others) == 1 else None

    def write(self, value: Any) -> Any:
        if self._optional:
            data = None if value is None else self._optional.write(value)
            return data if data is not None or value is None else self._numbered(self._optional, data)
        written = []
        for shape in sorted(self._shapes, key=lambda shape: shape.kind is not type(value)):
            with contextlib.suppress(MisfitError):
                data = shape.write(value)
                if self._reader_of(data) is shape:
                    return data
                written.append((shape, data))
                if shape.kind is type(value) and not isinstance(shape, Items | Entries):
                    break
        if not written:
            raise MisfitError
        shape, data = written[0]
        return data if isinstance(data, Lost) else self._numbered(shape, data)

    def _numbered(self, shape: Shape, data: Any) -> Any:
        return {TAG: self._shapes.index(shape), "value": data}

    def _reader_of(self, data: Any) -> Shape | None:
        return next((shape for shape in self._by_preference if shape.recognises(data)), None)

    def load(self, data: Any) -> Any:
        if is_tagged(data) and type(data[TAG]) is int and data[TAG] in range(len(self._shapes)):
            return self._shapes[data[TAG]].load(data["value"])
        return self._optional.load(data) if self._optional and data is not None else super().load(data)

    def read(self, data: Any) -> Any:
        if self._optional:
            return None if data is None else self._optional.read(data)
        if shape := self._reader_of(data):
            return shape.read(data)
        for shape in self._shapes:
            with contextlib.suppress(MisfitError):
                return shape.read(data)
        raise MisfitError("Input is of none of the union's types")

    def recognises(self, data: Any) -> bool:
        return self._reader_of(data) is not None

    def classes(self) -> Iterable[type]:
        return (kind for shape in self._shapes for kind in shape.classes())
