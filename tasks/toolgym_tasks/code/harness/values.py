"""Values as JSON. Whatever the other process sends, decoding builds only the types listed here."""

from __future__ import annotations

import builtins
import collections
import datetime
import importlib
from decimal import Decimal
from fractions import Fraction
from typing import Any, Callable

_AS_THEY_ARE = (type(None), bool, float, str)
_LARGEST_JSON_INT = 2**63  # Python limits the length of decimal numbers, but not of hexadecimal ones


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
    "ndarray": lambda parts: importlib.import_module("numpy").array(parts[0]),
    "type": lambda parts: _SHARED_TYPES[parts[0]],
}
_ERRORS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception)
}
_SHARED_TYPES: dict[str, type] = {**_PLAIN_TYPES, **_ERRORS, "bool": bool, "NoneType": type(None)}


def encode(value: Any, by_reference: Callable[[Any], list[Any]]) -> Any:
    """Return `value` as JSON data, with `by_reference` for each part that is not plain."""
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and abs(value) < _LARGEST_JSON_INT):
        return value
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        plain = encode(value.tolist(), by_reference)
        return ["ndarray", plain] if value.shape else plain
    form = _take_apart(value)
    return (
        by_reference(value) if form is None else [form[0], *(encode(part, by_reference) for part in form[1])]
    )


def decode(data: Any, by_reference: Callable[[str, list[Any]], Any]) -> Any:
    if type(data) is not list:
        return data
    tag, parts = data[0], [decode(part, by_reference) for part in data[1:]]
    return _BUILDERS[tag](parts) if tag in _BUILDERS else by_reference(tag, parts)


def _take_apart(value: Any) -> tuple[str, list[Any]] | None:
    kind = type(value)
    if kind is type and value in _SHARED_TYPES.values():
        return "type", [value.__name__]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [list(value._fields), *value]
    if kind is collections.defaultdict and value.default_factory in _PLAIN_TYPES.values():
        return "defaultdict", [value.default_factory, *_pairs(value)]
    for base, parts_of, _ in _FORMS:
        if issubclass(kind, base):
            return base.__name__, parts_of(value)
    return None
