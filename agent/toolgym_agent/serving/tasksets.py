"""Tasksets of verifiers 0.4. The library runs its own agent program, which calls the model at a URL."""

import asyncio
import functools
import json
import os
import weakref
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any, Self

from toolgym import InfrastructureError, InputError, Task, Verdict
from toolgym.data.sources import Rows, numbered
from toolgym.errors import describe
from toolgym.lookup import import_library
from toolgym_agent.serving.agent_env import AgentEnv

ENDLESS_TASKS = 10_000
_HOSTED = ("prime", "modal", "e2b")
_NO_JUDGE = "http://127.0.0.1:1/give-the-judge-a-base-url"
_CLOSING_SECONDS = 30


class TasksetEnv(AgentEnv):
    """What `toolgym/Verifiers-v0` is when verifiers 0.4 is installed. Its arguments are explained there."""

    def __init__(
        self,
        environment: str | None = None,
        *,
        args: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        answer_form: str = "{}",
        zero_on_error: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(environment, str):
            raise InputError("with verifiers 0.4, this task needs environment=, an installed taskset's id")
        if zero_on_error:
            raise InputError("zero_on_error needs verifiers 0.3, since 0.4 scores no episode that failed")
        block = {**(config or {}), "taskset": {**(args or {}), "id": environment}}
        self._loaded = _load(json.dumps(block, sort_keys=True))
        defaults: dict[str, Any] = {"solution": functools.partial(_solution, answer_form)}
        super().__init__(self._loaded.rows, agent=self._play, **defaults | kwargs)

    def judge(self, result: Any) -> Verdict:
        scores = {name: own.score for name, own in result.rewards.items() if own}
        parts = {name: value for name, value in {**result.metrics, **scores}.items() if value is not None}
        return Verdict(result.reward, result.stop_condition or "", parts=parts)

    def close(self) -> None:
        super().close()
        self._loaded.release(self)

    def _needs_verifier(self) -> bool:
        return False

    async def _play(self, task: Task, base_url: str) -> Any:
        await self._loaded.serve(self)
        client = _library("configs.client").EvalClientConfig(base_url=base_url, api_key_var="TOOLGYM_API_KEY")
        context = _library("clients").ModelContext("policy", client)
        episode = await self._loaded.env.run_episode(self._loaded.tasks[task["idx"]], context)
        if not episode.ok:
            errors = (error for own in (episode, *episode.traces) for error in own.errors)
            cause = next((f"{error.type}: {error.message[-300:]}" for error in errors), "it gave no cause")
            raise InfrastructureError(f"the taskset failed: {cause}")
        if len(episode.traces) != 1:
            raise InputError(
                f"the taskset ran its agent {len(episode.traces)} times in one episode, not once"
            )
        return episode.traces[0]


class _Loaded:
    """An environment and its tasks. Its servers run while any env that has played is still open."""

    def __init__(self, env: Any, name: str) -> None:
        self.env = env
        self.tasks = list(env.taskset if env.taskset.bounded else env.taskset.take(ENDLESS_TASKS))
        self.rows = Rows(numbered([task.data.model_dump(mode="json") for task in self.tasks], name), name)
        self._users: weakref.WeakSet[TasksetEnv] = weakref.WeakSet()
        self._serving: tuple[asyncio.Task[None], asyncio.Future[None]] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def serve(self, user: TasksetEnv) -> None:
        self._users.add(user)
        if not self._serving or self._serving[0].done():
            ready = asyncio.get_running_loop().create_future()
            self._serving = asyncio.create_task(self._hold(ready)), ready
        holding, ready = self._serving
        await asyncio.wait([holding, ready], return_when=asyncio.FIRST_COMPLETED)
        if holding.done():
            holding.result()

    def release(self, user: TasksetEnv) -> None:
        self._users.discard(user)
        if self._serving and not self._users:
            holding, self._serving = self._serving[0], None
            holding.get_loop().call_soon_threadsafe(holding.cancel)
            ended = asyncio.run_coroutine_threadsafe(asyncio.wait([holding]), holding.get_loop())
            futures.wait([ended], _CLOSING_SECONDS)

    async def _hold(self, ready: asyncio.Future[None]) -> None:
        async with self.env.serving():
            ready.set_result(None)
            await asyncio.Event().wait()


def _library(module: str) -> Any:
    return import_library(f"verifiers.v1.{module}", "verifiers>=0.4,<0.5")


def _solution(form: str, task: Task) -> str:
    return form.replace("{}", task.text("answer"))


@functools.cache
def _load(settings: str) -> _Loaded:
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_JUDGE)  # or a judge with no URL would be a hosted one
    loaders, block = _library("utils.loaders"), json.loads(settings)
    name = block["taskset"]["id"]
    try:
        config = loaders.resolve_env_config(block)
        if len(harnesses := config.agent_harnesses()) != 1:
            raise InputError(f"it has {len(harnesses)} agents, and only one can be trained")
        ((role, harness),) = harnesses.items()
        if "runtime" not in block.get(role, {}) and getattr(config, role).runtime.type in _HOSTED:
            kinds = loaders.harness_class(harness.id), loaders.taskset_class(name).task_type()
            is_harmless = not (kinds[0].EXECUTES_CODE or any(kind.NEEDS_CONTAINER for kind in kinds))
            runtime = {"type": "subprocess" if is_harmless else "docker"}
            config = loaders.resolve_env_config(block | {role: {**block.get(role, {}), "runtime": runtime}})
        for place in _hosted_runtimes(config.model_dump(mode="json"), "config"):
            raise InputError(f"{place} is a hosted service; set its type to docker or subprocess")
        return _Loaded(loaders.load_environment(config), name)
    except Exception as error:
        raise InputError(f"cannot load the taskset {name}: {describe(error)}") from error


def _hosted_runtimes(value: Any, place: str) -> Iterator[str]:
    if isinstance(value, dict) and place.endswith("runtime") and value.get("type") in _HOSTED:
        yield place
    parts = dict(enumerate(value)) if isinstance(value, list) else value
    for key, inner in parts.items() if isinstance(parts, dict) else ():
        yield from _hosted_runtimes(inner, f"{place}.{key}")
