"""Serving the page and its data on loopback."""

from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from toolgym.errors import InputError, describe
from toolgym_cli.viewer.page import as_json, page
from toolgym_cli.viewer.runs import Runs


def make_server(runs: Runs, port: int) -> ThreadingHTTPServer:
    html = page(live=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, kind, text = self._answer()
            body = text.encode(errors="replace")
            with suppress(ConnectionError):  # the page has moved on
                self.send_response(status)
                self.send_header("Content-Type", f"{kind}; charset=utf-8")
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Cache-Control", "no-store")
                self.send_header("X-Content-Type-Options", "nosniff")
                self.end_headers()
                self.wfile.write(body)

        def _answer(self) -> tuple[HTTPStatus, str, str]:
            # A site could point a name of its own at this address, and then read the answers.
            if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
                return HTTPStatus.FORBIDDEN, "text/plain", "Open this page as 127.0.0.1 or localhost."
            if not (key := self.path.partition("?")[0][1:]):
                return HTTPStatus.OK, "text/html", html
            try:
                return HTTPStatus.OK, "application/json", as_json(runs.read(key))
            except KeyError:
                return HTTPStatus.NOT_FOUND, "text/plain", "That is not part of these runs."
            except (OSError, ValueError) as error:
                return HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", describe(error)

        def log_message(self, *_: Any, **__: Any) -> None:
            """The page asks every two seconds."""

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from error
