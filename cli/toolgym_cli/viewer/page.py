"""The viewer's page: served on loopback, or written as one file with all of its data."""

import base64
import hashlib
import importlib.resources
import json
from contextlib import suppress
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import parse_qs

from toolgym.errors import InputError, describe
from toolgym_cli.viewer.runs import Runs
from toolgym_trainer.system import files

_MODULES = ("common", "data", "address", "summary", "curves", "charts", "episodes", "tokens", "group", "main")
_SCRIPTS = ("vendor/chart.umd.min.js", *(f"{name}.js" for name in _MODULES))
_OPENING = b"<!doctype html>\n<!-- toolgym view -->"


def page(*, live: bool) -> str:
    """Its policy lets no script run but these, and nothing load from elsewhere."""
    assets = importlib.resources.files(__package__) / "assets"
    html, style, *scripts = (
        assets.joinpath(name).read_text("utf-8") for name in ("page.html", "style.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        f"base-uri 'none'; form-action 'none'; connect-src '{'self' if live else 'none'}'"
    )
    return Template(html).substitute(
        policy=policy, style=style, script=script, source="server" if live else "file"
    )


def as_json(value: Any) -> str:
    """JSON has no NaN or Infinity, so those become strings that `Number` reads."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return as_json(json.loads(json.dumps(value), parse_constant=str))


def write_page(runs: Runs, path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path} exists, and toolgym view did not write it; name another file")
    with files.atomically(path) as unfinished, unfinished.open("w", encoding="utf-8", newline="") as file:
        file.write(page(live=False))
        for key, value in runs.everything():
            text = as_json(value).replace("<", "\\u003c")  # so that nothing in it can end its element
            file.write(f'<script type="application/json" id="data/{escape(key)}">{text}</script>\n')


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _OPENING.startswith(file.read(len(_OPENING)))


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _resource(runs: Runs, key: str, text: str) -> str:
    try:
        return as_json(runs.read(key, text))
    except KeyError:
        return as_json({"fault": "That is no longer part of these runs."})
    except (InputError, OSError, ValueError) as error:
        return as_json({"fault": describe(error)})


def make_server(runs: Runs, port: int) -> ThreadingHTTPServer:
    """`/data?key=A&key=B` gives a list of those resources. `&text=` says what the page is searching for."""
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
            path, _, query = self.path.partition("?")
            if path == "/":
                return HTTPStatus.OK, "text/html", html
            if path != "/data":
                return HTTPStatus.NOT_FOUND, "text/plain", "That is not part of these runs."
            asked = parse_qs(query)
            answers = (_resource(runs, key, asked.get("text", [""])[0]) for key in asked.get("key", ()))
            return HTTPStatus.OK, "application/json", f"[{','.join(answers)}]"

        def log_message(self, *_: Any, **__: Any) -> None:
            """The page asks every two seconds."""

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from error
