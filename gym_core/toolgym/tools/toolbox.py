"""An env's tools: their schemas, and running the model's calls."""

import functools
import json
import logging
import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, Protocol

from toolgym.chat.calls import ToolCall
from toolgym.chat.messages import ToolSchema
from toolgym.concurrency import resolve, start_thread
from toolgym.data.task import Task
from toolgym.errors import InfrastructureError, InputError, ToolgymError, describe, suggestion
from toolgym.tools.results import ToolResult, failure, result_of
from toolgym.tools.rows import is_schema, listed, read_schema

logger = logging.getLogger(__name__)


class ToolServer(Protocol):
    def call(self, name: str, arguments: dict[str, Any]) -> Any: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class DeclaredTool:
    """A tool that brings its own JSON schema, as an MCP server's does. `run` takes a dict of arguments.

    With no `run`, a call of the tool is the model's answer. With a `server`, each episode starts its own.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Any] | None = None
    server: Callable[[], ToolServer] | None = None

    @property
    def schema(self) -> ToolSchema:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The arguments are not checked here: `run` must check them."""
        if self.run is None:
            raise ValueError("nothing runs this tool")
        return functools.partial(self.run, arguments)


Tool = Callable[..., Any] | DeclaredTool | Mapping[str, Any]  # the last is a schema alone


class FunctionTool:
    """A typed function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # pydantic takes longer to import than all the rest, so only a task with tools pays for it.
        from toolgym.tools.signature import signature_of

        self._function = function
        self._signature = signature_of(function)
        self.name, self.schema = self._signature.name, self._signature.schema
        self.returns_images = self._signature.returns_images

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionTool, (self._function,)

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Raise `ValueError` if the arguments do not fit."""
        return functools.partial(self._function, **self._signature.validate(arguments))


class ToolError(ToolgymError):
    """The model used a tool wrongly. It gets the message as the call's result."""


class Toolbox:
    """An env's tools. A bad call or a crash gives an error result; `InfrastructureError` passes through."""

    def __init__(
        self,
        tools: Iterable[Tool],
        max_output: int,
        timeout: float | None = None,
        parallel: bool = False,
    ) -> None:
        self._max_output = max_output
        self._timeout = timeout
        self._parallel = parallel
        self._tools: dict[str, FunctionTool | DeclaredTool] = {}
        self._servers: dict[Callable[[], ToolServer], ToolServer] = {}
        self.given = list(tools)
        for tool in map(as_tool, self.given):
            if tool.name in self._tools:
                raise InputError(f"two tools are named {tool.name}")
            self._tools[tool.name] = tool
        self._schemas = json.dumps([tool.schema for tool in self._tools.values()])
        self.returns_images = any(
            isinstance(tool, FunctionTool) and tool.returns_images for tool in self._tools.values()
        )

    def with_tools(self, tools: Iterable[Tool]) -> "Toolbox":
        """Return a toolbox with these settings, for one episode. Close it afterwards."""
        tools = list(tools)
        toolbox = self
        if len(tools) != len(self.given) or any(map(operator.is_not, tools, self.given)):
            toolbox = Toolbox(tools, self._max_output, self._timeout, self._parallel)
        for tool in toolbox.given:
            if isinstance(tool, DeclaredTool) and tool.server:
                if tool.server not in toolbox._servers:
                    toolbox._servers[tool.server] = tool.server()
                run = functools.partial(toolbox._servers[tool.server].call, tool.name)
                toolbox._tools[tool.name] = replace(tool, run=run)
        return toolbox

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def runs(self, calls: Sequence[ToolCall]) -> bool:
        """Whether these calls are to be answered with results. If not, they are the model's answer."""
        idle = {
            name
            for name, tool in self._tools.items()
            if isinstance(tool, DeclaredTool) and not (tool.run or tool.server)
        }
        return bool(calls) and len(idle) < len(self._tools) and not any(call.name in idle for call in calls)

    def schemas(self) -> list[ToolSchema]:
        """Return a new copy of the tools' schemas, in OpenAI's shape."""
        schemas: list[ToolSchema] = json.loads(self._schemas)
        return schemas

    def run_all(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Return a turn's results, in the order of its calls."""
        if self._parallel and len(calls) > 1:
            return self._run_together(calls)
        if self._timeout is None:
            return [self.run(call) for call in calls]
        return [result for call in calls for result in self._run_together([call])]

    def _run_together(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """At the deadline, an async tool is cancelled. A sync tool cannot be, so its thread is abandoned."""
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        running = [start_thread(functools.partial(self.run, call, deadline)) for call in calls]
        futures.wait(running, self._timeout)
        return [future.result() if future.done() else self._late() for future in running]

    def _late(self) -> ToolResult:
        return failure(f"the tool did not finish within {self._timeout:g} s")

    def run(self, call: ToolCall, deadline: float | None = None) -> ToolResult:
        if call.fault:
            return failure(call.fault)
        if call.name not in self._tools:
            return failure(f"there is no tool {call.name[:64]!r}; the tools are {', '.join(self._tools)}")
        try:
            work = self._tools[call.name].bind(call.arguments)
        except ValueError as error:
            return failure(f"bad arguments for {call.name}: {error}")
        try:
            output = resolve(work(), None if deadline is None else deadline - time.monotonic())
            return result_of(output, self._max_output)
        except InfrastructureError:
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001  the model chose the arguments
            return self._late() if deadline and time.monotonic() >= deadline else failure(describe(error))


def as_tool(given: Tool) -> FunctionTool | DeclaredTool:
    if isinstance(given, Mapping):
        return DeclaredTool(**read_schema(given, "tools")["function"])
    return given if isinstance(given, DeclaredTool) else FunctionTool(given)


def tools_of_row(tools: list[Tool], task: Task, owner: str) -> list[Tool]:
    """Choose by the row's `tools`, which are names or schemas. Any other value is not about tools."""
    named = listed(task.get("tools"))
    if named is None or not all(isinstance(item, str) or is_schema(item) for item in named):
        return tools
    own = {as_tool(tool).name: tool for tool in tools}
    place = f"{task.origin}: 'tools'"
    wanted = {
        item if isinstance(item, str) else read_schema(item, place)["function"]["name"]: item
        for item in named
    }
    if wanted and not wanted.keys() & own and (own or all(isinstance(item, str) for item in named)):
        _warn_of_other_tools(owner)
        return tools
    for name in (name for name, item in wanted.items() if isinstance(item, str) and name not in own):
        raise InputError(f"{place} names {name}, which the task lacks; {suggestion(name, own)}")
    return [own.get(name, item) for name, item in wanted.items()]


@functools.cache
def _warn_of_other_tools(owner: str) -> None:
    logger.warning("A row's 'tools' names none of the tools of %s, so it gets them all.", owner)
