"""A real `toolgym serve` process, and Tinker's data."""

import contextlib
import gc
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import tinker
from tinker.lib.internal_client_holder import InternalClientHolder

KEY = "tml-any-key-at-all"


@dataclass
class Server:
    url: str
    model: str
    state: Path
    log: Path
    process: subprocess.Popen

    def connect(self, key=KEY, **kwargs):
        return tinker.ServiceClient(base_url=self.url, api_key=key, **kwargs)

    def http(self, key=KEY):
        return httpx.Client(
            base_url=f"{self.url}/api/v1/", headers={"X-API-Key": key}, timeout=120, trust_env=False
        )

    @property
    def environment(self):
        return {"TINKER_BASE_URL": self.url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0"}


@contextlib.contextmanager
def serve(model, folder, *arguments, limits=None, **environment):
    """`limits` changes the server's constants, so that a test need not wait for minutes or send gigabytes."""
    start = f"from toolgym_tinker.server import limits; vars(limits).update({limits or {}})\n"
    start += "from toolgym_cli.main import main; main()"
    state, log = folder / "state", folder / "server.log"
    command = [
        sys.executable,
        "-c",
        start,
        "serve",
        "--model",
        model,
        "--port",
        "0",
        "--state",
        state,
        *arguments,
    ]
    with (
        log.open("a") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=os.environ | environment
        ) as process,
    ):
        url = None
        try:
            url = process.stdout.readline().strip()
            assert url, log.read_text()
            yield Server(url, model, state, log, process)
        finally:
            process.kill()
            close_clients_of(url)


def close_clients_of(url):
    """A client that outlives its server logs failed heartbeats in later tests. The cookbook closes none."""
    gc.unfreeze()  # or those made by earlier modules would not be listed
    for holder in gc.get_objects():
        if type(holder) is InternalClientHolder and holder._base_url == url:
            holder.close()


def shifted(tokens, **inputs):
    arrays = {name: np.asarray(values, np.float32) for name, values in inputs.items()}
    return tinker.Datum(
        tinker.ModelInput.from_ints(tokens[:-1]), {"target_tokens": np.array(tokens[1:]), **arrays}
    )


def logprobs_of(client, tokens):
    return (
        client.forward([shifted(tokens)], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
    )


def learn(client, tokens, rate=0.01):
    client.forward_backward([shifted(tokens)], "cross_entropy")
    return client.optim_step(tinker.AdamParams(learning_rate=rate)).result()
