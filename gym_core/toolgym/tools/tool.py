"""One tool: its schema, the check of its arguments, and what it runs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from toolgym.chat.messages import ToolSchema


@dataclass(frozen=True)
class DeclaredTool:
    """A tool that brings its own JSON schema, as an MCP server's does. `run` takes a dict of arguments."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Any]

    @property
    def schema(self) -> ToolSchema:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Whoever declared it checks the arguments."""
        return functools.partial(self.run, arguments)


class FunctionTool:
    """A typed function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # pydantic takes longer to import than all the rest, so only a task with tools pays for it.
        from toolgym.tools.signature import signature_of

        self._function = function
        self._signature = signature_of(function)
        self.name, self.schema = self._signature.name, self._signature.schema

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self._function,)

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Raise `ValueError` if the arguments do not fit."""
        return functools.partial(self._function, **self._signature.validate(arguments))
