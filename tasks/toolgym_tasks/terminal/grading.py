"""Running a step's tests, and reading the rewards that they write."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from statistics import fmean

from toolgym import Verdict
from toolgym.verdict import MAX_REWARD
from toolgym_sandboxes.container import PRINT_INPUT, ContainerSandbox
from toolgym_sandboxes.interface import MIB
from toolgym_tasks.terminal.config import Environment
from toolgym_tasks.terminal.harbor import HarborTask, Tests
from toolgym_tasks.terminal.launching import CHORE_SECONDS, Deployment, Launcher

MAX_ARTIFACT_BYTES = 256 * MIB
LOGS = "/logs/verifier"
REWARD = "reward"
_SCRIPT = "/tests/test.sh"
_RUNS_IF_KILLED = 3
_KILLED = 128 + 9, 128 + 15
_MAX_REWARDS = 100  # each becomes a metric, and an agent may have written the file
_SHOWN = 300
_UNDELIVERED = {
    "Ip:OutNoRoutes": 1,
    "Udp:OutDatagrams": 1,
    "Udp:InDatagrams": -1,
    "Ip6OutNoRoutes": 1,
    "Udp6OutDatagrams": 1,
    "Udp6InDatagrams": -1,
}


class NoRewardError(Exception):
    pass


@dataclass(frozen=True)
class Grade:
    """`missed_network` says that the tests tried to use a network that they would have had in Harbor."""

    score: float
    reason: str
    rewards: Mapping[str, float] = field(default_factory=dict)
    missed_network: bool = False


@dataclass(frozen=True)
class Grader:
    launcher: Launcher
    reward_key: str

    def grade(self, task: HarborTask, tests: Tests, agent: Deployment, *, is_last: bool) -> Grade:
        """Raise `NoRewardError` or `FilesError` for a failure that the agent may have caused."""
        if not tests.environment:
            grade = self._run(tests, agent.main, task.config.environment)
            agent.require_running()
            return grade
        paths = ("/logs/artifacts", *tests.artifacts)
        artifacts = [agent.main.get_files(path, MAX_ARTIFACT_BYTES) for path in paths]
        agent.require_running()
        if is_last:
            agent.close()
        with closing(self.launcher.for_tests(task, tests, tests.environment)) as own:
            # Delete the image's own copies first, or files that the agent deleted would come back.
            # A test.sh that is built into the image need not be executable, as `harbor init` writes it.
            own.main.run(
                f'rm -rf -- "$@"; mkdir -p "$PWD"; chmod +x {_SCRIPT}',
                arguments=tests.artifacts,
                timeout=CHORE_SECONDS,
                user="0",
            )
            for files in filter(None, artifacts):
                own.main.put_files(files)
            grade = self._run(tests, own.main, tests.environment)
            own.require_running()
            return grade

    def _run(self, tests: Tests, sandbox: ContainerSandbox, environment: Environment) -> Grade:
        if tests.folders:
            sandbox.reset_folder("/tests", tests.folders[0], mode=0o755)
        for folder in tests.folders[1:]:
            sandbox.put_folder("/tests", folder, keep_modes=False)
        sandbox.reset_folder(LOGS, mode=0o755 if sandbox.is_root(tests.user) else 0o777)
        variables, is_offline = self.launcher.expand(tests.env), self.launcher.withholds_network(environment)
        before = _undelivered_packets(sandbox) if is_offline else 0
        for _ in range(_RUNS_IF_KILLED):
            result = sandbox.run(_SCRIPT, timeout=tests.timeout_sec, user=tests.user, environment=variables)
            if result.limit or result.exit_code not in _KILLED:  # a kill from outside does not come again
                break
        output = result.stdout.strip()[-_SHOWN:]

        def missed_network() -> bool:
            return is_offline and _undelivered_packets(sandbox) > before

        try:
            if result.limit == "time":
                raise NoRewardError(f"they took over {tests.timeout_sec:g} s")
            rewards = _read_rewards(sandbox, output)
        except NoRewardError as error:
            raise NoRewardError(f"{error}{' They need network=true.' * missed_network()}") from None
        score = self._score(rewards)
        return Grade(score, output, rewards, score < 1 and missed_network())

    def _score(self, rewards: Mapping[str, float]) -> float:
        if self.reward_key in rewards:
            return rewards[self.reward_key]
        if rewards.keys() == {REWARD}:
            return rewards[REWARD]
        # Numbers of other ranges, such as a count or a time, would make a mean meaningless.
        has_mean = len(rewards) == 1 or all(0 <= value <= 1 for value in rewards.values())
        if has_mean and self.reward_key == REWARD:
            return fmean(rewards.values())
        raise NoRewardError(
            f"they wrote no {self.reward_key!r}: set reward_key to one of {[*rewards]!r:.200}"
        )


def verdict_of(grades: Sequence[Grade]) -> Verdict:
    """The mean over the steps of the score, and of each named reward. One that a step lacks counts as 0."""
    names = dict.fromkeys(name for grade in grades for name in grade.rewards if name != REWARD)
    parts = {name: fmean(grade.rewards.get(name, 0.0) for grade in grades) for name in names}
    return Verdict(fmean(grade.score for grade in grades), grades[-1].reason, parts=parts)


def _read_rewards(sandbox: ContainerSandbox, output: str) -> dict[str, float]:
    for path in (f"{LOGS}/reward.json", f"{LOGS}/reward.txt"):
        with suppress(FileNotFoundError):
            return _parse_rewards(sandbox.get(path), path)
    raise NoRewardError(f"they wrote no reward file: {output}")


def _parse_rewards(content: bytes, path: str) -> dict[str, float]:
    """Read a number, or a JSON object of named numbers. Beside `reward`, it may hold other things."""
    with suppress(ValueError, RecursionError):
        value = json.loads(content) if path.endswith(".json") else float(content)
        named = value if isinstance(value, dict) else {REWARD: value}
        numbers = {
            name: float(number)
            for name, number in named.items()
            if isinstance(number, int | float) and abs(number) <= MAX_REWARD and name.isprintable()
        }
        if 0 < len(numbers) <= _MAX_REWARDS and (REWARD in numbers or len(numbers) == len(named)):
            return numbers
    raise NoRewardError(
        f"{path} holds neither a number nor up to {_MAX_REWARDS} named ones: {content[:80]!r}"
    )


def _undelivered_packets(sandbox: ContainerSandbox) -> int:
    """The kernel counts packets with no route and unanswered name look-ups, however quiet the program."""

    def rows(name: str) -> list[list[str]]:
        text = sandbox.run(f"{{ {PRINT_INPUT}; }} </proc/net/{name}", timeout=CHORE_SECONDS).stdout
        return [words for line in text.splitlines() if (words := line.split())]

    ipv4 = rows("snmp")  # a line of names, and then one of values, for each protocol
    counters = {words[0]: words[-1] for words in rows("snmp6")}
    for (protocol, *names), (_, *values) in zip(ipv4[::2], ipv4[1::2], strict=False):
        counters |= {protocol + name: value for name, value in zip(names, values, strict=False)}
    counts = {name: int(value[:20]) for name, value in counters.items() if value.isdecimal()}
    return sum(sign * counts.get(name, 0) for name, sign in _UNDELIVERED.items())
