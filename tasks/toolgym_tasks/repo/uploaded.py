"""A checkout that is copied into a pooled sandbox. It needs no image of its own, and no git."""

import base64
import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePosixPath

from toolgym import InfrastructureError
from toolgym_sandboxes import Result, Sandbox
from toolgym_tasks.repo.checkout import (
    FIRST_COMMIT,
    MAX_CHANGED_FILES,
    MAX_FILE_BYTES,
    Checkout,
    UnreadableError,
    ended,
    pytest_command,
)
from toolgym_tasks.repo.issue import Issue, is_relative
from toolgym_tasks.repo.outcomes import Outcomes, Reporter, read_report
from toolgym_tasks.repo.patches import patched
from toolgym_tasks.repo.project import Changes, File, Project, digest_of, packed

_SECONDS = 120
_ROOT, _SITE = "repo", ".site"
_ENTER = f"""site=$PWD/{_SITE}; cd {_ROOT} || exit
export PYTHONPATH="$PWD/src:$PWD:$site${{PYTHONPATH:+:$PYTHONPATH}}" """
_TEST = f"""site=${{PWD%/*}}/{_SITE}; sh "$site/tests.sh" "$site" >"$site/log" 2>&1; status=$?
tail -c 2000 "$site/log"; exit $status"""
_UNPACK = f"""mkdir {_ROOT} && tar -xf project -C {_ROOT} && rm -f -- project "$@" &&
tar -xf changes && rm changes"""
_COMMIT = f"git init -q && git add -Af && {FIRST_COMMIT}"
_CHANGES = f"""
import base64, hashlib, json, os, sys
known, changes = json.load(sys.stdin), {{}}
caches = ".git", "__pycache__", ".pytest_cache", ".hypothesis"
for parent, folders, files in os.walk("{_ROOT}"):
    folders[:] = [name for name in folders if name not in caches]
    for path in (os.path.join(parent, name) for name in files):
        if os.path.isfile(path):
            name = os.path.relpath(path, "{_ROOT}")
            digest = known.pop(name, None)
            if os.path.getsize(path) <= {MAX_FILE_BYTES}:
                content = open(path, "rb").read()
                if hashlib.sha256(content).hexdigest() != digest:
                    changes[name] = os.stat(path).st_mode, base64.b64encode(content).decode()
json.dump(dict(changes, **dict.fromkeys(known)), sys.stdout)
"""


class UploadedCheckout(Checkout):
    """`sandbox` is closed with it."""

    scratch = ".."

    def __init__(self, sandbox: Sandbox, project: Project, issue: Issue) -> None:
        self._sandbox, self._project, self._issue = sandbox, project, issue
        self._start = self._as_files(patched(issue.setup_patch, project.read), {})

    def set_up_for_the_model(self) -> None:
        self._start |= dict.fromkeys(self._issue.secrets)
        self._upload(self._start, {})
        self.run(f"command -v git && {_COMMIT}", _SECONDS)

    def original(self, path: str) -> bytes | None:
        return self._content(path, self._start)

    def run(self, command: str, timeout: float) -> Result:
        script = f'{_ENTER}; exec "$(command -v bash || echo sh)" -c "$1" 2>&1'
        return self._sandbox.run(["sh", "-c", script, "sh", command], timeout=timeout)

    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._sandbox.get(str(PurePosixPath(_ROOT, path)))
        return None

    def write(self, path: str, content: bytes) -> None:
        self._sandbox.put(str(PurePosixPath(_ROOT, path)), content)

    def apply(self, patch: str, reverse: bool = False) -> None:
        for path, content in patched(patch, self.read, reverse).items():
            if content is None:
                self.run(f"rm -- {shlex.quote(path)}", _SECONDS)
            else:
                self.write(path, content)

    def changes(self) -> Changes:
        known = self._project.digests | {
            path: file and digest_of(file[1]) for path, file in self._start.items()
        }
        known = {path: digest for path, digest in known.items() if digest}
        result = self._sandbox.run_python(_CHANGES, stdin=json.dumps(known), timeout=_SECONDS)
        try:
            found = json.loads(result.stdout).items()
            if len(found) > MAX_CHANGED_FILES:
                raise UnreadableError(f"over {MAX_CHANGED_FILES} files were changed")
            return {
                path: (int(file[0]), base64.b64decode(file[1])) if file else None
                for path, file in found
                if is_relative(path)
            }
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise UnreadableError(
                f"the changes cannot be read: {result.limit or result.stderr[-200:]}"
            ) from None

    def test(self, changes: Changes, timeout: float, trace: bool = False) -> Outcomes:
        """It runs the issue's tests, or all if it names none."""
        files = self._start | changes
        files |= self._as_files(
            patched(self._issue.test_patch, lambda path: self._content(path, files)), files
        )
        reporter = Reporter(self._issue.tests, trace)
        if fault := self._upload(files, reporter.files, may_fail=bool(changes)):
            return Outcomes(fault=f"the changes cannot be applied: {fault}")
        # The project's own options may ask for coverage, other processes or a stop at the first failure.
        configuration = b"".join(
            self.original(name) or b"" for name in ("pyproject.toml", "pytest.ini", "setup.cfg")
        )
        kept = [mode.decode() for mode in re.findall(rb"--import-mode=\w+", configuration)]
        options = [
            "-q",
            "-o",
            "addopts=",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:randomly",
            "--rootdir=.",
            *kept,
        ]
        command = self._issue.script or pytest_command(self._issue, options)
        self._sandbox.put(f"{_SITE}/tests.sh", f"{reporter.exports('$1')}\nshift\n{command}")
        result = self.run(_TEST, timeout)
        report = b""
        with suppress(OSError):
            report = self._sandbox.get(f"{_SITE}/{reporter.output}")
        return ended(read_report(report, result.stdout), result, timeout)

    def close(self) -> None:
        self._sandbox.close()

    def _content(self, path: str, changes: Changes) -> bytes | None:
        file = changes.get(path, self._project.files.get(path))
        return file[1] if file else None

    def _as_files(self, contents: Mapping[str, bytes | None], changes: Changes) -> Changes:
        def mode(path: str) -> int:
            return (changes.get(path) or self._project.files.get(path) or (0o644,))[0]

        return {
            path: None if content is None else (mode(path), content) for path, content in contents.items()
        }

    def _upload(self, changes: Changes, own: Mapping[str, bytes], may_fail: bool = False) -> str:
        """Return what went wrong. The model's changes may clash, as when a file takes a folder's place."""
        name, version = self._project.name_and_version
        folder = f"{re.sub(r'[^A-Za-z0-9]+', '_', name)}-0.dist-info"  # it may ask for its own version
        about = {f"{folder}/METADATA": f"Name: {name}\nVersion: {version}\n".encode()}
        files: dict[str, File] = {
            f"{_SITE}/{path}": (0o644, content) for path, content in (about | dict(own)).items()
        }
        files |= {f"{_ROOT}/{path}": file for path, file in changes.items() if file}
        deleted = [f"{_ROOT}/{path}" for path, file in changes.items() if not file]
        try:
            self._sandbox.put("project", self._project.archive)
            self._sandbox.put("changes", packed(files))
            result = self._sandbox.run(["sh", "-c", _UNPACK, "sh", *deleted], timeout=_SECONDS)
            fault = f"{result.limit or result.stderr.strip()[-200:]}." if result.exit_code else ""
        except OSError as error:
            fault, may_fail = f"{error}; raise disk_mb in limits=", False
        if fault and (not may_fail or "tar:" not in fault):
            raise InfrastructureError(f"the project cannot be copied into the sandbox: {fault}")
        return fault
