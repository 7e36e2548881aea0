"""The policy that --model and --base-url name."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from toolgym import ChatVectorEnv, InputError
from toolgym_agent import EndpointPolicy, Policy, TokenPolicy
from toolgym_trainer import make_backend
from toolgym_trainer.config.parsing import parse_overrides
from toolgym_trainer.rollout.preflight import check_tasks
from toolgym_trainer.run.folder import RunFolder, model_location
from toolgym_trainer.system.process import require_train_extra


def open_policy(
    model: str,
    base_url: str | None,
    temperature: float,
    timeout: float,
    body: list[str] | None,
    envs: ChatVectorEnv,
    tasks: Sequence[int],
    image_kwargs: list[str] | None = None,
    api_key_env: str = "OPENAI_API_KEY",
) -> AbstractAsyncContextManager[Policy]:
    if base_url is None:
        return local_policy(model, temperature, envs, tasks, image_kwargs)
    if image_kwargs:
        raise InputError("--image-kwargs is for a local model, since an endpoint prepares images itself")
    key, fields = os.environ.get(api_key_env), parse_overrides(body or ())
    return EndpointPolicy(
        base_url, model, api_key=key, temperature=temperature, timeout=timeout, extra_body=fields
    )


def require_model(model: str) -> None:
    """Read a local model's config and tokenizer, and none of its weights."""
    require_train_extra()
    from toolgym_trainer.modeling.pretrained import inspect_model

    inspect_model(model_location(model))


@asynccontextmanager
async def local_policy(
    model: str,
    temperature: float,
    envs: ChatVectorEnv | None = None,
    tasks: Sequence[int] = (),
    image_kwargs: list[str] | None = None,
) -> AsyncIterator[TokenPolicy]:
    """The weights load only once the tasks' prompts are known to fit."""
    require_train_extra()
    from toolgym_trainer.modeling.pretrained import inspect_model

    location = model_location(model)
    pretrained = inspect_model(location)
    run = None if location == model else RunFolder(Path(model)).recipe()
    images = (run.image_kwargs if run else {}) | parse_overrides(image_kwargs or ())
    renderer = pretrained.renderer(run.template_kwargs if run else None, images)
    if envs:
        await check_tasks(envs, tasks, renderer, pretrained.context_length)
    backend = make_backend("local", location, {})
    try:
        sampler = await backend.open()
        yield TokenPolicy(
            sampler, renderer, context_length=pretrained.context_length, temperature=temperature
        )
    finally:
        await backend.close()
