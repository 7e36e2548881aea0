"""The policy that --model and --base-url name."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from toolgym import ChatVectorEnv, InputError
from toolgym_agent import EndpointPolicy, Policy, TokenPolicy


@asynccontextmanager
async def open_policy(
    model: str, base_url: str | None, temperature: float, envs: ChatVectorEnv, tasks: Sequence[int]
) -> AsyncIterator[Policy]:
    """A local model's weights load only once the tasks' prompts are known to fit."""
    if base_url is not None:
        api_key = os.environ.get("OPENAI_API_KEY")
        async with EndpointPolicy(base_url, model, api_key=api_key, temperature=temperature) as policy:
            yield policy
        return

    from toolgym_trainer.extra import require_train_extra

    require_train_extra()
    from toolgym_trainer import make_backend
    from toolgym_trainer.pretrained import inspect_model
    from toolgym_trainer.run_folder import RunFolder
    from toolgym_trainer.task_plan import check_prompts

    template_kwargs = None
    if (run := RunFolder(Path(model))).config.is_file():
        if not run.saved_step:
            raise InputError(f"the run in {model} has no checkpoint yet")
        model, template_kwargs = str(run.checkpoint(run.saved_step)), run.recipe().template_kwargs
    pretrained = inspect_model(model)
    renderer = pretrained.renderer(template_kwargs)
    check_prompts(envs, tasks, renderer, pretrained.context_length)
    backend = make_backend("local", model, {})
    try:
        sampler = await backend.open()
        yield TokenPolicy(
            sampler, renderer, context_length=pretrained.context_length, temperature=temperature
        )
    finally:
        await backend.close()
