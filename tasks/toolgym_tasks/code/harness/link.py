"""Calls between the two processes. Each may call the other while it waits, as callbacks need."""

from __future__ import annotations

import collections
import json
import socket
import types
from typing import Any, Callable, NoReturn

from .remote import OPERATIONS, Remote
from .values import decode, encode

_MAX_MESSAGE = 2**27
_MUTABLE = (list, dict, set, bytearray, collections.deque)
# Their attributes lead to the tests' code and variables.
_OPAQUE = (
    types.ModuleType,
    types.GeneratorType,
    types.CoroutineType,
    types.AsyncGeneratorType,
    types.FrameType,
    types.TracebackType,
    types.CodeType,
)
# Bound now, so that a solution which patches the json module for its own ends still gets its answers across.
_to_json, _from_json = json.JSONEncoder().encode, json.JSONDecoder().decode


class Link:
    """`lost` is called if the other process ends or talks nonsense. No `except` in a test can hide that."""

    def __init__(self, connection: socket.socket, lost: Callable[[], NoReturn], guarded: bool) -> None:
        self.operations: dict[str, Callable[..., Any]] = {**OPERATIONS}
        self.last_raised: BaseException | None = None
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._lost = lost
        self._exported: dict[int, Any] = {}
        self._stand_ins: dict[int, Any] = {}
        if guarded:
            self.operations.update(
                getattr=_public(getattr), setattr=_public(setattr), plain=lambda _: (False, None)
            )
            self.operations.update(state=lambda _: True)
        else:
            self.operations.update(plain=_plain, state=_state)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send(["ask", operation, [self._encode(argument) for argument in arguments]])
        return self.serve(arguments)

    def serve(self, arguments: tuple[Any, ...] = ()) -> Any:
        """Answer the other side until it replies to the call with these arguments."""
        while True:
            try:
                kind, subject, details = _from_json(self._lines.readline(_MAX_MESSAGE).decode())
                if kind != "ask":
                    outcome = self._outcome(kind, subject, details, arguments)
                    break
                operation, theirs = self.operations[subject], [self._decode(each) for each in details]
            except Exception:  # noqa: BLE001  the message may be anything
                self._lost()
            self._answer(operation, theirs, details)
        if kind == "raise":
            self.last_raised = outcome
            raise outcome
        return outcome

    def _outcome(self, kind: str, subject: Any, changes: Any, arguments: tuple[Any, ...]) -> Any:
        for place, content in changes:
            _overwrite(arguments[place], self._decode(content))
        outcome = arguments[subject] if kind == "argument" else self._decode(subject)
        if kind == "raise" and not isinstance(outcome, Exception):
            raise TypeError("only an exception can be raised")
        return outcome

    def _answer(self, operation: Callable[..., Any], arguments: list[Any], as_sent: list[Any]) -> None:
        copies = [(place, each) for place, each in enumerate(arguments) if isinstance(each, _MUTABLE)]
        mutable = [(place, each) for place, each in copies if as_sent[place][0] != "yours"]
        try:
            result = operation(*arguments)
            same = [place for place, each in mutable if each is result]
            if same:
                reply = ["argument", same[0]]
            elif (
                operation is OPERATIONS["call"] and type(result) is arguments[0] and _has_own_methods(result)
            ):
                reply = ["return", self._refer(result)]
            else:
                reply = ["return", self._encode(result)]
        except Exception as error:  # noqa: BLE001  it is raised in the caller
            reply = ["raise", self._encode(error)]
        now = [(place, self._encode(each)) for place, each in mutable]
        self._send([*reply, [(place, content) for place, content in now if content != as_sent[place]]])

    def _send(self, message: list[Any]) -> None:
        try:
            self._connection.sendall(_to_json(message).encode() + b"\n")
        except OSError:
            self._lost()

    def _encode(self, value: Any) -> Any:
        return encode(value, self._refer)

    def _decode(self, data: Any) -> Any:
        return decode(data, self._resolve)

    def _refer(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["yours", value._number]
        if isinstance(value, Exception):
            public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            return ["error", *map(self._encode, (type(value), value.args, public))]
        if isinstance(value, type) and "_number" in vars(value) and issubclass(value, Exception):
            return ["yours", vars(value)["_number"]]
        self._exported[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):  # `except` needs a real class
            base = next(each for each in value.__bases__ if issubclass(each, Exception))
            return ["error class", id(value), value.__name__, self._encode(base)]
        return ["mine", id(value)]

    def _resolve(self, tag: str, parts: list[Any]) -> Any:
        if tag == "yours":
            return self._exported[parts[0]]
        if tag == "error":
            kind, arguments, attributes = parts
            error = _error_class(kind).__new__(kind)
            error.args = tuple(arguments)
            vars(error).update({name: item for name, item in attributes.items() if not name.startswith("_")})
            return error
        number = int(parts[0])
        if number not in self._stand_ins:
            is_class = tag == "error class"
            stand_in = (
                type(parts[1], (_error_class(parts[2]),), {"_number": number})
                if is_class
                else Remote(self, number)
            )
            self._stand_ins[number] = stand_in
        return self._stand_ins[number]


def _error_class(kind: Any) -> type[Exception]:
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise TypeError("not an exception class")
    return kind


def _public(access: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(target: Any, name: str, *value: Any) -> Any:
        if name != "__name__" and (name.startswith("_") or isinstance(target, _OPAQUE)):
            raise AttributeError(name)
        return access(target, name, *value)

    return guarded


def _has_own_methods(value: Any) -> bool:
    """A test that makes a `Stack(list)` wants to call its methods, so it gets the object and not a copy."""
    return isinstance(value, _MUTABLE) and type(value).__module__ not in ("builtins", "collections")


def _plain(value: Any) -> tuple[bool, Any]:
    if isinstance(value, (type({}.keys()), type({}.items()))):
        return True, set(value)
    return (True, value) if isinstance(value, _MUTABLE) else (False, None)


def _state(value: Any) -> Any:
    """An object's data, with that of the objects in it."""
    if isinstance(value, dict):
        return {key: _state(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, collections.deque)):
        return [_state(item) for item in value]
    if type(value).__module__ != "solution":
        return value if encode(value, lambda _: []) != [] else repr(value)
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return _state({**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}})


def _overwrite(original: Any, content: Any) -> None:
    """Show the caller what the call did to its argument."""
    if not all(isinstance(each, _MUTABLE) for each in (original, content)):
        raise TypeError("only a container can change")
    original.clear()
    if isinstance(original, (dict, set)):
        original.update(content)
    else:
        original.extend(content)
