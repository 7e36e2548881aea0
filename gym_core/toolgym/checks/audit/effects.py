"""Whether two episodes did the same to the world, so that it is fair to pay them the same."""

import enum
import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import groupby, pairwise

from toolgym.checks.audit.playing import Made, Played
from toolgym.checks.audit.snapshots import (
    Place,
    Snapshot,
    field_of,
    fields_only,
    is_bookkeeping,
    root_of,
    words_of,
)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READING = _words(
    "get list search find look lookup check read view show fetch describe calculate calculator compute count "
    "inspect retrieve preview peek browse ls cat grep status info details is has estimate validate think "
    "scratch scratchpad test tests lint diff ping"
)
_SIGNING_IN = _words("login signin authenticate auth verify identify connect cd select")
_SETTING = _words(
    "set update change edit rename move assign reassign enable disable turn lock unlock open close mark "
    "cancel delete remove drop clear reset stop start approve reject deny revoke grant archive save write "
    "put resolve complete finish flag label tag ban block activate deactivate reschedule wipe purge kill"
)
_ADDING = _words(
    "add append insert create make send post pay charge refund transfer deposit withdraw book reserve order "
    "place buy sell ship schedule submit notify invite forward reply issue increment decrement restock "
    "toggle publish deploy restart upload copy backup apply merge escalate checkout checkin register"
)
_ALSO_NOUNS = _words("order issue book refund schedule post transfer charge tag label backup deposit")
_FAILURE = re.compile(
    r"\W*(error|fail|invalid|unknown|no such|cannot|can't|could not|denied|refused|sorry)"
    r"|.{0,80}?\b(not found|already|does not exist|not allowed|insufficient)\b",
    re.IGNORECASE,
)
_RECEIPT = re.compile(r"\W*(?:status\W+)?(?:ok|done|success|true|null|sent|\w{3,}ed)\b.{0,80}", re.IGNORECASE)
CODE = _words("code command cmd script sql statement")
_SCRATCH = _words("cart basket draft cursor selected selection current")


class Role(enum.Enum):
    """What a tool's name says that it does."""

    READS = enum.auto()
    SIGNS_IN = enum.auto()
    SETS = enum.auto()  # a second such call changes nothing more
    ADDS = enum.auto()
    UNKNOWN = enum.auto()

    @classmethod
    def of(cls, name: str) -> "Role":
        words = re.sub(r"\b(log|sign|check) (in|out)\b", r"\1\2", " ".join(words_of(name))).split()
        roles = {cls.READS: _READING, cls.SIGNS_IN: _SIGNING_IN, cls.SETS: _SETTING, cls.ADDS: _ADDING}
        # The first verb decides, but one that may be a noun, as in `order_status`, comes last.
        ordered = sorted(words, key=_ALSO_NOUNS.__contains__)
        return next((role for word in ordered for role, verbs in roles.items() if word in verbs), cls.UNKNOWN)

    @property
    def is_harmless(self) -> bool:
        return self in (Role.READS, Role.SIGNS_IN)


def has_failed(made: Made) -> bool:
    """Many tools return their complaint, and do not raise it."""
    return "error" in made.call or bool(made.result and _FAILURE.match(made.result))


