"""The server as one application: its routes and key, its start and stop, and its periodic cleanup."""

import asyncio
import dataclasses
import logging
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple

import platformdirs
from fastapi import Depends, FastAPI, HTTPException, Request

from toolgym.errors import InputError, describe
from toolgym_agent.serving import http
from toolgym_agent.serving.http import listen, quiet_server
from toolgym_tinker.server import limits
from toolgym_tinker.server.pool import BASE
from toolgym_tinker.server.prompts import Prompts
from toolgym_tinker.server.routes import (
    connecting,
    forward_backward,
    openai,
    records,
    sampling,
    training,
    transfers,
)
from toolgym_tinker.server.service import Options, Service, TheService
from toolgym_tinker.server.store import Store
from toolgym_trainer import make_backend
from toolgym_trainer.config.recipe import Hardware, load_recipe, read_hardware
from toolgym_trainer.modeling.pretrained import inspect_model
from toolgym_trainer.run.folder import model_location
from toolgym_trainer.samplers.vllm.adapters import VllmAdapters
from toolgym_trainer.system.process import many_sockets

logger = logging.getLogger(__name__)

_TIDY_SECONDS = 10
KEY_PREFIX = "tml-"


class _Settings(NamedTuple):
    hardware: Hardware
    image_kwargs: dict[str, Any]


def serve(options: Options, settings: Iterable[str], on_ready: Callable[[str], None]) -> None:
    """Serve until a signal comes. `on_ready` gets the address."""
    if options.key and not options.key.startswith(KEY_PREFIX):
        raise InputError(f"TOOLGYM_API_KEY must begin with {KEY_PREFIX}")
    read = _read_settings([*settings])
    sys.setswitchinterval(0.001)  # or each socket call would wait 5 ms for the model's thread
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that cleanup runs
    listener, address = listen(options.host, options.port, options.key)
    with listener, many_sockets():
        asyncio.run(_serve(options, read, listener, lambda: on_ready(address)))


def _read_settings(settings: list[str]) -> _Settings:
    of_images = [setting for setting in settings if re.match(r"image_kwargs[.=]", setting)]
    hardware = read_hardware(setting for setting in settings if setting not in of_images)
    return _Settings(hardware, load_recipe(None, of_images).image_kwargs if of_images else {})


async def _serve(
    options: Options, settings: _Settings, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    async with AsyncExitStack() as stack:
        service = await _open_service(stack, options, settings)
        server = quiet_server(make_app(service))
        stack.callback(asyncio.create_task(_tidy(service)).cancel)
        stack.push_async_callback(service.futures.cancel, "")
        on_ready()
        await server.serve([listener])


async def _open_service(stack: AsyncExitStack, options: Options, settings: _Settings) -> Service:
    location, (hardware, image_kwargs) = model_location(options.model), settings
    backend = make_backend(hardware.backend.name, location, hardware.backend.kwargs)
    pretrained = inspect_model(location)
    # Loading the processor checks the settings, before the weights load.
    may_see = image_kwargs or not pretrained.why_no_images
    sees = may_see and not pretrained.renderer(image_kwargs=image_kwargs).why_no_images
    default_state = (
        platformdirs.user_data_path("toolgym") / "tinker" / re.sub(r"\W+", "-", options.name).strip("-")
    )
    state = (options.state or default_state).expanduser().absolute()
    store = stack.enter_context(closing(Store(state, options.name)))
    stack.push_async_callback(backend.close)
    if hardware.sampler.name == "vllm":
        sizes = options.max_rank, pretrained.context_length
        on_vllm = VllmAdapters(backend, location, hardware, *sizes, image_kwargs if sees else None)
        backend = await on_vllm.start(stack, state)
        pretrained = dataclasses.replace(pretrained, context_length=on_vllm.sampler.context_length)
    prompts = Prompts(pretrained, image_kwargs)
    service = Service(**vars(options), pretrained=pretrained, prompts=prompts, backend=backend, store=store)
    async with service.pool.use(BASE):
        logger.info("Serving %s (%s). Its state is in %s.", options.name, backend.description, state)
    return service


async def _tidy(service: Service) -> None:
    while True:
        await asyncio.sleep(_TIDY_SECONDS)
        try:
            await service.tidy()
        except Exception as error:  # noqa: BLE001  a full disk must not end the tidying for good
            logger.warning("Could not tidy up: %s", describe(error))


def make_app(service: Service) -> FastAPI:
    app = http.new_app(body_bytes=limits.BODY_BYTES, openai_prefix="/oai/")
    app.state.service = service
    keyed = [Depends(_admit)]
    for routes in (sampling, connecting, training, forward_backward, transfers, records):
        app.include_router(routes.router, prefix="/api/v1", dependencies=keyed)
    app.include_router(openai.router, prefix="/oai/api/v1", dependencies=keyed)
    app.include_router(transfers.keyless)
    app.add_api_route("/api/v1/healthz", _health)
    return app


async def _admit(request: Request, service: TheService) -> None:
    key = http.given_key(request)
    if service.key:
        http.require_key(key, service.key, "set TINKER_API_KEY to the server's TOOLGYM_API_KEY")
    elif not key.startswith(KEY_PREFIX):
        raise HTTPException(401, f"give any key that begins with {KEY_PREFIX}")
    elif not http.is_loopback(request.url.hostname or ""):  # guards against DNS rebinding
        raise HTTPException(403, "with no TOOLGYM_API_KEY, this server answers only as localhost")


async def _health() -> dict[str, str]:
    return {"status": "ok"}
