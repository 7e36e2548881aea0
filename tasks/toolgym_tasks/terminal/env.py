"""The env of terminal tasks."""

import functools
import math
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from toolgym import ChatEnv, InfrastructureError, InputError, Task, Turn, Verdict
from toolgym.arguments import Flag, Seconds, Text, checked
from toolgym.chat.messages import Message
from toolgym.env import Probes
from toolgym.tools.toolbox import DeclaredTool, Tool, ToolError, as_tool
from toolgym_sandboxes import Result
from toolgym_sandboxes.container import MAX_COMMAND_BYTES, PRINT_INPUT
from toolgym_sandboxes.interface import find_backend
from toolgym_tasks.sandboxing import show_result
from toolgym_tasks.terminal.config import McpServer
from toolgym_tasks.terminal.grading import REWARD, Grader
from toolgym_tasks.terminal.harbor import HarborTask, load_tasks
from toolgym_tasks.terminal.launching import Launcher
from toolgym_tasks.terminal.mcp import TaskServer
from toolgym_tasks.terminal.reference import cheats, solution_calls
from toolgym_tasks.terminal.trial import Trial

SHIPPED_TASKS = Path(__file__).with_name("shipped")
INSTRUCTION = "Use the tools to do this. When you have finished, reply without calling one."
_SKILLS = "Each folder in {} is a skill. Its SKILL.md says when and how to use it."
_CHUNK_CHARACTERS = MAX_COMMAND_BYTES // 4
_CREATE = 'case $1 in ?*/*) mkdir -p -- "${1%/*}" 2>/dev/null;; esac; printf %s "$2" >"$1"'
_APPEND = 'printf %s "$2" >>"$1"'


