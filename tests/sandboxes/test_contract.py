"""What every confined back end promises."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import containers_of, eventually, pods_of, processes_with
from toolgym import InfrastructureError
from toolgym_sandboxes import Limits, SandboxExhaustedError, SandboxPool

LIMITS = Limits(memory_mb=128, processes=16, disk_mb=8, output_mb=1)


@pytest.fixture(
    scope="module", params=["local", "docker", pytest.param("kubernetes", marks=pytest.mark.long)]
)
def backend(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def pool(backend):
    with SandboxPool(backend, limits=LIMITS) as pool:
        yield pool


@pytest.fixture
def sandbox(pool):
    with pool.open() as sandbox:
        yield sandbox


@pytest.fixture
def nap():
    """A command that no other process on the machine is running."""
    return f"sleep 600.{random.SystemRandom().randrange(10**9)}"


def test_a_command_has_input_two_outputs_and_a_status(sandbox):
    result = sandbox.run("cat; echo é >&2; exit 3", stdin="中" * 200_000)
    assert (result.stdout, result.stderr, result.exit_code, result.limit) == ("中" * 200_000, "é\n", 3, None)
    assert sandbox.run(["echo", "$HOME; x"]).stdout == "$HOME; x\n"
    assert sandbox.run(["no-such-program"]).exit_code == 127
    assert sandbox.run("kill -9 $$").exit_code == 137
    assert sandbox.run("true", stdin="unread" * 100_000).exit_code == 0


@pytest.mark.parametrize(
    "code",
    [
        "print(__name__, input())",
        "print(open(0).read(), open('/dev/stdin').read())",
        "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read()); sys.exit(4)",
        "import sys; sys.exit('words')",
        "import threading, time; threading.Thread(target=lambda: [time.sleep(0.1), print('late')]).start()",
        "import atexit; atexit.register(print, 'bye')",
        "out = open(1, 'w'); out.write('unflushed')",
        "out = open(1, 'w')\ndef main(): out.write('unflushed')\nmain()",
        "def f(x: int): pass\nprint(f.__annotations__, hash('a'))",
        "import concurrent.futures as c\nwith c.ProcessPoolExecutor(2) as p: print(*p.map(abs, [-1]))",
        "def f():\n    1 / 0\nf()",
        "def f(:",
        "exit()",
    ],
)
def test_a_warm_fork_behaves_like_a_new_interpreter(sandbox, code):
    sandbox.put("main.py", code)
    warm, plain = sandbox.run_python(code, stdin="é\n"), sandbox.run(["python3", "main.py"], stdin="é\n")
    assert (warm.stdout, warm.exit_code) == (plain.stdout, plain.exit_code)
    assert warm.stderr.splitlines()[-1:] == plain.stderr.splitlines()[-1:]
    assert "toolgym" not in warm.stderr


def test_a_python_session_keeps_its_state_until_it_ends(sandbox):
    session, other = sandbox.session("python"), sandbox.session("python")
    assert session.run("x = 6\nprint('a')\nx * 7").stdout == "a\n42\n"
    failed = session.run("input()")
    assert (failed.exit_code, failed.ended, "EOFError" in failed.stderr) == (1, False, True)
    assert (session.run("x").stdout, other.run("x").exit_code) == ("6\n", 1)
    stopped = session.run("print('so far', flush=True)\nwhile True: pass", timeout=0.5)
    assert (stopped.stdout, stopped.limit, stopped.ended) == ("so far\n", "time", True)
    assert "NameError" in session.run("x").stderr


def test_a_shell_session_keeps_its_state_until_it_ends(sandbox):
    session = sandbox.session("shell")
    session.run('mkdir a; cd a; name="it\'s"')
    assert session.run("echo 'unclosed").exit_code != 0
    assert session.run("cat; printf '%s' $name $PWD; false").stdout == "it's/tmp/a"
    assert (session.run("exit 5").exit_code, session.run("pwd").stdout) == (5, "/tmp\n")


def test_files_go_in_and_out(sandbox):
    sandbox.put("a/b c.bin", bytes(range(256)))
    sandbox.run(
        "cp 'a/b c.bin' copy; mkfifo pipe; ln -s /proc/self/status link; head -c 2000000 /dev/zero > big"
    )
    assert sandbox.get("/tmp/copy") == bytes(range(256))
    for path in ("missing", "pipe", "link", "big", "a", "\0"):
        with pytest.raises(OSError, match="Errno"):
            sandbox.get(path)
    with pytest.raises(OSError, match="Errno"):
        sandbox.put("/usr/x", "text")


def test_there_is_no_network(sandbox, backend):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = (
            f"import socket; print(socket.if_nameindex()); socket.create_connection({server.getsockname()})"
        )
        result = sandbox.run_python(code)
    if backend == "kubernetes":  # a pod always has an interface
        assert "Error" in result.stderr
        api = "os.environ['KUBERNETES_SERVICE_HOST'], os.environ['KUBERNETES_SERVICE_PORT']"
        reached = sandbox.run_python(f"import os, socket; socket.create_connection(({api}), 1)")
        assert reached.stderr.splitlines()[-1].startswith(("PermissionError", "TimeoutError"))
    else:
        assert "ConnectionRefusedError" in result.stderr
        assert "eth" not in result.stdout


def test_the_users_files_variables_and_processes_are_out_of_sight(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("USERS_SECRET", "hidden")
    (tmp_path / "secret").write_text("hidden")
    with SandboxPool(backend) as pool, pool.open() as sandbox:
        assert sandbox.run(["cat", str(tmp_path / "secret"), __file__]).stdout == ""
        seen = sandbox.run("env; cat /proc/*/environ /proc/*/cmdline").stdout
        assert "hidden" not in seen
        assert "pytest" not in seen
        assert int(sandbox.run("id -u").stdout) in (
            range(20_000, 65_000) if backend == "kubernetes" else [65534]
        )
        writable = sandbox.run(r"find / -path /proc -prune -o -maxdepth 2 -type d -writable -print").stdout
        assert set(writable.split()) - {"/dev/mqueue"} == {"/tmp", "/dev/shm"}


def test_time_and_output_are_limited(sandbox, nap):
    assert sandbox.run(f"trap '' TERM; {nap} & {nap}", timeout=0.3).limit == "time"
    assert eventually(lambda: not processes_with(nap))
    result = sandbox.run("yes")
    assert (result.limit, len(result.stdout)) == ("output", 2**20)


def test_memory_is_limited_for_one_process_and_for_all(sandbox):
    assert "MemoryError" in sandbox.run_python("bytearray(200 * 2**20)").stderr
    assert sandbox.run_python("print(len(b'x' * 60 * 2**20))").exit_code == 0
    hold = "python3 -c \"import time; x = b'x' * 80 * 2**20; time.sleep(3); print('held')\" & "
    assert sandbox.run(hold * 5 + "wait", timeout=30).stdout.count("held") < 3
    assert sandbox.run("echo alive").stdout == "alive\n"


def test_processes_are_limited(sandbox):
    code = "import os, time\nfor n in range(99):\n    print(n, flush=True)\n    os.fork() or time.sleep(60)"
    result = sandbox.run_python(code)
    assert "BlockingIOError" in result.stderr
    assert 10 <= int(result.stdout.split()[-1]) <= LIMITS.processes


def test_disk_is_limited(sandbox):
    assert "No space" in sandbox.run("for n in 1 2 3; do head -c 5000000 /dev/zero > $n; done").stderr
    with pytest.raises(OSError, match=str(errno.ENOSPC)):
        sandbox.put("more", b"x" * 5_000_000)
    assert "PermissionError" in sandbox.run_python("import os; os.memfd_create('uncounted')").stderr


@pytest.mark.parametrize(
    "mess",
    [
        "echo x > a; echo x > /dev/shm/a; touch /dev/mqueue/a",
        "mkdir -p a/b; chmod 0 a/b a",
        "chmod 500 /tmp",
        "python3 -c \"import os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')\"",
    ],
)
def test_each_episode_starts_clean(pool, mess, nap):
    with pool.open() as sandbox:
        sandbox.run(f"setsid {nap} & {mess}")
        sandbox.session("python").run("import math; math.pi = 3")
        assert eventually(lambda: processes_with(nap))
    assert eventually(lambda: not processes_with(nap), 10)  # closing does not wait for the cleaning
    with pool.open() as sandbox:
        assert (
            sandbox.run("find /tmp /dev/shm /dev/mqueue -mindepth 1; touch new && echo fine").stdout
            == "fine\n"
        )
        assert sandbox.run_python("import math; print(math.pi > 3)").stdout == "True\n"


def test_a_job_cannot_reach_its_supervisors(sandbox):
    for attempt in (
        "open('/proc/1/mem', 'rb')",
        "open(f'/proc/{os.getppid()}/fd/1', 'w')",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, 1, 19)",
    ):
        assert "PermissionError" in sandbox.run_python(f"import os, resource; {attempt}").stderr
    assert sandbox.run("kill -9 1; kill -STOP 1; kill -INT 1; echo alive").stdout == "alive\n"


@pytest.mark.parametrize("command", ["kill -9 -1; sleep 5", "kill -STOP $PPID", "kill -INT $PPID; sleep 5"])
def test_code_that_brings_its_sandbox_down_has_failed(pool, command):
    with pool.open() as sandbox:
        for _ in range(2):
            with pytest.raises(SandboxExhaustedError):
                sandbox.run(command)
    with pool.open() as sandbox:
        assert sandbox.run("echo new").stdout == "new\n"


def test_a_sandbox_killed_from_outside_is_an_infrastructure_error(backend, nap):
    with SandboxPool(backend) as pool, pool.open() as sandbox, ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, nap.split(), timeout=60)
        (job,) = eventually(lambda: processes_with(nap))
        job.parent().parent().kill()
        with pytest.raises(InfrastructureError, match="the sandbox died"):
            running.result()
        with pool.open() as another:
            assert another.run("true").exit_code == 0


def test_a_worker_outlives_the_thread_that_started_it_and_a_fork(backend):
    pools = []
    thread = threading.Thread(target=lambda: pools.append(SandboxPool(backend)))
    thread.start()
    thread.join()
    with pools[0] as pool, pool.open() as sandbox:
        if not (child := os.fork()):
            pool.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert sandbox.run("echo alive").stdout == "alive\n"


@pytest.mark.parametrize("ending", ["exception", "SIGINT", "SIGKILL"])
def test_nothing_is_left_when_the_parent_ends(backend, ending, nap):
    program = f"""
import signal, threading
from toolgym_sandboxes import SandboxPool
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = SandboxPool({backend!r})
idle, busy = pool.open(), pool.open()
nap = input()
idle.run("setsid " + nap + " &")
threading.Thread(target=lambda: busy.run(nap.split(), timeout=600), daemon=True).start()
input()
1 / 0
"""
    options = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", program], **options) as parent:
        parent.stdin.write(nap + "\n")
        assert eventually(lambda: len(processes_with(nap)) == 2)
        family = psutil.Process(parent.pid).children(recursive=True)
        if ending == "exception":
            parent.stdin.write("\n")
        else:
            parent.send_signal(getattr(signal, ending))
        parent.wait(60)
    assert eventually(lambda: not processes_with(nap))
    assert eventually(lambda: not any(map(is_alive, family)))
    assert backend != "docker" or eventually(lambda: not containers_of(parent.pid))
    assert backend != "kubernetes" or eventually(lambda: not pods_of(parent.pid))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
