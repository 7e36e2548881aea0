"""Runs an agent's program in a sandbox, and passes its HTTP requests out as files, since there is no network.

It runs under the sandbox's Python, so it keeps to Python 3.6. For each event it writes a line to the pipe
`events`: a request's number, or `exit` and its status.
"""

import itertools
import json
import os
import socketserver
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
_TICKS_TO_RETELL = 3000
_numbers = itertools.count()


class _Server(socketserver.ThreadingMixIn, HTTPServer):
    daemon_threads = True

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # its parent would look up a host name


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        number = str(next(_numbers))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        (_FOLDER / number).write_bytes(f"{self.command} {self.path}\n".encode() + body)
        reply = _FOLDER / f"{number}.reply"
        _tell(number, reply)
        head, _, content = reply.read_bytes().partition(b"\n")
        reply.unlink()
        status, _, kind = head.decode().partition(" ")
        self.send_response(int(status))
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self) -> None:
        self.do_POST()


def _tell(event: str, reply: Path) -> None:
    """It is told again until there is a reply, since a reader may be stopped just as it has read."""
    for tick in itertools.count():
        if reply.exists():
            return
        if tick % _TICKS_TO_RETELL == 0:
            with (_FOLDER / "events").open("w") as events:
                events.write(f"{event}\n")
        time.sleep(0.01)


def main() -> None:
    settings = json.loads((_FOLDER / "settings").read_bytes().decode())
    os.mkfifo(str(_FOLDER / "events"))
    os.open(str(_FOLDER / "events"), os.O_RDWR)  # held, so that a line waits for its reader
    server = _Server(("127.0.0.1", 0), _Handler)
    child = os.fork()
    if child:
        print(child)
        return
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    threading.Thread(target=server.serve_forever).start()
    url = f"http://127.0.0.1:{server.server_address[1]}/v1"
    variables = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL"), url)
    variables.update(OPENAI_API_KEY="none", ANTHROPIC_API_KEY="none", TOOLGYM_PROMPT=settings["prompt"])
    with (_FOLDER / "log").open("w") as log:
        try:
            status = subprocess.call(
                ["sh", "-c", settings["command"]],
                env=dict(os.environ, **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except (OSError, ValueError) as error:
            log.write(str(error))
            status = 126
    _tell(f"exit {status}", _FOLDER / "never")


if __name__ == "__main__":
    main()
