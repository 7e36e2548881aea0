"""Noticing that an HTTP server has restarted.

A NeMo Gym server accepts its old cookies after a restart, and scores the state that it lost as a wrong
answer. A TCP connection cannot outlive the server's process, so one is kept busy while episodes run.
"""

import functools
import http.client
import os
import threading
import time
from contextlib import suppress

import httpx

from toolgym.errors import InfrastructureError
from toolgym_tasks.remote.server import Server, tls

_PING_SECONDS = 1.0  # uvicorn closes a connection that is idle for five


class RestartWatch:
    def __init__(self, server: Server) -> None:
        self._server = server
        url = httpx.URL(server.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        # httpx would replace a broken connection without a word.
        self._connection = (
            http.client.HTTPSConnection(url.host, port, timeout=server.timeout, context=tls())
            if url.scheme == "https"
            else http.client.HTTPConnection(url.host, port, timeout=server.timeout)
        )
        self._path = url.raw_path.decode().rstrip("/") + "/health"  # a 404 serves as well
        self._lock = threading.Lock()
        self._breaks = 0
        self._episodes: set[object] = set()
        self._is_pinging = False

    def enter(self, episode: object) -> int:
        """Return how often the connection has broken so far."""
        with self._lock:
            try:
                self._ping()
            except InfrastructureError:  # it lapses while no episode runs
                self._ping()
            self._episodes.add(episode)
            if not self._is_pinging:
                self._is_pinging = True
                threading.Thread(target=self._keep_busy, name="toolgym-restarts", daemon=True).start()
            return self._breaks

    def require_unbroken(self, since: int) -> None:
        with self._lock:
            with suppress(InfrastructureError):
                self._ping()
            if self._breaks != since:
                raise InfrastructureError(
                    f"{self._server.url} may have restarted, and lost the episode's state"
                )

    def leave(self, episode: object) -> None:
        self._episodes.discard(episode)

    def _keep_busy(self) -> None:
        while True:
            time.sleep(_PING_SECONDS)
            with self._lock:
                if not self._episodes:
                    self._is_pinging = False
                    self._connection.close()
                    return
                with suppress(InfrastructureError):
                    self._ping()

    def _ping(self) -> None:
        try:
            try:
                self._connection.request("GET", self._path, headers=self._server.headers())
                (response := self._connection.getresponse()).read()
            except (OSError, http.client.HTTPException) as error:
                raise self._server.unreachable(error) from error
            self._server.check_status(response.status)
        except InfrastructureError:
            self._breaks += 1
            self._connection.close()
            raise


def watch_of(server: Server) -> RestartWatch:
    return _watch(server, os.getpid())


@functools.cache
def _watch(server: Server, process: int) -> RestartWatch:
    return RestartWatch(server)
