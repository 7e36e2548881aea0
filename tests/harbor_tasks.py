"""Small tasks in Harbor's format, one for each feature. Harbor itself can run them too."""

import importlib.metadata
import os
import shutil

import gymnasium as gym
import pytest

from support import call

IMAGE = os.environ.get("TOOLGYM_SANDBOX_IMAGE", "python:3.12-slim")
BASE = f"FROM {IMAGE}\nWORKDIR /app\n"
COMPOSE = "environment/docker-compose.yaml"


def paying(condition):
    return f"#!/bin/sh\nif {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def solving(command):
    return f"#!/bin/sh\n{command}\n"


def step(name, condition, command):
    return {
        f"steps/{name}/instruction.md": f"Do the {name} part.",
        f"steps/{name}/tests/test.sh": paying(condition),
        f"steps/{name}/solution/solve.sh": solving(command),
    }


CHECK = paying('[ "$(cat /app/out)" = right ]')
PLAIN = {
    "instruction.md": "Do it.",
    "task.toml": "",
    "environment/Dockerfile": BASE,
    "tests/test.sh": CHECK,
    "solution/solve.sh": solving("echo right > out"),
}

# It counts, over any of MCP's three transports, and needs only the standard library.
COUNTER = """\
import http.server, json, os, queue, sys

count, events = 0, queue.Queue()
TOOLS = [
    {"name": name, "description": f"The {name} tool.", "inputSchema": {"type": "object"}}
    for name in ("add", "crash", "hang", "shell")
]

def answer(request, token=None):
    global count
    method, parameters, result = request["method"], request.get("params", {}), {}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "counter", "version": "1"}}
        result = {"protocolVersion": parameters["protocolVersion"], **about}
    elif method == "tools/list":
        result = {"tools": TOOLS}
    elif method == "tools/call":
        if parameters["name"] == "crash":
            os._exit(1)
        if parameters["name"] == "hang":
            return None
        count += parameters["name"] == "add"
        with open("/tmp/count", "w") as file:
            file.write(str(count))
        result = {"content": [{"type": "text", "text": token or str(count)}], "isError": False}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) if "id" in request else None

class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, text="", kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path != "/sse":
            return self.reply(200, str(count)) if self.path == "/count" else self.reply(405)
        self.reply(200, "event: endpoint\\ndata: /messages\\n\\n", "text/event-stream")
        while True:
            self.wfile.write(f"event: message\\ndata: {events.get()}\\n\\n".encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = answer(request, self.headers["X-Token"])
        if text and self.path == "/messages":
            text = events.put(text)
        self.reply(200, text) if text else self.reply(202)

if sys.argv[1] == "stdio":
    print("a stray line", flush=True)
    for line in sys.stdin:
        if text := answer(json.loads(line)):
            print(text, flush=True)
else:
    http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""
ADD = '{"id": 1, "method": "tools/call", "params": {"name": "add"}}'
FETCH = (
    "python3 -c 'import sys, urllib.request as web; "
    "print(web.urlopen(sys.argv[1], *map(str.encode, sys.argv[2:])).read().decode())'"
)
WITH_COUNTER = {
    COMPOSE: """
services:
  main:
    depends_on: {counter: {condition: service_healthy}}
  counter:
    build: ./counter
    expose: ["8000"]
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('localhost', 8000))"]
      interval: 1s
      retries: 30
""",
    "environment/counter/Dockerfile": BASE + 'COPY counter.py .\nCMD ["python3", "counter.py", "http"]\n',
    "environment/counter/counter.py": COUNTER,
    "tests/test.sh": paying(f'[ "$({FETCH} http://counter:8000/count)" = 1 ]'),
    "solution/solve.sh": solving(f"{FETCH} http://counter:8000/mcp '{ADD}'"),
}
SERVER = '[[environment.mcp_servers]]\nname = "counter"\n'
THREE_STEPS = {
    "task.toml": '[[steps]]\nname = "first"\n[[steps]]\nname = "second"\n[[steps]]\nname = "third"\n',
    **step("first", "[ -e one ]", "touch one"),
    **step("second", "[ -e two ]", "touch two"),
    **step("third", "[ -e three ]", "touch three"),
}

FEATURES = {
    "plain": {},
    "uploaded environment": {
        "task.toml": f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/app"',
        "environment/Dockerfile": None,
        "environment/words/word": "right",
        "solution/solve.sh": solving("cp words/word out"),
    },
    "tests in an image": {
        "task.toml": 'artifacts = ["/app/out"]\n[verifier]\nenvironment_mode = "separate"',
        "tests/Dockerfile": BASE + "COPY . /tests/\n",
    },
    "several rewards": {
        "tests/test.sh": f"""{CHECK}cd /logs/verifier
