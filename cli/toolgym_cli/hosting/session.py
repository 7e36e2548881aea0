"""One client's WebSocket: OpenEnv's frames in, and an answer to each out."""

import json
import logging
import uuid
from typing import Any

import pydantic

from toolgym import ChatVectorEnv, InfrastructureError, InputError
from toolgym.chat.messages import Message, is_message
from toolgym.errors import BadRowError, describe
from toolgym.interface import Info
from toolgym_cli.hosting.task import FullError, HostedTask
from toolgym_tasks.remote.wire import ERROR_KINDS, MAX_BYTES_WITH_IMAGES, Reset, Split

logger = logging.getLogger(__name__)

ACTION_SCHEMA = {
    "title": "Reply",
    "description": "The assistant's reply. Its calls are in tool_calls, or in its <tool_call> blocks.",
    "type": "object",
    "properties": {
        "content": {"type": ["string", "null"]},
        "tool_calls": {"type": ["array", "null"], "items": {"type": "object"}},
    },
}
STATE_SCHEMA = {
    "type": "object",
    "properties": {"episode_id": {"type": ["string", "null"]}, "step_count": {"type": "integer"}},
}
_INFO_KEYS = frozenset(Info.__annotations__)  # a wrapper's own keys might give the answer away


class BadFrameError(InputError):
    """The frame is refused, and a running episode goes on. `code` is OpenEnv's."""

    def __init__(self, message: str, code: str = "VALIDATION_ERROR") -> None:
        super().__init__(message)
        self.code = code


class Session:
    """It holds an env from a reset until that episode ends."""

    def __init__(self, task: HostedTask) -> None:
        self._task = task
        self._envs: ChatVectorEnv | None = None
        self._split: Split = task.description.split
        self._episode_id: str | None = None
        self._steps = 0

    async def answer(self, text: str | bytes) -> str | None:
        """Return None if the client asks to close."""
        try:
            kind, data = _read_frame(text)
            if kind == "close":
                return None
            if kind == "state":
                return _frame("state", {"episode_id": self._episode_id, "step_count": self._steps})
            return await (self._reset(data) if kind == "reset" else self._step(data))
        except (BadFrameError, FullError) as error:
            return error_frame(error)
        except (Exception, SystemExit) as error:  # noqa: BLE001  a task's failure costs one episode
            if not isinstance(error, InputError):
                logger.warning("An episode failed: %s", describe(error))
            await self.release(is_sound=False)
            return error_frame(error)

    async def release(self, *, has_ended: bool = False, is_sound: bool = True) -> None:
        envs, self._envs = self._envs, None
        if envs:
            await self._task.give_back(envs, self._split, has_ended=has_ended, is_sound=is_sound)

    async def _reset(self, data: dict[str, Any]) -> str:
        try:
            asked = Reset.model_validate(data)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise BadFrameError(f"reset: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        self._task.require_same(asked.fingerprint)
        if (split := self._task.served(asked.split)) != self._split:
            await self.release()
        self._split = split
        self._envs = self._envs or await self._task.borrow(split)
        index = self._task.next_row(split) if asked.index is None and asked.seed is None else asked.index
        options = {"index": index, "max_seconds": asked.max_seconds}
        messages, info = await self._envs.reset_slot(
            0, seed=asked.seed, options={name: value for name, value in options.items() if value is not None}
        )
        self._episode_id, self._steps = asked.episode_id or uuid.uuid4().hex, 0
        return _observation(messages, None, False, False, info)

    async def _step(self, data: dict[str, Any]) -> str:
        if self._envs is None:
            raise BadFrameError("no episode is running: send a reset first", "EXECUTION_ERROR")
        messages, reward, terminated, truncated, info = await self._envs.step_slot(0, _reply_of(data))
        self._steps += 1
        done = bool(terminated or truncated)
        answer = _observation(messages, float(reward), done, done and not terminated, info)
        if done:  # a wrapper may truncate an episode that its env still holds
            await self.release(has_ended=terminated)
        return answer


def error_frame(error: BaseException) -> str:
    kind = next((name for name, own in ERROR_KINDS.items() if isinstance(error, own)), "infrastructure")
    code = "CAPACITY_REACHED" if isinstance(error, FullError) else "EXECUTION_ERROR"
    code = error.code if isinstance(error, BadFrameError) else code
    return _frame("error", {"message": describe(error, 1000), "code": code, "kind": kind})


def _read_frame(text: str | bytes) -> tuple[str, dict[str, Any]]:
    try:
        frame = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFrameError(f"the frame is not JSON: {describe(error)}", "INVALID_JSON") from None
    if not isinstance(frame, dict) or not isinstance(data := frame.get("data", {}), dict):
        raise BadFrameError('a frame must look like {"type": ..., "data": {...}}')
    if (kind := frame.get("type")) not in ("reset", "step", "state", "close"):
        raise BadFrameError(
            f"a frame's type is reset, step, state or close, not {kind!r:.40}", "UNKNOWN_TYPE"
        )
    return kind, data


def _reply_of(data: dict[str, Any]) -> Message:
    """Only a whole message may have other fields, or a misspelt `content` would be an empty reply."""
    known = ACTION_SCHEMA["properties"]
    reply = {"role": "assistant", **{key: value for key, value in data.items() if key != "metadata"}}
    has_only_known = "role" in data or all(key in known or key == "metadata" for key in data)
    is_reply = is_message(reply) and reply["role"] == "assistant" and any(key in data for key in known)
    if not (has_only_known and is_reply):
        raise BadFrameError(f"an action has text in content, and may have tool_calls, unlike {data!r:.80}")
    if type(tokens := reply.get("tokens", 0)) is not int or tokens < 0:
        raise BadFrameError(f"tokens must be a whole number, not {tokens!r:.40}")
    return reply


def _observation(
    messages: list[Message], reward: float | None, done: bool, truncated: bool, info: dict[str, Any]
) -> str:
    shared = {key: value for key, value in info.items() if key in _INFO_KEYS and (done or key != "reason")}
    seen = {"messages": messages, "truncated": truncated, "info": shared}
    frame = _frame("observation", {"observation": seen, "reward": reward, "done": done})
    if len(frame) > MAX_BYTES_WITH_IMAGES:
        raise BadRowError(f"an observation may have {MAX_BYTES_WITH_IMAGES >> 20} MiB, and this one has more")
    return frame


def _frame(kind: str, data: dict[str, Any]) -> str:
    return _ENCODER.encode({"type": kind, "data": data})


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # NumPy's numbers
        raise InfrastructureError(f"the task gave a {type(value).__name__}, which JSON cannot hold")
    return value.tolist()


_ENCODER = json.JSONEncoder(allow_nan=False, default=_plain)
