"""An agent's program at work in a checkout. `relay.py` is its other end."""

import importlib.resources
import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from toolgym import InfrastructureError
from toolgym_sandboxes import SandboxExhaustedError
from toolgym_tasks.repo.checkout import Checkout

# From a method, a path and a body, to a status, a content type and a body.
Forward = Callable[[str, str, bytes], tuple[int, str, bytes]]

_WAIT_SECONDS = 30
_REQUEST = re.compile(rb"(GET|POST) /v1((?:/\w+)+)(?:\?\S*)?\n")
_NOT_FOUND = 404, "text/plain", b"only the model is served here"


def run_program(checkout: Checkout, command: str, prompt: str, forward: Forward) -> str:
    """Return how it ended. The model's commands can reach the relay's files, so they may hold anything."""
    folder = f"{checkout.scratch}/.relay-{secrets.token_hex(4)}"
    checkout.write(
        f"{folder}/relay.py", importlib.resources.files(__package__).joinpath("relay.py").read_bytes()
    )
    checkout.write(f"{folder}/settings", json.dumps({"command": command, "prompt": prompt}).encode())
    started = checkout.run(f'"$(command -v python3 || echo python)" -I {folder}/relay.py', _WAIT_SECONDS)
    if not (relay := started.stdout.strip()).isdigit():
        raise InfrastructureError(f"the sandbox cannot serve the model on its loopback: {relay[-200:]}")
    wait = f"kill -0 {relay} && read -r event <{folder}/events && echo $event"
    answered, seen = "", set()
    with suppress(SandboxExhaustedError, OSError):
        while True:
            result, answered = checkout.run(answered + wait, _WAIT_SECONDS), ""
            if (event := result.stdout.strip()) in seen:
                continue
            if re.fullmatch(r"\d{1,9}", event):
                seen.add(event)
                sent, path = checkout.read(f"{folder}/{event}") or b"", f"{folder}/{event}"
                head = _REQUEST.match(sent)
                status, kind, body = (
                    forward(head[1].decode(), head[2].decode(), sent[head.end() :]) if head else _NOT_FOUND
                )
                checkout.write(path, f"{status} {kind}\n".encode() + body)
                answered = f"mv {path} {path}.reply; "
            elif event == "exit 0":
                return ""
            elif result.limit != "time":
                log = checkout.run(f"tail -c 500 {folder}/log", _WAIT_SECONDS).stdout.strip()
                return f"it ended with {event:.100}: {log}"
    return "it broke its sandbox"
