"""Where an issue's checkouts come from, and the verdict on a model's changes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from toolgym import InputError, Verdict
from toolgym.errors import BadRowError
from toolgym_sandboxes import Limits, SandboxExhaustedError
from toolgym_sandboxes.container import ContainerSandbox
from toolgym_sandboxes.interface import Backend, find_backend
from toolgym_tasks.repo.checkout import Checkout, UnreadableError
from toolgym_tasks.repo.in_image import ImageCheckout
from toolgym_tasks.repo.issue import Issue
from toolgym_tasks.repo.outcomes import LogParser, Outcomes, judge, knows_any, parser_of
from toolgym_tasks.repo.project import Changes, Project
from toolgym_tasks.repo.protection import kept
from toolgym_tasks.repo.uploaded import UploadedCheckout
from toolgym_tasks.sandboxing import Sandboxes

_IMAGE_SECONDS, _UPLOADED_SECONDS = 1800.0, 300.0
_RUNS_WHEN_KILLED = 3
_NOT_RUN = "SKIPPED", "XFAIL"


class _Control(NamedTuple):
    """What a run without the model's changes showed."""

    fault: str = ""
    skipped: frozenset[str] = frozenset()


_controls: dict[tuple[str, int, str], _Control] = {}  # shared by this process's envs


class Checkouts:
    """Opens an issue's checkout: from its `files`, or else from `folder`, or else in its image."""

    def __init__(
        self,
        folder: Path | None,
        sandbox: str,
        image: str | None,
        limits: Limits,
        packages: Iterable[str],
        log_parser: LogParser | None,
    ) -> None:
        self._folder, self._sandbox, self._image, self._limits = folder, sandbox, image, limits
        self._packages, self._log_parser = tuple(packages), log_parser
        self._as_it_is = Project.load(folder) if folder else None
        self._sandboxes: Sandboxes | None = None

    @property
    def sandboxes(self) -> Sandboxes:
        if not self._sandboxes:
            needed = "pytest", *self._packages, *(self._as_it_is.requirements if self._as_it_is else ())
            self._sandboxes = Sandboxes(self._sandbox, self._image, self._limits, needed)
        return self._sandboxes

    @property
    def key(self) -> str:
        """Tells apart the settings under which one issue could have other outcomes."""
        return repr(
            (self._folder, self._sandbox, self._image, self._limits, self._packages, self._log_parser)
        )

    def require_working(self, issue: Issue) -> None:
        """Report a missing runtime now, and not in the first episode."""
        if issue.files or self._folder:
            self.sandboxes  # noqa: B018
        elif self._packages:
            raise InputError("packages= cannot add to a row's own image")
        else:
            self._image_of(issue)
            self._backend()

    def project_of(self, issue: Issue) -> Project | None:
        if issue.files:
            return Project.of_texts(issue.files)
        return Project.load(self._folder, issue.commit) if self._folder and issue.commit else self._as_it_is

    def for_the_model(self, issue: Issue) -> Checkout:
        checkout: Checkout
        if project := self.project_of(issue):
            checkout = UploadedCheckout(self.sandboxes.pool.open(), project, issue)
        else:
            checkout = self._in_image(issue)
        try:
            checkout.set_up_for_the_model()
        except BaseException:
            checkout.close()
            raise
        return checkout

    @contextmanager
    def for_the_tests(self, issue: Issue) -> Iterator[Checkout]:
        if project := self.project_of(issue):
            with self.sandboxes.pool.open_timed() as sandbox:
                yield UploadedCheckout(sandbox, project, issue)
        else:
            with closing(self._in_image(issue)) as checkout:
                checkout.set_up()
                yield checkout

    def release(self) -> None:
        if self._sandboxes:
            self._sandboxes.release()

    def _backend(self) -> Backend:
        return _backend("docker" if self._sandbox == "auto" else self._sandbox)

    def _image_of(self, issue: Issue) -> str:
        if not (image := (self._image or "").replace("{instance_id}", issue.id.lower()) or issue.image):
            raise InputError("the row has no 'files' or 'image'; name its project's folder in repo=")
        return image

    def _in_image(self, issue: Issue) -> ImageCheckout:
        parser = self._log_parser or parser_of(issue)
        sandbox = ContainerSandbox(
            self._backend(),
            image=self._image_of(issue),
            memory_mb=self._limits.memory_mb,
            disk_mb=self._limits.disk_mb,
            environment={},
        )
        return ImageCheckout(sandbox, issue, parser)


@functools.cache
def _backend(name: str) -> Backend:
    return find_backend(name, needs_images=True)()


class Grader:
    def __init__(self, checkouts: Checkouts, timeout: float | None) -> None:
        self._checkouts, self._timeout = checkouts, timeout

    def grade(self, issue: Issue, changes: Changes, *, checks_the_row: bool) -> Verdict:
        """With `checks_the_row`, a verdict that a broken row could explain is followed by a control run."""
        outcomes, left_out = self._test(issue, changes)
        verdict = judge(issue, outcomes)
        if verdict.score and (skipped := outcomes.having(*_NOT_RUN)):
            for test in set(skipped) - self._control(issue, self._with_the_reference).skipped:
                outcomes.add(test, "FAILED")
                outcomes.messages[test] = "It was skipped, and the reference runs it."
            verdict = judge(issue, outcomes)
        if checks_the_row and (verdict.score or not knows_any(issue, outcomes)):
            run = self._without_a_patch if verdict.score else self._with_the_reference
            if fault := self._control(issue, run).fault:
                raise BadRowError(f"{issue.id}: {fault}")
        note = f" (left out: {', '.join(left_out):.200})" if left_out else ""
        return Verdict(verdict.score, verdict.reason + note, parts=verdict.parts)

    def _control(self, issue: Issue, run: Callable[[Issue], _Control]) -> _Control:
        if (key := (self._checkouts.key, hash(repr(issue)), run.__name__)) not in _controls:
            _controls[key] = run(issue)
        return _controls[key]

    def _without_a_patch(self, issue: Issue) -> _Control:
        return _Control("its tests pass with no patch" * bool(judge(issue, self._test(issue, {})[0]).score))

    def _with_the_reference(self, issue: Issue) -> _Control:
        """A row with no reference is run as it stands."""
        with closing(self._checkouts.for_the_model(issue)) as checkout:
            checkout.apply(issue.patch, reverse=issue.is_reversed)
            try:
                changes = checkout.changes()
            except UnreadableError as error:
                return _Control(f"with its own patch, {error}")
        if knows_any(issue, outcomes := self._test(issue, changes)[0]):
            return _Control(skipped=frozenset(outcomes.having(*_NOT_RUN)))
        cause = f"{outcomes.fault} {outcomes.log[-300:]}".strip()
        return _Control(f"none of its tests runs, even with its own patch: {cause}")

    def _test(self, issue: Issue, changes: Changes) -> tuple[Outcomes, list[str]]:
        """A run that was killed is repeated, since the machine may have done it."""
        for _ in range(_RUNS_WHEN_KILLED):
            with self._checkouts.for_the_tests(issue) as checkout:
                own = kept(changes, issue, checkout.original)
                usual = _IMAGE_SECONDS if isinstance(checkout, ImageCheckout) else _UPLOADED_SECONDS
                try:
                    outcomes = checkout.test(own, self._timeout or issue.seconds or usual)
                except SandboxExhaustedError as error:
                    outcomes = Outcomes(fault=str(error), was_killed=True)
            if not outcomes.was_killed:
                break
        return outcomes, sorted(changes.keys() - own.keys())
