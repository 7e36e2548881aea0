"""A checkout in a task's own image, as the public sets have it. The image needs bash, git and tar."""

import io
import re
import shlex
import tarfile
from contextlib import suppress
from pathlib import PurePosixPath

from toolgym import InputError
from toolgym_sandboxes import Result
from toolgym_sandboxes.container import ContainerSandbox
from toolgym_sandboxes.interface import MIB, FilesError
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
from toolgym_tasks.repo.outcomes import END, EXIT, START, LogParser, Outcomes, Reporter, read_log, read_report
from toolgym_tasks.repo.project import Changes

_SECONDS = 600
_MAX_BYTES = 64 * MIB
_OWN = "/var/tmp/.toolgym"
_FIND = """for root in /testbed "/$1" "$PWD"; do [ -e "$root/.git" ] && printf %s "$root" && exit; done
exit 1"""
_ACTIVATE = (
    "for own in /opt/miniconda3/envs/testbed /opt/conda/envs/testbed $PWD/.venv; "
    "do [ -d $own/bin ] && PATH=$own/bin:$PATH; done"
)
# SWE-bench's images have one commit of their own on top of the base.
_TO_BASE = """if git cat-file -e "$1^{commit}" 2>/dev/null &&
[ "$(git rev-parse HEAD)" != "$(git rev-parse "$1")" ] &&
[ "$(git log -1 --format=%s)" != SWE-bench ]; then git checkout -qf "$1"; fi"""
# A new repository has no later commit, tag, remote, reflog or loose object. Its copy tells what has changed.
_FORGET = f"""set -e; rm -rf -- "$@"; git ls-files -z >{_OWN}/tracked
find . '(' -name .git -o -name __pycache__ -not -path './.venv/*' ')' -prune -exec rm -rf {{}} +
git init -q; git add -A; git update-index -z --add --remove --stdin <{_OWN}/tracked 2>/dev/null || true
{FIRST_COMMIT}; cp -a .git {_OWN}/git"""
_PACK = f"""set -e; export GIT_DIR={_OWN}/git GIT_WORK_TREE=$PWD; git ls-files -zd >{_OWN}/deleted
git ls-files -zmo --exclude-standard | xargs -0r sh -c 'for file; do
    [ -f "$file" ] && [ "$(wc -c <"$file")" -le {MAX_FILE_BYTES} ] && printf "./%s\\0" "$file"
done; true' sh |
tar --null -chf {_OWN}/changes -T -"""
_HIDES_THE_PLUGIN = re.compile(r"\btox\b|PYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


class ImageCheckout(Checkout):
    """`sandbox` is closed with it."""

    def __init__(self, sandbox: ContainerSandbox, issue: Issue, parser: LogParser | None) -> None:
        self._sandbox, self._issue, self._parser = sandbox, issue, parser
        self._root = "/"

    def set_up(self) -> None:
        found = self._sandbox.run(_FIND, arguments=[self._issue.repo.rpartition("/")[2]], timeout=_SECONDS)
        if found.exit_code:
            raise InputError("its image has no git repository in /testbed or the working folder")
        self._root = found.stdout
        self._sandbox.reset_folder(_OWN)
        if re.fullmatch(r"\w+", self._issue.commit):
            self._require(_TO_BASE, self._issue.commit, doing="check out its base commit")
        self.apply(self._issue.setup_patch)

    def set_up_for_the_model(self) -> None:
        self.set_up()
        self._require(_FORGET, *self._issue.secrets, doing="remove its history")

    def run(self, command: str, timeout: float, *arguments: str) -> Result:
        script = f"cd {shlex.quote(self._root)} || exit; {_ACTIVATE}\n{command}"
        return self._sandbox.run(script, arguments=arguments, timeout=timeout)

    def read(self, path: str) -> bytes | None:
        whole = str(PurePosixPath(self._root, path))
        file = self._sandbox.get_files(whole, MAX_FILE_BYTES).get(whole)
        return file[1] if file else None

    def write(self, path: str, content: bytes) -> None:
        """Through the shell, so that the file keeps its mode and owner."""
        self._sandbox.put(f"{_OWN}/new", content)
        result = self.run(f'mkdir -p -- "$(dirname -- "$1")" && cat {_OWN}/new >"$1"', _SECONDS, path)
        if result.exit_code:
            raise OSError(result.stdout.strip())

    def apply(self, patch: str, reverse: bool = False) -> None:
        if patch.strip():
            self._sandbox.put(f"{_OWN}/patch", patch if patch.endswith("\n") else f"{patch}\n")
            command = f"git apply --whitespace=nowarn{' -R' * reverse} {_OWN}/patch && rm {_OWN}/patch"
            self._require(command, doing="apply a patch")

    def original(self, path: str) -> bytes | None:
        with suppress(FilesError):
            return self.read(path)
        return None

    def changes(self) -> Changes:
        try:
            if (result := self.run(_PACK, _SECONDS)).exit_code:
                raise FilesError(result.limit or result.stdout[-200:])
            deleted, packed = (self._own(name) or b"" for name in ("deleted", "changes"))
            changes: Changes = dict.fromkeys(deleted.decode(errors="replace").split("\0"))
            with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
                for entry in archive:
                    if (
                        entry.size <= MAX_FILE_BYTES
                        and entry.isfile()
                        and (file := archive.extractfile(entry))
                    ):
                        changes[entry.name.removeprefix("./")] = entry.mode, file.read()
                    if len(changes) > MAX_CHANGED_FILES:
                        raise UnreadableError(f"over {MAX_CHANGED_FILES} files were changed")
        except (FilesError, tarfile.TarError) as error:
            raise UnreadableError(f"the changes cannot be read: {error}") from None
        return {path: file for path, file in changes.items() if is_relative(path)}

    def test(self, changes: Changes, timeout: float) -> Outcomes:
        issue, reporter = self._issue, Reporter()
        if not (is_complete := START in issue.script):  # SWE-bench's script applies the test patch itself
            self.apply(issue.test_patch)
        script = issue.script or pytest_command(issue)
        if is_complete:
            script = re.sub(
                rf"(?m)^.*{END}.*$", rf'status=$?\n\g<0>\necho "{EXIT}: $status"', script, count=1
            )
        else:
            script = f"echo '{START}'\n(\n{script}\n)\nstatus=$?\necho '{END}'\necho \"{EXIT}: $status\""
        reports = not self._parser and not _HIDES_THE_PLUGIN.search(script)
        own = {"tests.sh": script.encode(errors="replace"), **reporter.files}
        try:
            self.run('rm -f -- "$@"', _SECONDS, *(path for path, file in changes.items() if not file))
            files = {f"{self._root}/{path}": file for path, file in changes.items() if file}
            self._sandbox.put_files(
                files | {f"{_OWN}/{name}": (0o644, content) for name, content in own.items()}
            )
            # An archive's files have no time, and a build would take them for old.
            self.run('touch -c -- "$@"', _SECONDS, *files)
            exports = reporter.exports(_OWN) if reports else ""
            result = self.run(f"{exports}\nbash {_OWN}/tests.sh >{_OWN}/log 2>&1", timeout)
            log = (self._own("log") or b"").decode(errors="replace")
            report = self._own(reporter.output) if reports else None
        except FilesError as error:
            return Outcomes(fault=f"the changes cannot be tested: {error}")
        outcomes = read_log(log, self._parser) if report is None else read_report(report, log)
        return ended(outcomes, result, timeout)

    def close(self) -> None:
        self._sandbox.close()

    def _own(self, name: str) -> bytes | None:
        with suppress(KeyError):
            return self._sandbox.get_files(path := f"{_OWN}/{name}", _MAX_BYTES)[path][1]
        return None

    def _require(self, command: str, *arguments: str, doing: str) -> None:
        if (result := self.run(command, _SECONDS, *arguments)).exit_code:
            raise InputError(f"its image cannot {doing}: {result.limit or result.stdout.strip()[-200:]}")
