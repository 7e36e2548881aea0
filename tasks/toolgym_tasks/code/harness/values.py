"""Values as JSON. Whatever the other process sends, decoding builds only the types listed here."""

from __future__ import annotations

import builtins
import collections
import datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, Callable

from . import tables

_AS_THEY_ARE = (type(None), bool, float, str)
_LARGEST_JSON_INT = 2**63  # Python limits the length of decimal numbers, but not of hexadecimal ones
MUTABLE = (list, dict, set, bytearray, collections.deque)


def _pairs(mapping: dict[Any, Any]) -> list[Any]:
    return [part for pair in mapping.items() for part in pair]


def _from_pairs(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2]))


def _as_text(kind: Any, read: Callable[[str], Any]) -> tuple[Any, ...]:
    return kind, lambda value: [kind.__str__(value)], lambda parts: read(parts[0])


# A type, its parts, and how to build it from them. A subclass travels as the first type that it matches.
_FORMS: list[tuple[Any, ...]] = [
    (int, lambda value: [hex(value)], lambda parts: int(parts[0], 16)),
    (float, lambda value: [float.__float__(value)], lambda parts: float(parts[0])),
    _as_text(str, str),
    (list, list, list),
    (tuple, list, tuple),
    (collections.Counter, _pairs, lambda parts: collections.Counter(_from_pairs(parts))),
    (collections.OrderedDict, _pairs, lambda parts: collections.OrderedDict(_from_pairs(parts))),
    (dict, _pairs, _from_pairs),
    (set, list, set),
    (frozenset, list, frozenset),
    (collections.deque, list, collections.deque),
    (bytes, lambda value: [value.hex()], lambda parts: bytes.fromhex(parts[0])),
    (bytearray, lambda value: [value.hex()], lambda parts: bytearray.fromhex(parts[0])),
    (complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
    (range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    (slice, lambda value: [value.start, value.stop, value.step], lambda parts: slice(*parts)),
    (Fraction, lambda value: [value.numerator, value.denominator], lambda parts: Fraction(*parts)),
    _as_text(Decimal, Decimal),
    _as_text(PurePath, Path),
    _as_text(datetime.datetime, datetime.datetime.fromisoformat),
    _as_text(datetime.date, datetime.date.fromisoformat),
    _as_text(datetime.time, datetime.time.fromisoformat),
    (
        datetime.timedelta,
        lambda v: [v.days, v.seconds, v.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
]
_PLAIN_TYPES = {form[0].__name__: form[0] for form in _FORMS}
_BUILDERS: dict[str, Callable[[list[Any]], Any]] = {
    **{form[0].__name__: form[2] for form in _FORMS},
    "namedtuple": lambda parts: collections.namedtuple("Tuple", parts[0], rename=True)(*parts[1:]),
    "defaultdict": lambda parts: collections.defaultdict(parts[0], _from_pairs(parts[1:])),
    "table": tables.build,
    "type": lambda parts: _SHARED_TYPES[parts[0]],
}
_ERRORS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception)
}
_SHARED_TYPES: dict[str, type] = {**_PLAIN_TYPES, **_ERRORS, "bool": bool, "NoneType": type(None)}


class Copies:
    """The values of one call. A container that appears twice is one container on the other side too.

    `refer` and `resolve` handle the parts that are not plain.
    """

    def __init__(
        self, refer: Callable[[Any, Copies], list[Any]], resolve: Callable[[str, list[Any]], Any]
    ) -> None:
        self._refer = refer
        self._resolve = resolve
        self._containers: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and abs(value) < _LARGEST_JSON_INT):
            return value
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        if kind.__module__ == "numpy" and hasattr(value, "tolist") and not value.shape:
            return self.encode(value.tolist())
        form = _take_apart(value)
        if form is None:
            return self._refer(value, self)
        data = [form[0], *map(self.encode, form[1])]
        self._remember(value)
        return data

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        tag, parts = data[0], [*map(self.decode, data[1:])]
        if tag == "again":
            return self._containers[parts[0]]
        return self._remember(_BUILDERS[tag](parts)) if tag in _BUILDERS else self._resolve(tag, parts)

    def contents(self) -> list[Any]:
        """What each container holds now, one level deep. For a table, that is its encoding as text."""
        return [
            _pairs(each)
            if isinstance(each, dict)
            else list(each)
            if isinstance(each, MUTABLE)
            else repr(Copies(self._refer, self._resolve).encode(each))
            for each in self._containers
        ]

    def encode_changes(self, before: list[Any]) -> list[Any]:
        changed = []
        for number, (old, new) in enumerate(zip(before, self.contents())):
            if isinstance(new, str):
                changed += [(number, [self._containers[number].copy()])] if new != old else []
            elif [*map(id, old)] != [*map(id, new)]:
                changed.append((number, new))
        return [[number, [*map(self.encode, content)]] for number, content in changed]

    def apply_changes(self, changes: list[Any]) -> None:
        for number, data in changes:
            container, content = self._containers[number], [*map(self.decode, data)]
            if not isinstance(container, MUTABLE):
                tables.overwrite(container, *content)
                continue
            container.clear()
            if isinstance(container, dict):
                for key, item in _from_pairs(content).items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(content)

    def _remember(self, value: Any) -> Any:
        if isinstance(value, MUTABLE) or tables.is_table(value):
            self._numbers[id(value)] = len(self._containers)
            self._containers.append(value)
        return value


def state_of(value: Any) -> Any:
    """An object's data, with that of the objects in it."""
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, collections.deque)):
        return [state_of(item) for item in value]
    if type(value).__module__ != "solution":
        if tables.is_table(value):  # `==` would give another table, and not an answer
            return state_of(tables.take_apart(value))
        return value if type(value) in _AS_THEY_ARE or _take_apart(value) else repr(value)
    return {name: state_of(getattr(value, name, None)) for name in attribute_names(value)}


def attribute_names(value: Any) -> list[str]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return [*getattr(value, "__dict__", ()), *slots]


def _take_apart(value: Any) -> tuple[str, list[Any]] | None:
    kind = type(value)
    if kind is type and value in _SHARED_TYPES.values():
        return "type", [value.__name__]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [list(value._fields), *value]
    if kind is collections.defaultdict and value.default_factory in _PLAIN_TYPES.values():
        return "defaultdict", [value.default_factory, *_pairs(value)]
    if kind.__module__ != "builtins" and (parts := tables.take_apart(value)):
        return "table", [*parts]
    for base, parts_of, _ in _FORMS:
        if issubclass(kind, base):
            return base.__name__, parts_of(value)
    return None
