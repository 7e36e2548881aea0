"""`toolgym host`"""

import asyncio
import os
import signal
import sys
from contextlib import closing, redirect_stdout, suppress
from typing import Annotated

from typer import Option

from toolgym.errors import require_extra
from toolgym_cli.options import Host, Port, TaskArguments, TaskId
from toolgym_cli.terminal import note
from toolgym_trainer.config.parsing import parse_overrides


def host(
    task_id: TaskId,
    arguments: TaskArguments = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    max_sessions: Annotated[int, Option(min=1, max=10_000, help="The most episodes at once.")] = 1024,
    idle_timeout: Annotated[
        float, Option(min=0.001, help="Seconds after which a silent client is disconnected.")
    ] = 1800.0,
    timeout: Annotated[float, Option(min=0.001, help="Seconds for one reset or step of the task.")] = 600.0,
) -> None:
    """Serve a task over OpenEnv's protocol, and print its address once it is ready."""
    require_extra("remote", "toolgym host", ["fastapi", "uvicorn", "websockets"])
    from toolgym_agent.serving.http import listen
    from toolgym_cli.hosting.app import MAX_CONNECTIONS, host_server
    from toolgym_cli.hosting.task import HostedTask

    key = os.environ.get("TOOLGYM_API_KEY") or None
    task = HostedTask(task_id, parse_overrides(arguments or ()), max_sessions, timeout)
    listen(host, port, key)[0].close()  # so that a refusal comes before the data loads
    _allow_open_files(2 * MAX_CONNECTIONS)
    with closing(task):
        with redirect_stdout(sys.stderr):
            task.open()
        server = host_server(task, key, idle_timeout)
        listener, url = listen(host, port, key)
        # uvicorn raises the signal again once it has stopped, which would end the process with its envs open.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        print(url, flush=True)
        note(f"Clients need toolgym/Remote-v0 url={url}{' and TOOLGYM_REMOTE_KEY' if key else ''}", "bold")
        with redirect_stdout(sys.stderr):  # whoever read the address may read no more
            asyncio.run(server.serve([listener]))


def _allow_open_files(count: int) -> None:
    """The usual limit of 1,024 is less than a socket for each session."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
