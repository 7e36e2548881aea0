"""An agent written for the `openai` client, as a task. From this folder:

toolgym train --out runs/agent env.id=openai_agent:me/Agent-v0 env.max_turns=2 env.max_reply_tokens=48
"""

import json

from openai import AsyncOpenAI

import toolgym
from toolgym.verifiers import boxed, exact
from toolgym_agent import AgentEnv
from toolgym_tasks.math import calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {"name": "calculator", "description": "Evaluate arithmetic.", "parameters": PARAMETERS}
REQUEST = "Call the calculator with an expression."
EXAMPLE_CALL = {"name": "calculator", "arguments": '{"expression": "5210 - 1874"}'}
EXAMPLE = [
    {"role": "user", "content": f"A baker has 5210 rolls and sells 1874. How many rolls are left? {REQUEST}"},
    {"role": "assistant", "tool_calls": [{"id": "example", "type": "function", "function": EXAMPLE_CALL}]},
    {"role": "tool", "tool_call_id": "example", "content": "3336"},
    {"role": "assistant", "content": r"The answer is \boxed{3336}."},
]


async def run(task, base_url):
    """It knows nothing of training: any OpenAI-compatible address will do."""
    messages = [*EXAMPLE, {"role": "user", "content": f"{task['question']} {REQUEST}"}]
    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        while True:
            completion = await client.chat.completions.create(
                model="policy", messages=messages, tools=[{"type": "function", "function": TOOL}]
            )
            messages.append(reply := completion.choices[0].message)
            if not reply.tool_calls:
                return reply.content
            messages += [
                {"role": "tool", "tool_call_id": call.id, "content": calculate(call.function.arguments)}
                for call in reply.tool_calls
            ]


def calculate(arguments):
    try:
        return calculator(str(json.loads(arguments)["expression"]))
    except (KeyError, ValueError) as error:
        return f"Error: {error}"


def problem(rng, split):
    a, b = 2 * rng.randrange(2500, 5000) + (split == "test"), rng.randrange(1000, 5000)
    question, answer = rng.choice(
        [
            (f"A shop has {a} pears and sells {b}. How many pears are left?", a - b),
            (f"A shop has {a} pears and gets {b} more. How many pears does it have?", a + b),
            (f"What is {a} times {b}?", a * b),
        ]
    )
    return {"question": question, "answer": str(answer)}


toolgym.register("me/Agent-v0", AgentEnv, data=problem, agent=run, verifier=exact(boxed()))