class TerminalEnv(ChatEnv):
    """Tasks in Harbor's format, done with a shell in a container. The tests grade the container's state.

    Args:
        data: A task's folder, or a folder of them. By default, three small ones.
        network: True gives the network to tasks that do not forbid it, and False to none. By default none
            has it, and a task that asks for it is refused.
        pass_env: Your environment variables that a task may read with `${NAME}`.
        command_timeout: Seconds for one command.
        reward_key: The key in reward.json that is the reward.
        sandbox: The name of a backend that runs images.
    """

    _has_one_way = False  # one more file or command is no wrong solution

    @checked
    def __init__(
        self,
        data: str | os.PathLike[str] = SHIPPED_TASKS,
        *,
        network: Flag | None = None,
        pass_env: Iterable[str] = (),
        command_timeout: Seconds = 60.0,
        reward_key: Text = REWARD,
        sandbox: Text = "docker",
        instruction: str = INSTRUCTION,
        **kwargs: Any,
    ) -> None:
        if not isinstance(data, str | os.PathLike):
            raise InputError(f"data must be a folder of Harbor tasks, not {type(data).__name__}")
        granted = frozenset([pass_env] if isinstance(pass_env, str) else pass_env)
        self._launcher = Launcher(find_backend(sandbox, needs_images=True), network, granted)
        self._grader = Grader(self._launcher, reward_key)
        self._command_timeout = command_timeout
        self._instruction = instruction
        self._current: Trial | None = None
        self._servers: dict[str, TaskServer] = {}
        self._offline_steps: dict[Path, set[int]] = defaultdict(set)
        self._seconds_left = 0.0
        tasks = load_tasks(Path(data).expanduser(), self._launcher.check)
        tools: list[Any] = [self.shell, self.read_file, self.write_file, self.edit_file]
        tools += kwargs.pop("tools", ())
        defaults: dict[str, Any] = {"verifier": self._verify, "solution": self._solve, "max_turns": 50}
        super().__init__(tasks, tools=tools, **defaults | kwargs)
        self._launcher.backend_type()  # so that a missing runtime is reported now

    def begin(self, task: Task) -> str | list[Message]:
        skills = self._trial.task.config.environment.skills_dir
        return self._open_step(task["question"], _SKILLS.format(skills) if skills else "")

    def tools_for(self, task: Task) -> Iterable[Tool]:
        """An MCP server's tool keeps its name, unless another tool has it. Then it is `server_tool`."""
        own, listed = [*super().tools_for(task)], []
        for config in self._trial.task.config.environment.mcp_servers:
            self._servers[config.name] = self._connect(config, self._trial)
            listed += [(config, tool) for tool in self._servers[config.name].list_tools()]
        if not listed:
            return own
        uses = Counter([*(as_tool(tool).name for tool in own), *(tool["name"] for _, tool in listed)])
        return own + [
            DeclaredTool(
                tool["name"]
                if uses[tool["name"]] == 1
                else re.sub(r"[^\w-]", "_", f"{server.name}_{tool['name']}"),
                tool.get("description") or "",
                tool["inputSchema"],
                functools.partial(self._call_server, server, tool["name"]),
            )
            for server, tool in listed
        ]

    def respond(self, response: str) -> Turn:
        if self._trial.advance():
            return Turn(self._open_step(self._trial.step.instruction))
        return super().respond(response)

    def end(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()
        trial, self._current = self._current, None
        if trial:
            trial.close()

    def probes(self) -> Probes:
        return {**cheats(self.task["harbor"], self._grader.reward_key), **super().probes()}

    def shell(self, command: str) -> str:
        """Run a command in a new shell, from the working folder. Files and background processes persist."""
        if len(command.encode()) > MAX_COMMAND_BYTES:
            raise ValueError(f"the command is over {MAX_COMMAND_BYTES} bytes; put it in a file")
        timeout = min(self._command_timeout, self._seconds_left)
        return show_result(self._run(command), round(timeout, 1))

    def read_file(self, path: str) -> str:
        """Read a text file."""
        return self._output_of(f'{{ {PRINT_INPUT}; }} <"$1"', path)

    def write_file(self, path: str, content: str) -> str:
        """Create or replace a text file."""
        for start in range(0, len(content) or 1, _CHUNK_CHARACTERS):
            self._output_of(_APPEND if start else _CREATE, path, content[start : start + _CHUNK_CHARACTERS])
        return f"Wrote {len(content)} characters."

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replace the one place in a file where `old` stands."""
        content = self.read_file(path)
        if "\N{REPLACEMENT CHARACTER}" in content or "\0" in content:
            raise ValueError("the file is not UTF-8 text, and would be damaged")
        if (count := content.count(old)) != 1:
            raise ValueError(f"`old` must stand in the file once, and stands there {count} times")
        self.write_file(path, content.replace(old, new))
        return "Edited."

    def __getstate__(self) -> dict[str, Any]:
        if self._current and self._current.has_started:
            raise InputError("a terminal episode cannot be copied once its container has started")
        return dict(vars(self))

    @property
    def _trial(self) -> Trial:
        harbor: HarborTask = self.task["harbor"]
        self._current = self._current or Trial(harbor, self._grader, self._offline_steps[harbor.folder])
        return self._current

    def _open_step(self, *paragraphs: str) -> str:
        self._seconds_left = self._trial.step.timeout_sec or math.inf
        return "\n\n".join(filter(None, [*paragraphs, self._instruction])).strip()

    @contextmanager
    def _agents_time(self) -> Iterator[float]:
        """Yield one command's timeout, and charge the step for the time that it takes."""
        if self._seconds_left <= 0:
            raise TimeoutError("the task's time is used up; reply without a call to finish")
        started = time.monotonic()
        try:
            yield min(self._command_timeout, self._seconds_left)
        finally:
            self._seconds_left -= time.monotonic() - started

    def _run(self, command: str, *arguments: str) -> Result:
        if any("\0" in text or len(text.encode()) > MAX_COMMAND_BYTES for text in (command, *arguments)):
            raise ValueError("the text holds a NUL character, or is too long")
        sandbox = self._trial.deployment().main
        with self._agents_time() as timeout:
            return sandbox.run(command, arguments=arguments, timeout=timeout, user=self._trial.step.user)

    def _connect(self, server: McpServer, trial: Trial) -> TaskServer:
        return TaskServer(server, self._launcher.expand(server.headers), trial.deployment(), trial.step.user)

    def _call_server(self, server: McpServer, name: str, arguments: dict[str, Any]) -> object:
        try:
            with self._agents_time() as timeout:
                return self._servers[server.name].call(name, arguments, timeout)
        except InfrastructureError as error:
            # The agent can end a server, and must not escape a low reward that way. So the episode is
            # unscored only if a container has died, or if a fresh one cannot reach the server either.
            self._trial.deployment().require_running()
            with self._trial.control() as control, closing(self._connect(server, control)) as fresh:
                fresh.list_tools()
            raise ToolError(str(error)) from error

    def _output_of(self, command: str, *arguments: str) -> str:
        result = self._run(command, *arguments)
        if result.limit or result.exit_code:
            raise OSError(f"it went over the {result.limit} limit" if result.limit else result.stdout)
        return result.stdout

    def _verify(self, response: str, task: Task) -> Verdict:
        return self._trial.verdict()

    def _solve(self, task: Task) -> str:
        harbor: HarborTask = task["harbor"]
        step = self._current.step if self._current else harbor.steps[0]
        return solution_calls(step, self._launcher.expand(harbor.config.solution.env))
