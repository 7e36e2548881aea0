"""Running the model's calls."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from toolgym.background import resolve
from toolgym.chat.calls import ToolCall
from toolgym.chat.messages import ToolSchema, well_formed
from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe

if TYPE_CHECKING:
    from toolgym.tools.signature import ToolSignature

MAX_ERROR_CHARACTERS = 400


class ToolError(ToolgymError):
    """The model used a tool wrongly, and is told just this."""


@dataclass(frozen=True)
class ToolResult:
    text: str
    failed: bool = False


class Toolbox:
    """An env's tools. A bad call or a crash gives an error result; `InfrastructureError` passes through."""

    def __init__(self, functions: Iterable[Callable[..., Any]], max_output: int) -> None:
        self._max_output = max_output
        self._tools: dict[str, tuple[Callable[..., Any], ToolSignature]] = {}
        for function in functions:
            # pydantic takes longer to import than all the rest, so only a task with tools pays for it.
            from toolgym.tools.signature import signature_of

            signature = signature_of(function)
            if signature.name in self._tools:
                raise InputError(f"two tools are named {signature.name}")
            self._tools[signature.name] = function, signature
        self._schemas = json.dumps([signature.schema for _, signature in self._tools.values()])

    def __bool__(self) -> bool:
        return bool(self._tools)

    def __reduce__(self) -> tuple[Any, ...]:
        return Toolbox, ([function for function, _ in self._tools.values()], self._max_output)

    def schemas(self) -> list[ToolSchema]:
        """Return a new copy of the tools' schemas, in OpenAI's shape."""
        schemas: list[ToolSchema] = json.loads(self._schemas)
        return schemas

    def run(self, call: ToolCall) -> ToolResult:
        if call.fault:
            return _failure(call.fault)
        if call.name not in self._tools:
            return _failure(f"there is no tool {call.name[:64]!r}; the tools are {', '.join(self._tools)}")
        function, signature = self._tools[call.name]
        try:
            arguments = signature.validate(call.arguments)
        except ValueError as error:
            return _failure(f"bad arguments for {call.name}: {error}")
        try:
            output = resolve(function(**arguments))
            text = output if isinstance(output, str) else _as_text(output)
        except InfrastructureError:
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001  the model chose the arguments
            return _failure(describe(error))
        return ToolResult(_clip(text, self._max_output))


def _as_text(output: object) -> str:
    from pydantic_core import to_jsonable_python

    plain = to_jsonable_python(output, fallback=lambda value: getattr(value, "tolist", value.__str__)())
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _failure(cause: str) -> ToolResult:
    return ToolResult(_clip(f"Error: {cause}", MAX_ERROR_CHARACTERS), failed=True)


def _clip(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}\n[{len(text) - limit} more characters were cut]"
    return well_formed(text)
