"""Any OpenEnv server's task. Its action schema decides how a reply becomes an action."""

import functools
import json
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from toolgym import InfrastructureError, InputError, Task, Turn
from toolgym.chat.calls import plain_json
from toolgym.chat.messages import Message, Part, visible
from toolgym.data.fields import own_prompt
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.data.task import unpacked
from toolgym.env import Outcome
from toolgym.errors import suggestion
from toolgym.tools.mcp import image_in_block, pieces_of_blocks
from toolgym.tools.toolbox import DeclaredTool, Tool, ToolError
from toolgym_tasks.remote.base import Contact, RemoteEnv
from toolgym_tasks.remote.server import RefusedError
from toolgym_tasks.remote.session import FrameError, Result, Session

_ACT = "act"
_IMAGE_URL = re.compile(r"data:image/(png|jpe?g|webp|gif|bmp|tiff);base64,")

Pieces = list[str | Part]


class Schemas(BaseModel):
    """`GET /schema`"""

    action: dict[str, Any]


class _Tool(BaseModel):
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class _Tools(BaseModel):
    tools: list[_Tool]


class _ToolFault(BaseModel):
    error_type: str
    message: str


class _ToolOutput(BaseModel):
    result: Any = None
    error: _ToolFault | None = None


class _Invalid(BaseModel):
    loc: list[str | int]
    msg: str


