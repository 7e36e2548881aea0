"""Servers on loopback for the tests of remote tasks, and ways to play against them."""

import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

from toolgym_agent.serving.http import listen
from toolgym_cli.hosting.app import host_server
from toolgym_cli.hosting.task import HostedTask

REMOTE = "toolgym/Remote-v0"


@contextmanager
def serving(server, port=0):
    """Run a uvicorn server on a thread, and give its URL."""
    listener, url = listen("127.0.0.1", port, None)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def hosted(task_id, *, port=0, key=None, max_sessions=64, idle_timeout=60, timeout=60, **kwargs):
    with closing(HostedTask(task_id, kwargs, max_sessions, timeout)) as task:
        task.open()
        with serving(host_server(task, key, idle_timeout), port) as url:
            yield url


@contextmanager
def server_process(*command, **options):
    """Give the process, and the address that it prints first."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = next((line.strip() for line in process.stdout if line.startswith("http://")), None)
            assert url, "the server ended before it printed its address"
            yield process, url
        finally:
            process.kill()


def host_process(*arguments, key=""):
    command = sys.executable, "-m", "toolgym_cli", "host", *arguments, "--port=0"
    return server_process(*command, cwd=Path(__file__).parent, env=os.environ | {"TOOLGYM_API_KEY": key})


def port_of(url):
    return int(url.rpartition(":")[2])


def rewards_of(env, actions, **reset):
    env.reset(**reset)
    return [env.step(action)[1] for action in actions]


def train_briefly(model, folder, task_id, *settings, **kwargs):
    """Return each step's episodes."""
    from learning import episodes_of
    from toolgym_trainer import load_recipe, train

    common = "steps=2", "tasks_per_step=2", "group_size=4", "eval.tasks=2", "env.max_reply_tokens=16"
    arguments = (f"env.kwargs.{name}={value}" for name, value in kwargs.items())
    overrides = [f"model={model}", f"env.id={task_id}", "optimizer.learning_rate=0.01", *common, *arguments]
    train(load_recipe(None, [*overrides, *settings]), folder)
    return episodes_of(folder)
