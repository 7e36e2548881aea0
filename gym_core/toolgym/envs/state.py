"""A task whose tools change a state, and whose reward is for the state that they leave."""

import copy
import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import takewhile
from types import MethodType
from typing import Any

from toolgym.chat.calls import Call, ToolCall, call_text
from toolgym.chat.messages import visible
from toolgym.data.load import Data
from toolgym.data.sources import Row
from toolgym.data.task import Task, unpacked
from toolgym.env import ChatEnv
from toolgym.errors import BadRowError, InfrastructureError, InputError, describe
from toolgym.tools.rows import read_right_calls
from toolgym.tools.toolbox import Tool, tools_of_row
from toolgym.verdict import Verdict

logger = logging.getLogger(__name__)

_ABSENT = "absent"


class StateEnv(ChatEnv):
    """Tools work on a fresh copy of the row's `state`. It pays 1 for the end state that `calls` give.

    A tool whose first parameter is named `state` gets that copy, and the model does not see the parameter.
    A `verifier`, if there is one, scores the episodes that end in the right state.

    Args:
        compare: A function of the state giving what must be equal. Use it to leave out a log, or an order.
    """

    needs_tools = True

    def __init__(
        self,
        data: Data,
        *,
        tools: Iterable[Tool] = (),
        compare: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._functions = [(tool, _takes_state(tool)) for tool in tools]
        if not any(takes_state for _, takes_state in self._functions):
            raise InputError("StateEnv needs tools= with a function whose first parameter is named state")
        self._compare = compare
        self.state: Any = {}
        self._wanted: Any = None
        kwargs.setdefault("max_turns", 20)
        super().__init__(data, tools=self._working_on(self.state), **kwargs)

    @classmethod
    def read_row(cls, row: Task) -> Row:
        if (state := unpacked(row["state"])) is None or isinstance(state, str | int | float | tuple):
            raise InputError(f"{row.origin}: 'state' must be a dict, a list or an object, not {state!r:.80}")
        if state is row["state"] and ".parquet" in row.origin and "None" in repr(state):
            _warn_of_nulls()
        calls = read_right_calls(row["calls"], f"{row.origin}: 'calls'")
        return {**super().read_row(row), "state": state, "calls": calls}

    def tools_for(self, task: Task) -> Iterable[Tool]:
        return tools_of_row(self._working_on(self.state), task, type(self).__name__)

    def verify(self, response: str) -> Verdict:
        if difference := _difference(self._compared(self.state), self._wanted, "state"):
            return Verdict(0.0, difference)
        if self._verifier:
            return super().verify(response)
        return Verdict(1.0, "the state is right") if visible(response) else Verdict(0.0, "the reply is empty")

    def solution(self) -> str:
        """The next of the row's calls, and then the closing words."""
        left = list(self.task["calls"])
        for made in self._call_record:
            left = left[1:] if left[:1] == [made] else left
        if not left:
            return super().solution() if self._solution or "answer" in self.task else "Done."
        # The checks take a reply that repeats the one before it for a solution that is stuck.
        same = takewhile(left[0].__eq__, left)
        return "\n".join(call_text(call["name"], call["arguments"]) for call in same)

    def _before_begin(self, task: Task) -> None:
        self.state = copy.deepcopy(task["state"])
        self._wanted = self._compared(self._after(task["calls"], task))
        if _difference(self._compared(self._after(task["calls"], task)), self._wanted, "state"):
            raise BadRowError(
                f"{task.origin}: its calls give another state each time, so no episode could match it; "
                "leave out clocks and random ids with compare=, and give a class in the state an __eq__"
            )

    def _after(self, calls: list[Call], task: Task) -> Any:
        state = copy.deepcopy(task["state"])
        with closing(self._own_tools.with_tools(self._working_on(state))) as toolbox:
            for call in copy.deepcopy(calls):
                if (result := toolbox.run_all([ToolCall(**call)])[0]).failed:
                    raise BadRowError(f"{task.origin}: its own call of {call['name']} fails. {result.text}")
        return state

    def _working_on(self, state: Any) -> list[Tool]:
        return [MethodType(tool, state) if takes_state else tool for tool, takes_state in self._functions]  # type: ignore[arg-type]

    def _compared(self, state: Any) -> Any:
        try:
            return self._compare(state) if self._compare else state
        except Exception as error:
            raise InfrastructureError(f"compare= failed on {self.task.origin}: {describe(error)}") from error

    def _needs_verifier(self) -> bool:
        return False


@functools.cache
def _warn_of_nulls() -> None:
    logger.warning(
        "A row's 'state' has nulls. Parquet adds one for each key that only other rows have, "
        "so store the state as JSON text."
    )


def _takes_state(tool: Tool) -> bool:
    return callable(tool) and next(iter(inspect.signature(tool).parameters), None) == "state"


def _difference(found: Any, wanted: Any, path: str) -> str:
    """Name the first place where two states differ. Sums taken in another order may differ by rounding."""
    are_numbers = isinstance(found, int | float) and isinstance(wanted, int | float)
    is_inexact = are_numbers and float in (type(found), type(wanted))
    if found == wanted or (is_inexact and math.isclose(found, wanted, rel_tol=1e-12, abs_tol=1e-9)):
        return ""
    if isinstance(found, dict) and isinstance(wanted, dict):
        if keys := [key for key in (*wanted, *found) if (key in found) != (key in wanted)]:
            shown = (repr(own[keys[0]]) if keys[0] in own else _ABSENT for own in (found, wanted))
            return "{}[{!r}] is {:.150}, and should be {:.150}".format(path, keys[0], *shown)
        inner = (_difference(found[key], wanted[key], f"{path}[{key!r}]") for key in wanted)
    elif isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        inner = (_difference(found[at], wanted[at], f"{path}[{at}]") for at in range(len(wanted)))
    else:
        return f"{path} is {found!r:.150}, and should be {wanted!r:.150}"
    return next(filter(None, inner), "")
