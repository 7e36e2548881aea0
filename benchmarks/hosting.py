"""Steps a second through `toolgym host` and `Remote-v0`, when the policy and the tool take no time.

The host is a second process on this machine. An episode is seven calls and an answer, and no episode of the
first wave steps until the host holds them all. With --restart, the host is killed halfway and started again.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import httpx
import psutil
from agent_loop import ID, TURNS, Instant

from toolgym_agent import rollout


class Host:
    def __init__(self, sessions: int) -> None:
        self._sessions = sessions
        self.url = "http://127.0.0.1:0"

    def start(self) -> None:
        command = [sys.executable, "-m", "toolgym_cli", "host", f"agent_loop:{ID}"]
        command += ["--port", self.url.rpartition(":")[2], "--max-sessions", str(self._sessions)]
        self.process = psutil.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()

    def restart(self) -> None:
        self.close()
        self.start()

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


class AllAtOnce(Instant):
    """Holds back its first replies until every slot has asked, and notes how many episodes the host has."""

    def __init__(self, host: Host, slots: int) -> None:
        self._host, self._waiting, self._all_asked = host, slots, asyncio.Event()
        self.held = 0

    async def reply(self, episode, *, max_tokens, seed):
        self._waiting -= 1
        if not self._waiting:
            async with httpx.AsyncClient(trust_env=False) as client:
                self.held = (await client.get(f"{self._host.url}/metadata")).json()["sessions"]
            self._all_asked.set()
        await self._all_asked.wait()
        return await super().reply(episode, max_tokens=max_tokens, seed=seed)


def measure(slots: int, count: int, restart: bool) -> dict[str, float]:
    (host := Host(slots)).start()
    with closing(host), closing(gym.make_vec("toolgym/Remote-v0", slots, url=host.url)) as envs:
        asyncio.run(rollout(envs, first_wave := AllAtOnce(host, slots), [0] * slots))
        ended = []

        def on_episode(episode) -> None:
            ended.append(episode)
            if restart and len(ended) == count // 2:
                host.restart()

        started, client_cpu, host_cpu = time.perf_counter(), time.process_time(), host.cpu_seconds()
        episodes = asyncio.run(rollout(envs, Instant(), [0] * count, on_episode=on_episode))
        steps = count * TURNS
        figures = {
            "at_once": first_wave.held,
            "steps_a_second": round(steps / (time.perf_counter() - started)),
        }
        figures["client_cpu_ms_a_step"] = round((time.process_time() - client_cpu) / steps * 1000, 3)
        if restart:
            figures["episodes_begun_again"] = sum(episode.retries > 0 for episode in episodes)
        else:
            figures["host_cpu_ms_a_step"] = round((host.cpu_seconds() - host_cpu) / steps * 1000, 3)
    assert all(episode.reward == 1 for episode in episodes)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=512)
    parser.add_argument("--episodes", type=int, default=4096)
    parser.add_argument("--restart", action="store_true")
    options = parser.parse_args()
    print(json.dumps(measure(options.slots, options.episodes, options.restart)))


if __name__ == "__main__":
    main()
