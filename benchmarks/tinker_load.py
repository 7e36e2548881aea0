"""The Tinker server under load, on a tiny model: a crowd of samples, large uploads, and many rounds."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import httpx
import psutil
import tinker

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from serving import KEY, Server, learn, serve, shifted
from support import save_tiny_model

CLIENTS, SAMPLES = 8, 512
PROMPT = [*range(1, 33)]


def beat(url: str, stop: Path) -> list[float]:
    """In a process of its own, so that the clients' work is not counted."""
    seconds = []
    with httpx.Client(base_url=f"{url}/api/v1/", headers={"X-API-Key": KEY}, timeout=60) as http:
        session = http.post(
            "create_session", json={"tags": [], "user_metadata": None, "sdk_version": ""}
        ).json()
        while not stop.exists():
            seconds.append(
                http.post("session_heartbeat", json=session).raise_for_status().elapsed.total_seconds()
            )
            time.sleep(0.05)
    return seconds


def with_heartbeats(server: Server, work: Callable[[], dict]) -> dict:
    stop = server.log.with_name(f"stop-{time.time()}")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(Server.__name__.lower).result()
        beats, started = process.submit(beat, server.url, stop), time.perf_counter()
        try:
            result = work() | {"seconds": round(time.perf_counter() - started, 1)}
        finally:
            stop.touch()
        return result | {
            "heartbeats": len(beats.result()),
            "slowest_heartbeat": round(max(beats.result()), 3),
        }


def crowd(server: Server, uploads: int) -> dict:
    services = [server.connect() for _ in range(CLIENTS)]
    clients = [
        each.create_lora_training_client(server.model, 2 + 2 * n).result() for n, each in enumerate(services)
    ]
    for client in clients:
        learn(client, PROMPT)
    samplers = [client.save_weights_and_get_sampling_client().result() for client in clients]
    # 3.3 MB. Its prefix tree is one sequence, so that the bytes are the load, and not the model's work.
    batch = [shifted([*range(250)] * 4, weights=[1.0] * 999)] * 206

    def work() -> dict:
        params = tinker.SamplingParams(max_tokens=64, stop=[])
        passes = [clients[n % CLIENTS].forward_backward(batch, "cross_entropy") for n in range(uploads)]
        futures = [
            samplers[n % CLIENTS].sample(tinker.ModelInput.from_ints([*PROMPT, n % 250]), 1, params)
            for n in range(SAMPLES)
        ]
        whole = sum(len(future.result().sequences[0].tokens) == 64 for future in futures)
        return {
            "samples": whole,
            "uploads": sum(len(each.result().loss_fn_outputs) == len(batch) for each in passes),
        }

    result = with_heartbeats(server, work)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda service: service.close("success").result(), services))
    return result


def rounds(server: Server, count: int) -> dict:
    process, memory = psutil.Process(server.process.pid), {}
    with server.connect() as service:
        client = service.create_lora_training_client(server.model, 128).result()
        for number in range(1, count + 1):
            learn(client, PROMPT, 1e-5)
            sampler = client.save_weights_and_get_sampling_client().result()
            sampler.sample(
                tinker.ModelInput.from_ints(PROMPT), 2, tinker.SamplingParams(max_tokens=8)
            ).result()
            if number % (count // 10) == 0:
                memory[number] = round(process.memory_info().rss / 2**20, 1)
        disk = sum(file.stat().st_size for file in server.state.rglob("*") if file.is_file())
    return {"mib_after_round": memory, "disk_mib": round(disk / 2**20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uploads", type=int, default=208)
    parser.add_argument("--rounds", type=int, default=1000)
    arguments = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    for work in (
        lambda on: crowd(on, 0),
        lambda on: crowd(on, arguments.uploads),
        lambda on: rounds(on, arguments.rounds),
    ):
        with (
            tempfile.TemporaryDirectory() as folder,
            serve(save_tiny_model(Path(folder), "qwen2"), Path(folder)) as server,
        ):
            print(json.dumps(work(server)), flush=True)


if __name__ == "__main__":
    main()