class OpenEnvEnv(RemoteEnv):
    """An episode is one WebSocket, which is closed at its end, since a server has room for few."""

    def __init__(
        self,
        known: Contact,
        data: Data | None = None,
        *,
        show: Sequence[str] | None = None,
        model_errors: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        self._model_errors = [model_errors] if isinstance(model_errors, str) else model_errors
        if not all(isinstance(text, str) and text for text in self._model_errors):
            raise InputError(f"model_errors must be parts of the server's messages, not {model_errors!r:.80}")
        self._schema: dict[str, Any] = known.description.action
        fields = {name: own for name, own in self._schema.get("properties", {}).items() if name != "metadata"}
        self._fields = fields
        self._lists_tools = "tool_name" in fields or not fields
        is_text = len(fields) == 1 and all(map(_is_free_text, fields.values())) and not self._lists_tools
        self._text_field = next(iter(fields)) if is_text else None
        self._show = [show] if isinstance(show, str) else show
        self._session = Session(known.server)
        self._reward, self._is_done = 0.0, False
        super().__init__(known, _seeded if data is None else data, **kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        arguments = unpacked(row.get("reset")) or {}
        if not isinstance(arguments, Mapping):
            raise InputError(f"{row.origin}: 'reset' must be an object of arguments, not {arguments!r:.80}")
        if not (own_prompt(row) or arguments or row.get("question") or row.get("prompt")):
            raise InputError(f"{row.origin} needs 'reset', the arguments for the server, or a 'question'")
        try:
            json.dumps(arguments := plain_json(dict(arguments)))
        except (TypeError, ValueError, RecursionError):
            raise InputError(f"{row.origin}: 'reset' must hold only JSON values") from None
        return {**row, "reset": arguments}

    def begin(self, task: Task) -> list[Message]:
        self._is_done = False
        result = self._session.reset({"seed": self._seed % 2**31} | task["reset"])
        if result.done:
            raise InfrastructureError(f"{self._server.url} ended {task.origin} before its first step")
        for name in (name for name in self._show or () if name not in result.observation):
            raise RefusedError(f"show: the observation has no {name}; {suggestion(name, result.observation)}")
        messages = own_prompt(task) or []
        asked = [name for name in ("question", "prompt") if task.get(name) and not messages]
        seen = self._shown(result.observation)
        pieces: Pieces = [task.text(*asked) + "\n\n" * bool(seen)] if asked else []
        pieces += [seen] * bool(seen) if isinstance(seen, str) else seen
        if not (messages or pieces):
            raise RefusedError(
                f"{self._server.url} opens with no text; give data= with questions, or show=metadata"
            )
        return messages + [{"role": "user", "content": pieces}] * bool(pieces)

    def tools_for(self, task: Task) -> Iterable[Tool]:
        if self._text_field:
            return []
        if not self._lists_tools:
            kept = {key: value for key, value in self._schema.items() if key not in ("title", "description")}
            description = self._schema.get("description") or "Take one action."
            return [DeclaredTool(_ACT, description, kept | {"properties": self._fields}, self._act)]
        listed = self._server.read(_Tools, self._session.step({"type": "list_tools"}).observation)
        return [
            DeclaredTool(
                tool.name, tool.description, tool.input_schema, functools.partial(self._call, tool.name)
            )
            for tool in listed.tools
        ]

    def respond(self, response: str) -> Turn:
        if self._lists_tools:
            return Turn(done=True, reason="the model made no more calls")
        if not self._text_field:
            return Turn(f"Call the tool {_ACT} to take an action.")
        try:
            return Turn(self._act({self._text_field: visible(response) or ""}) or "Go on.")
        except ToolError as error:
            return Turn(f"Error: {error}")

    def end(self) -> None:
        self._session.close()

    def interrupt(self) -> None:
        self._session.interrupt()

    def _outcome_of(self, reply: Message) -> Outcome:
        self._reward = 0.0
        outcome = super()._outcome_of(reply)
        reason = "the server ended the episode" if self._is_done else outcome.turn.reason
        turn = Turn("", self._reward, self._is_done or outcome.turn.done, reason=reason)
        return Outcome(turn, outcome.observation, outcome.info)

    def _places_images(self, written: list[Message]) -> bool:
        return False  # the server's images are not the row's

    def _act(self, action: dict[str, Any]) -> str | Pieces:
        return self._shown(self._step(action).observation)

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        seen = self._step({"type": "call_tool", "tool_name": name, "arguments": arguments}).observation
        if not seen.keys() & {"result", "error"}:
            return self._shown(seen)
        output = self._server.read(_ToolOutput, seen)
        if output.error and output.error.error_type == "transport_error":
            raise InfrastructureError(f"{self._server.url} lost its tool {name}: {output.error.message}")
        if output.error:
            raise ToolError(output.error.message)
        blocks = output.result.get("content") if isinstance(output.result, dict) else None
        if isinstance(blocks, list) and all(isinstance(block, dict) and "text" in block for block in blocks):
            return "\n".join(str(block["text"]) for block in blocks)  # MCP's shape
        if pieces := _blocks_with_images(blocks) or _blocks_with_images(output.result):
            return pieces
        images: list[Part] = []
        rest = _without_images(output.result, images)
        return [*images, rest] if images else output.result

    def _step(self, action: dict[str, Any]) -> Result:
        if self._is_done:  # an OpenEnv server would take the step, and may pay for it
            raise ToolError("the episode is over, so this call was not run")
        try:
            result = self._session.step(action)
        except FrameError as error:
            if error.data.get("code") == "EXECUTION_ERROR":
                message = str(error.data.get("message"))
                if any(text in message for text in self._model_errors):
                    raise ToolError(message) from None
                raise InfrastructureError(f"{error}; if the model is at fault, see model_errors=") from None
            if error.data.get("code") != "VALIDATION_ERROR":
                raise
            faults = self._server.read(list[_Invalid], error.data.get("errors", []))
            # A server gives this code too when its own observation is invalid.
            if any(fault.loc and fault.loc[0] not in {*self._fields, *action} for fault in faults):
                raise InfrastructureError(f"{error}: {faults}") from None
            causes = "; ".join(f"{'.'.join(map(str, fault.loc))}: {fault.msg}" for fault in faults)
            raise ToolError(f"the action is not valid. {causes}") from None
        self._reward += result.reward or 0.0
        self._is_done = result.done
        return result

    def _shown(self, observation: dict[str, Any]) -> str | Pieces:
        """`metadata` is hidden unless it is asked for, since servers keep answers there."""
        names = self._show or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) not in (None, "", [], {})}
        if len(shown) == 1 and (pieces := _blocks_with_images(*shown.values())):
            return pieces
        images: list[Part] = []
        shown = _without_images(shown, images)
        values = list(shown.values())
        if len(names) == 1 and values and isinstance(values[0], str):
            text = values[0]
        else:
            text = json.dumps(shown, ensure_ascii=False) if shown else ""
        return [*images, text] if images else text


def _blocks_with_images(value: object) -> Pieces | None:
    """Read a list of MCP's content blocks, if one of them is an image."""
    if not isinstance(value, list) or not any(map(image_in_block, value)):
        return None
    is_block = (isinstance(each, dict) and ("text" in each or image_in_block(each)) for each in value)
    return pieces_of_blocks(value) if all(is_block) else None


def _without_images(value: Any, images: list[Part]) -> Any:
    """Move each image block and image data URL to `images`, and leave its number in its place."""
    is_url = isinstance(value, str) and _IMAGE_URL.match(value)
    if image := {"type": "image_url", "image_url": {"url": value}} if is_url else image_in_block(value):
        images.append(image)
        return f"[image {len(images)}]"
    if isinstance(value, dict):
        return {key: _without_images(item, images) for key, item in value.items()}
    return [_without_images(item, images) for item in value] if isinstance(value, list) else value


def _is_free_text(schema: object) -> bool:
    return (
        isinstance(schema, dict) and schema.get("type") == "string" and not schema.keys() & {"enum", "const"}
    )


def _seeded(rng: random.Random, split: str) -> Row:
    return {"reset": {"seed": rng.getrandbits(31)}}
