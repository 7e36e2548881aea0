"""One attempt at a Harbor task: its steps in order, and who is to blame when one fails."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from toolgym import InfrastructureError, InputError, Verdict
from toolgym.errors import BadRowError
from toolgym_sandboxes.interface import FilesError
from toolgym_tasks.terminal.grading import LOGS, Grade, Grader, NoRewardError, verdict_of
from toolgym_tasks.terminal.harbor import HarborTask, Step
from toolgym_tasks.terminal.launching import (
    CHORE_SECONDS,
    Deployment,
    NotReadyError,
    await_health,
    require_success,
    working_folder,
)
from toolgym_tasks.terminal.reference import SOLVE

_SETUP = 'exec "$(command -v bash || echo sh)" "$PWD/setup.sh"'


class BrokenTaskError(BadRowError, InfrastructureError):
    """The task cannot start. Being an `InfrastructureError`, this never becomes a tool's result."""


class Trial:
    """Its containers start on first use, so that reading a prompt builds no image.

    `offline_steps` holds the steps that are known to be winnable without the network. The trial adds to it.
    """

    def __init__(self, task: HarborTask, grader: Grader, offline_steps: set[int]) -> None:
        self.task = task
        self._grader, self._offline_steps = grader, offline_steps
        self._deployment: Deployment | None = None
        self._at = 0
        self._grades: list[Grade] = []
        self._has_stopped = False

    @property
    def step(self) -> Step:
        return self.task.steps[self._at]

    @property
    def has_started(self) -> bool:
        return self._deployment is not None

    def deployment(self) -> Deployment:
        if self._deployment is None:
            try:
                self._deployment = self._grader.launcher.for_agent(self.task)
                self._prepare()
            except BaseException as error:
                self.close()
                if isinstance(error, InputError | FilesError):
                    raise BrokenTaskError(str(error)) from error
                raise
        return self._deployment

    def advance(self) -> bool:
        """If there is another step, grade this one. Return whether the agent goes on to the next."""
        if self._is_last:
            return False
        self._grades.append(grade := self._grade())
        is_short = any(
            grade.rewards.get(name, -math.inf) < least for name, least in self.step.min_rewards.items()
        )
        self._has_stopped = is_short
        if not grade.rewards:
            self._forfeit(grade.reason)
        elif not is_short:
            try:
                self._go_on()
            except (NotReadyError, FilesError) as error:
                with self.control():  # it raises, unless the step starts after the reference solution
                    self._forfeit(f"the agent left the next step unable to start: {error}")
        return not self._has_stopped

    def verdict(self) -> Verdict:
        grades = self._grades if self._has_stopped else [*self._grades, self._grade()]
        return verdict_of(grades[-1:] if self.task.config.multi_step_reward_strategy == "final" else grades)

    def close(self) -> None:
        deployment, self._deployment = self._deployment, None
        if deployment:
            deployment.close()

    @property
    def _is_last(self) -> bool:
        return self._at == len(self.task.steps) - 1

    def _forfeit(self, reason: str) -> None:
        """Each step left earns 0. Otherwise, breaking the task would earn a higher mean than failing it."""
        self._grades += [Grade(0.0, reason)] * (len(self.task.steps) - len(self._grades))
        self._has_stopped = True

    def _go_on(self) -> None:
        sandbox, was_shared = self.deployment().main, not self.step.tests.environment
        self._at += 1
        for folder in ("/tests", LOGS) if was_shared else ():
            sandbox.reset_folder(folder, mode=0o755)
        self._prepare()

    def _prepare(self) -> None:
        sandbox, step = self.deployment().main, self.step
        place = f"{self.task.folder}: the step {step.name}" if step.name else self.task.folder
        result = sandbox.run(":", timeout=CHORE_SECONDS, user=step.user)
        # After the first step, the agent may have removed the user or the shell.
        require_success(result, f"{place}: agent.user {step.user}", NotReadyError if self._at else InputError)
        if step.workdir:
            sandbox.put_folder(working_folder(sandbox), step.workdir)
            if (step.workdir / "setup.sh").is_file():
                result = sandbox.run(
                    _SETUP, timeout=self.task.config.environment.build_timeout_sec, user=step.user
                )
                require_success(result, f"{place}: setup.sh", NotReadyError)
        await_health(sandbox, step.healthcheck, f"{place}: healthcheck", step.user)

    def _run_tests(self) -> Grade:
        return self._grader.grade(self.task, self.step.tests, self.deployment(), is_last=self._is_last)

    def _grade(self) -> Grade:
        self.deployment()
        try:
            grade = self._run_tests()
        except (NoRewardError, FilesError) as error:
            with self.control() as control:  # it raises, unless the tests work where the agent has not been
                grade = control._run_tests()
            if grade.missed_network:
                self._require_winnable_offline()
            return Grade(0.0, f"the agent left the tests unable to finish: {error}")
        if grade.missed_network:
            self._require_winnable_offline()
        return grade

    def _require_winnable_offline(self) -> None:
        """The agent's own code may have tried the network, or a harmless look-up. The reference tells."""
        if self._at in self._offline_steps:
            return
        with self.control() as control:
            control._solve()
            grade = control._run_tests()
        if grade.missed_network:
            raise InfrastructureError(
                f"the tests of {self.task.folder} use the network, and no reference solution passes them "
                'without it: set network=true, or network_mode = "no-network" in the task. '
                f"They end: {grade.reason}"
            )
        self._offline_steps.add(self._at)

    @contextmanager
    def control(self) -> Iterator["Trial"]:
        """A new trial at the start of this step, in which the reference solution did the earlier ones."""
        with closing(Trial(self.task, self._grader, self._offline_steps)) as control:
            try:
                while control._at < self._at:
                    control._solve()
                    control._run_tests()  # a later step may rely on what they leave
                    control._go_on()
                yield control
            except (NoRewardError, FilesError) as error:
                raise InfrastructureError(
                    f"the tests of {self.task.folder} give no reward: {error}"
                ) from error

    def _solve(self) -> None:
        if (self.step.solution / "solve.sh").is_file():
            sandbox = self.deployment().main
            variables = self._grader.launcher.expand(self.task.config.solution.env)
            sandbox.reset_folder("/solution", self.step.solution)
            timeout = self.step.timeout_sec or self.step.tests.timeout_sec
            sandbox.run(SOLVE, timeout=timeout, user=self.step.user, environment=variables)