class Effects:
    """Judges by the state where the audit can see it, and otherwise by the calls that succeeded.

    It learns from the task's solutions which values are mere bookkeeping: those that a look-up changes, and
    those that differ between two plays of the same episode. So are those that change in `idle`, an episode
    whose only call names no tool, such as a count of turns.
    """

    def __init__(self, solutions: Iterable[tuple[Played, Played]], idle: Played | None) -> None:
        solutions = list(solutions)
        turns = [turn for played, _ in solutions for turn in _turns(played)]
        self._lookups = {made.name for calls, *_ in turns for made in calls} - {
            made.name for calls, *states in turns for made in calls if not _seems_to_look_up(made, *states)
        }
        self._ignored = _changed(idle.states[0], idle.states[-1]) if idle and idle.states else set()
        for first, second in solutions:
            self._ignored |= _changed(first.states[-1], second.states[-1])
            for calls, before, after in _turns(first):
                if all(self.role(made.name).is_harmless for made in calls):
                    self._ignored |= _changed(before, after)
        self._seen_to_act = {
            made.name
            for played, _ in solutions
            for calls, before, after in _turns(played)
            if self._real(before) != self._real(after)
            for made in calls
        }
        made = [made for played, _ in solutions for made in played.calls]
        self._used = {own.name for own in made}
        self._acknowledging = {own.name for own in made if _RECEIPT.fullmatch(own.result or "")}
        self.counts_lookups = False  # set for a task that asks for nothing but look-ups

    @property
    def sees_state(self) -> bool:
        return bool(self._seen_to_act)

    def role(self, tool: str) -> Role:
        role = Role.of(tool)
        return Role.READS if role is Role.UNKNOWN and tool in self._lookups else role

    def is_harmless(self, made: Made) -> bool:
        """Whether a call of the solution is known to leave everything as it was."""
        if made.result is None or self.counts_lookups:
            return False
        is_idle = self.sees_state and made.name not in self._seen_to_act and not self._is_judged_by_call(made)
        return self.role(made.name).is_harmless or is_idle

    def acts(self, made: Made) -> bool:
        """Whether a call of the solution is known to do something. Of some, neither is known."""
        return not self.is_harmless(made) and (
            made.name in self._seen_to_act or self._is_judged_by_call(made)
        )

    def differ(self, first: Played, second: Played) -> bool:
        return self._real(first.states[-1]) != self._real(second.states[-1]) or (
            self._acts(first) != self._acts(second)
        )

    def differ_beyond_order(self, first: Played, second: Played) -> bool:
        """Records that are made in another order may swap their ids, and yet be the same records."""
        one, other = (
            Counter(
                (root_of(at), value) for at, value in fields_only(self._real(played.states[-1])).elements()
            )
            for played in (first, second)
        )
        return one != other or self._acts(first) != self._acts(second)

    def undoes(self, solution: Played, longer: Played) -> bool:
        """Whether something that the solution achieved is gone."""
        achieved = fields_only(self._real(solution.states[-1])) - solution.states[0]
        lost = (root_of(place)[-1] for place, _ in achieved - longer.states[-1])
        return any(_SCRATCH.isdisjoint(words_of(str(name))) for name in lost)

    def _real(self, state: Snapshot) -> Snapshot:
        return Counter(
            {
                (place, value): count
                for (place, value), count in state.items()
                if not is_bookkeeping(place) and field_of(place) not in self._ignored
            }
        )

    def _acts(self, played: Played) -> Counter[str]:
        acts: Counter[str] = Counter()
        for made in played.calls:
            if self._is_judged_by_call(made) and not has_failed(made):
                key = json.dumps(made.call, sort_keys=True)
                is_cumulative = made.result is None or Role.of(made.name) is Role.ADDS
                acts[key] = acts[key] * is_cumulative + 1
        return acts

    def _is_judged_by_call(self, made: Made) -> bool:
        if made.result is None or (self.counts_lookups and made.name in self._used):
            return True
        if made.name in self._seen_to_act or (self.sees_state and made.name not in self._used):
            return False
        role = self.role(made.name)
        return role in (Role.SETS, Role.ADDS) or (role is Role.UNKNOWN and made.name in self._acknowledging)


def _seems_to_look_up(made: Made, before: Snapshot, after: Snapshot) -> bool:
    """It gives news and no receipt, and changes at most a flag, a counter or a list of what it was asked."""
    arguments = made.call["arguments"]
    if (
        not made.result
        or _RECEIPT.fullmatch(made.result)
        or any(CODE.intersection(words_of(name)) for name in arguments)
    ):
        return False
    asked = [*map(str, arguments.values())]
    changes = [own for own in fields_only((after - before) + (before - after)) if not is_bookkeeping(own[0])]
    is_only_noted = all(
        (
            (place, value) not in before
            and (str(value) in asked or (value is True and str(place[-1]) in asked))
        )
        or (len(place) == 1 and isinstance(value, int) and str(value) != made.result)
        for place, value in changes
    )
    news = set(re.findall(r"\d+", made.result)) - set(re.findall(r"\d+", " ".join(asked)))
    return is_only_noted and (not changes or bool(news) or made.result.startswith("{"))


def _turns(played: Played) -> Iterable[tuple[list[Made], Snapshot, Snapshot]]:
    turns = (list(calls) for _, calls in groupby(played.calls, lambda made: made.turn))
    return ((calls, *states) for calls, states in zip(turns, pairwise(played.states), strict=False))


def _changed(before: Snapshot, after: Snapshot) -> set[Place]:
    return {field_of(place) for place, _ in (before - after) + (after - before)}
