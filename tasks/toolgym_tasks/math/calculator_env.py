"""The quick start's task."""

from typing import Any

from toolgym import Task
from toolgym.chat.calls import ToolCall
from toolgym.chat.messages import Message
from toolgym.data.load import Data
from toolgym_tasks.math.calculator import calculator
from toolgym_tasks.math.calculator_problems import make_calculator_problem
from toolgym_tasks.math.env import MathEnv

# With this wording and one example, a 135M model is right a few times in a hundred: enough to learn from.
_INSTRUCTION = "Call the calculator with an expression."
_EXAMPLE_QUESTION = "A baker has 5210 rolls and sells 1874. How many rolls are left?"
_EXAMPLE_EXPRESSION = "5210 - 1874"


class CalculatorEnv(MathEnv):
    """Word problems with large numbers, and a calculator tool. The prompt holds one worked example."""

    def __init__(self, data: Data | None = None, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"tools": [calculator], "instruction": _INSTRUCTION, "worked_out": True}
        super().__init__(make_calculator_problem if data is None else data, **defaults | kwargs)

    def begin(self, task: Task) -> list[Message]:
        call = ToolCall("calculator", {"expression": _EXAMPLE_EXPRESSION}).to_openai("example01")
        result = calculator(_EXAMPLE_EXPRESSION)
        return [
            {"role": "user", "content": self._asked(_EXAMPLE_QUESTION)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
            {"role": "assistant", "content": rf"The answer is \boxed{{{result}}}."},
            {"role": "user", "content": super().begin(task)},
        ]
