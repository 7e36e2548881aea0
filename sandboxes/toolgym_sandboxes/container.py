"""A sandbox that is a whole container of a task's own image, for terminal tasks."""

import io
import itertools
import tarfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from toolgym import InputError
from toolgym.arguments import Seconds, checked
from toolgym_sandboxes.connection import Connection, OutputLimitError
from toolgym_sandboxes.interface import MIB, Backend, Container, FilesError, Spec
from toolgym_sandboxes.sandbox import DEFAULT_TIMEOUT, Result, Sandbox

MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument
_MAX_OUTPUT = MIB
_PROCESSES = 1024
_STOP_SECONDS = 20
# The first process has a user of its own. Even a root agent then cannot hold its input open, which would keep
# the container alive after toolgym exits.
_IDLE_USER = 65533
_IDLE = ("sh", "-c", "while read -r _; do :; done")
PRINT_INPUT = (
    "if command -v cat >/dev/null; then cat; else "
    'while IFS= read -r line; do printf "%s\\n" "$line"; done; printf %s "$line"; fi'
)
# The file is unlinked before it is printed, since the host may stop reading before the end.
_SHOW_AND_REMOVE = f'{{ rm -f "$1" 2>/dev/null; {PRINT_INPUT}; }} <"$1"'
# Output goes through a file: a background service that held the runtime's pipe would die at its next write.
_RUN = (
    "echo $$; shell=$(command -v bash) || shell=sh; log=$1; command=$2; shift 2; "
    '"$shell" -c "$command" "$shell" "$@" >"$log" 2>&1 </dev/null; status=$?; '
    f'set -- "$log"; {_SHOW_AND_REMOVE}; exit $status'
)
_STOP = f'kill -9 -"$2" 2>/dev/null; {_SHOW_AND_REMOVE}'

Files = Mapping[str, tuple[int, bytes]]  # each absolute path's mode and content


class ContainerSandbox(Sandbox):
    """It is writable, has the image's users, and is removed at `close`. `spec` has fields of `Spec`.

    The image needs only `sh`, so there is no `run_python`, `session` or `stdin`. The backend copies the
    files, since the agent may have replaced any program. Paths are absolute.
    It shares the network of the container `beside`.
    """

    def __init__(
        self, backend: Backend, *, memory_mb: int, beside: Container | None = None, **spec: Any
    ) -> None:
        self.container = (beside.start_beside if beside else backend.start)(
            Spec(
                command=_IDLE,
                user=_IDLE_USER,
                writable=True,
                processes=_PROCESSES,
                memory_mb=memory_mb,
                shared_memory_mb=min(memory_mb // 4, 64),  # it holds the output files, and counts as memory
                **spec,
            )
        )
        super().__init__(self.container, Container.close)
        self._logs = map("/dev/shm/.output-{}".format, itertools.count())

    @checked
    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str = "",
        timeout: Seconds = DEFAULT_TIMEOUT,
        arguments: Sequence[str] = (),
        user: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Result:
        """Run a program, or a string with bash or else sh. Both of its streams come back as `stdout`."""
        if stdin:
            raise InputError("stdin needs a sandbox from a SandboxPool")
        log, user = next(self._logs), user or self.container.image_user
        script = [command] if isinstance(command, str) else ['"$@"', *command]
        connection, exit_code = self.container.execute(
            ["sh", "-c", _RUN, "sh", log, *script, *arguments], user, environment or {}
        )
        output, limit = _read_all(connection, timeout)
        process, newline, rest = output.partition(b"\n")
        if not process.isdigit():  # the runtime's error message: the shell or the working folder is gone
            process, rest = b"", output
        if limit == "time" and process and newline:
            connection, _ = self.container.execute(["sh", "-c", _STOP, "sh", log, process.decode()], user, {})
            rest = _read_all(connection, _STOP_SECONDS)[0] or rest
        self.container.require_running()
        stdout = rest[:_MAX_OUTPUT].decode(errors="replace")
        return Result(137 if limit else exit_code(), stdout, "", limit, ended=True)

    def put(self, path: str, content: bytes | str) -> None:
        self.put_files({path: (0o644, content.encode() if isinstance(content, str) else content)})

    def get(self, path: str) -> bytes:
        if path not in (files := self.get_files(path, _MAX_OUTPUT)):
            raise FileNotFoundError(f"there is no regular file {path}")
        return files[path][1]

    def put_files(self, files: Files) -> None:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for path, (mode, content) in files.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size, entry.mode = len(content), mode & 0o777
                archive.addfile(entry, io.BytesIO(content))
        self.container.upload(packed.getvalue())

    def get_files(self, path: str, max_bytes: int) -> Files:
        """Return the regular files at or under `path`."""
        packed = io.BytesIO()
        for chunk in self.container.download(path):
            packed.write(chunk)
            if packed.tell() > max_bytes + MIB:
                raise FilesError(f"{path} is over {max_bytes // MIB} MiB")
        if not packed.tell():
            return {}
        packed.seek(0)
        with tarfile.open(fileobj=packed, mode="r:") as archive:
            files = ((entry, archive.extractfile(entry)) for entry in archive if entry.isfile())
            parent = PurePosixPath(path).parent
            return {str(parent / entry.name): (entry.mode, file.read()) for entry, file in files if file}

    def reset_folder(self, path: str, source: Path | None = None, mode: int = 0o777) -> None:
        """Make `path` an empty folder, or a copy of `source` that root owns."""
        self.put(path, b"")  # a file replaces an existing folder, whereas a folder would be merged with it
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            folder = tarfile.TarInfo(path.strip("/"))
            folder.type, folder.mode = tarfile.DIRTYPE, mode
            archive.addfile(folder)
            for child in sorted(source.iterdir()) if source else ():
                archive.add(child, f"{folder.name}/{child.name}", filter=_owned_by_root)
        self.container.upload(packed.getvalue())

    def put_folder(self, path: str, source: Path, *, keep_modes: bool = True) -> None:
        """Add what `source` holds to the folder `path`. Root owns the copies."""

        def owned(entry: tarfile.TarInfo) -> tarfile.TarInfo:
            mode = entry.mode & 0o777 if keep_modes else 0o755
            _owned_by_root(entry).mode = mode
            return entry

        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for child in sorted(source.iterdir()):
                archive.add(child, str(PurePosixPath(path, child.name)), filter=owned)
        self.container.upload(packed.getvalue())

    def is_root(self, user: str | None) -> bool:
        return (user or self.container.image_user).partition(":")[0] in ("0", "root")


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mode = 0, 0, "", "", 0o755
    return entry


def _read_all(connection: Connection, timeout: float) -> tuple[bytes, Literal["time", "output"] | None]:
    """Return a process's output, and the limit that cut it short, if any."""
    deadline = time.monotonic() + timeout
    with closing(connection):
        try:
            while True:
                connection.receive(deadline, _MAX_OUTPUT)
        except (EOFError, ConnectionError):
            return bytes(connection.received), None
        except (TimeoutError, OutputLimitError) as error:
            return bytes(connection.received), "time" if isinstance(error, TimeoutError) else "output"
