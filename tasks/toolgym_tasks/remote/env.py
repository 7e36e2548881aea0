"""`toolgym/Remote-v0`: finding out what a server is, and making the env that speaks to it."""

from collections.abc import Callable, Sequence
from typing import Any

from toolgym import ChatEnv, InputError, Task
from toolgym.arguments import Count, Flag, Seconds, Text, checked
from toolgym.data.fields import Columns
from toolgym.data.load import Data
from toolgym.env import Probes
from toolgym.errors import require_choice, require_extra
from toolgym_tasks.remote.base import contact
from toolgym_tasks.remote.nemo import NemoEnv, require_resource_server
from toolgym_tasks.remote.server import RefusedError, Server, base_url
from toolgym_tasks.remote.wire import Hosted

_ON_THE_HOST = ("data", "columns", "solution", "max_tool_output")
_FOR_OPENENV = {"show", "model_errors"}


@checked
def remote_env(
    url: Text | None = None,
    *,
    protocol: str = "openenv",
    data: Data | None = None,
    columns: Columns | None = None,
    show: Sequence[str] | None = None,
    model_errors: Sequence[str] | None = None,
    timeout: Seconds = 600.0,
    wait: Seconds = 60.0,
    split: str | None = None,
    system_prompt: Text | None = None,
    max_turns: Count | None = None,
    max_tool_output: Count | None = None,
    solution: Callable[[Task], str] | None = None,
    probes: Callable[[Task], Probes] | None = None,
    skip_bad_rows: Flag | None = None,
    render_mode: str | None = None,
    images: Flag | None = None,
) -> ChatEnv:
    """A task that `toolgym host`, an OpenEnv server or a NeMo Gym resource server plays.

    The arguments that are not listed here are `ChatEnv`'s.

    Args:
        url: The server's address. Its key, if it has one, is in `TOOLGYM_REMOTE_KEY`.
        protocol: "openenv", which `toolgym host` speaks too, or "nemo".
        data: For NeMo Gym, its rows. For OpenEnv, rows with `reset` arguments, a `question`, or both.
        show: The fields of an OpenEnv observation that the model sees. By default, all but `metadata`.
        model_errors: Texts by which an OpenEnv env's exception is known to be about the model's action.
        timeout: Seconds to wait for one answer.
        wait: Seconds for which a new episode waits for a server that is down or full.
    """
    require_choice("protocol", protocol, ("openenv", "nemo"))
    if url is None:
        raise InputError("this task needs url=, such as url=http://127.0.0.1:8000")
    address = base_url(url)
    server = Server(address.removesuffix("/ws") if protocol == "openenv" else address, timeout, wait)
    options: dict[str, Any] = {
        "data": data,
        "columns": columns,
        "show": show,
        "model_errors": model_errors,
        "split": split,
        "system_prompt": system_prompt,
        "max_turns": max_turns,
        "max_tool_output": max_tool_output,
        "solution": solution,
        "probes": probes,
        "skip_bad_rows": skip_bad_rows,
        "render_mode": render_mode,
        "images": images,
    }
    given = {name: value for name, value in options.items() if value is not None}
    if show is not None and not (isinstance(show, Sequence) and all(isinstance(name, str) for name in show)):
        raise InputError(f"show must be a list of field names, not {show!r:.80}")
    if protocol == "openenv":
        return _openenv_env(server, given)
    for name in given.keys() & _FOR_OPENENV:
        raise InputError(f"{name} applies only to protocol=openenv")
    if data is None:
        raise InputError("protocol=nemo needs data=, rows with responses_create_params")
    return NemoEnv(contact(server, require_resource_server), **given)


def _openenv_env(server: Server, given: dict[str, Any]) -> ChatEnv:
    require_extra("remote", "protocol=openenv", ["websockets"])
    from toolgym_tasks.remote.hosted import HostedEnv, Listing
    from toolgym_tasks.remote.openenv import OpenEnvEnv

    known = contact(server, _describe_openenv)
    if not isinstance(known.description, Listing):
        return OpenEnvEnv(known, **given)
    for name in given.keys() & _FOR_OPENENV:
        raise InputError(f"{server.url} is a toolgym host, which sends chat messages: {name} does not apply")
    for name in (name for name in _ON_THE_HOST if name in given):
        raise InputError(f"{server.url} is a toolgym host, so give {name} to `toolgym host` and not here")
    return HostedEnv(known, **given)


def _describe_openenv(server: Server) -> object:
    from toolgym_tasks.remote.hosted import read_listing
    from toolgym_tasks.remote.openenv import Schemas

    metadata = server.request("/metadata")
    if metadata.status == 200 and (hosted := server.read(dict[str, Any], metadata.text).get("toolgym")):
        return read_listing(server, server.read(Hosted, hosted))
    if (schemas := server.request("/schema")).status != 200:
        raise RefusedError(
            f"{server.url}/schema answered {schemas.status}, so it is no OpenEnv server; "
            "for NeMo Gym, give protocol=nemo"
        )
    return server.read(Schemas, schemas.text)