echo '{{"reward": '$(cat reward.txt)', "lines": 7}}' > reward.json
"""
    },
    "binary solution": {
        "solution/data/bytes": bytes(range(256)) * 200,
        "solution/solve.sh": solving("cp /solution/data/bytes out"),
        "tests/bytes": bytes(range(256)) * 200,
        "tests/test.sh": paying("cmp /tests/bytes out"),
    },
    "chmod": {
        "environment/Dockerfile": BASE + "COPY --chmod=755 say /usr/bin/say\n",
        "environment/say": solving("echo right"),
        "solution/solve.sh": solving("say > out"),
    },
    "lenient copy": {
        "environment/Dockerfile": BASE + "COPY word other .\n",
        "environment/word": "right",
        "environment/other": "",
        "solution/solve.sh": solving("cp word out"),
    },
    "heredoc": {
        "environment/Dockerfile": BASE + "RUN <<EOF\necho right > word\nchmod 644 word\nEOF\n",
        "solution/solve.sh": solving("cp word out"),
    },
    "healthcheck": {
        "task.toml": '[environment.healthcheck]\ncommand = "test -e word"\ninterval_sec = 1\nretries = 30',
        "environment/Dockerfile": BASE + 'COPY start /start\nENTRYPOINT ["sh", "/start"]\n',
        "environment/start": '(sleep 2; echo right > word) &\nexec "$@"\n',
        "solution/solve.sh": solving("cp word out"),
    },
    "steps": {
        **THREE_STEPS,
        "task.toml": """
[[steps]]
name = "first"
min_reward = 1
[[steps]]
name = "second"
verifier.env = {WORD = "given"}
healthcheck.command = "test -e prepared"
""",
        "tests/shared": "",
        "steps/second/workdir/word": "given",
        "steps/second/workdir/setup.sh": "mv word prepared",
        **step("second", '[ -e /tests/shared ] && [ "$(cat two)" = "$WORD" ]', "cp prepared two"),
    },
    "compose": WITH_COUNTER,
    "mcp over stdio": {
        "task.toml": SERVER + 'transport = "stdio"\ncommand = "python3"\nargs = ["counter.py", "stdio"]',
        "environment/Dockerfile": BASE + "COPY counter.py .\n",
        "environment/counter.py": COUNTER,
        "tests/test.sh": paying('[ "$(cat /tmp/count)" = 1 ]'),
        "solution/solve.sh": solving(f"echo '{ADD}' | python3 counter.py stdio"),
    },
    "mcp over http": {
        **WITH_COUNTER,
        "task.toml": SERVER + 'transport = "streamable-http"\nurl = "http://counter:8000/mcp"\n',
    },
    "mcp over sse": {**WITH_COUNTER, "task.toml": SERVER + 'url = "http://counter:8000/sse"\n'},
}


def write_task(folder, files):
    """Write `files` over the plain task's. None leaves a file out."""
    for name, content in (PLAIN | files).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def add_pytest(context):
    """Copy our pytest into a build context, as builds have no network. Return the Dockerfile's lines."""
    for name in ("pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and file.suffix != ".pyc":
                (context / "site" / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.locate(), context / "site" / file)
    return "COPY site /site\nENV PYTHONPATH=/site\nRUN python3 -m pytest --help\n"


@pytest.fixture
def make(tmp_path):
    """Writes a task folder and opens it."""
    envs = []

    def open_task(config="", files=None, **settings):
        write_task(tmp_path / "task", {"task.toml": config} | (files or {}))
        envs.append(gym.make("toolgym/Terminal-v0", data=tmp_path, **settings))
        envs[-1].reset()
        return envs[-1]

    yield open_task
    for env in envs:
        env.close()


def use(env, tool="shell", **arguments):
    return env.step(call(tool, **arguments))[0][0]["content"]


def shell(env, command):
    return use(env, command=command)


def finish(env, solves=False):
    """End each step that is left, with or without its reference. Return the reward and the info."""
    while True:
        if solves:
            env.step(env.unwrapped.solution())
        _, reward, is_over, _, info = env.step("Done.")
        if is_over:
            return reward, info
