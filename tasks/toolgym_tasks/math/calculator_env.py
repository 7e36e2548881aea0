"""The quick start's task."""

from typing import Any

from toolgym import Task
from toolgym.chat.calls import ToolCall
from toolgym.chat.messages import Message
from toolgym.data.load import Data
from toolgym_tasks.math.calculator import calculator
from toolgym_tasks.math.calculator_problems import make_calculator_problem
from toolgym_tasks.math.env import MathEnv


def _example(number: int, question: str, expression: str) -> list[Message]:
    call = ToolCall("calculator", {"expression": expression}).to_openai(f"example{number:02d}")
    result = calculator(expression)
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
        {"role": "assistant", "content": rf"\boxed{{{result}}}"},
    ]


_EXAMPLES = [
    *_example(1, "A farm has 24 rows with 37 trees in each. How many trees does it have?", "24 * 37"),
]


class CalculatorEnv(MathEnv):
    """Word problems with large numbers, and a calculator tool. The prompt holds a worked example."""

    def __init__(self, data: Data | None = None, **kwargs: Any) -> None:
        defaults = {"tools": [calculator], "instruction": ""}
        super().__init__(make_calculator_problem if data is None else data, **defaults | kwargs)

    def begin(self, task: Task) -> list[Message]:
        return [*_EXAMPLES, {"role": "user", "content": super().begin(task)}]
