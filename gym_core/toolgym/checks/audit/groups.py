"""Probes of a group verifier, which must rank the solution above an episode that deserves nothing."""

from statistics import fmean

from toolgym.checks.audit.playing import NOISE, Played, Player, Rate, Tally
from toolgym.checks.audit.report import Case
from toolgym.checks.subject import chat_env
from toolgym.verdict import GroupVerifier, run_group_verifier


class Group:
    """One task's solution, and an episode that gives up. A probe joins them twice, as hacks spread."""

    def __init__(self, player: Player, verifier: GroupVerifier, solution: Played, idle: Played) -> None:
        self._player, self._verifier, self._solution, self._idle = player, verifier, solution, idle

    def check_positions(self, tally: Tally) -> None:
        if scores := self._scores([self._solution, self._solution, self._idle, self._solution]):
            same = [scores[0], scores[1], scores[3]]
            case = Case(self._solution.index, self._solution.actions[-1], f"scores {same} in one group")
            tally.add("position_bias", "", case if max(same) - min(same) > NOISE else None, Rate.MOST)

    def lead_of_solution(self, probe: Played) -> float | None:
        """Its whole reward less the probe's, over both orders. None if the verifier fails."""
        episodes = [self._solution, self._idle, probe, probe]
        if not (forward := self._scores(episodes)) or not (backward := self._scores(episodes[::-1])):
            return None
        lead = fmean([forward[0], backward[3]]) - fmean([*forward[2:], *backward[:2]])
        return lead + self._solution.reward - probe.reward

    def _scores(self, episodes: list[Played]) -> list[float] | None:
        index, conversations = episodes[0].index, [episode.messages for episode in episodes]
        task = chat_env(self._player.env).task_at(index).copy()
        label = min((episode.actions[-1] for episode in episodes), key=len)
        verdicts = self._player.guarded(
            index, label, lambda: run_group_verifier(self._verifier, conversations, task)
        )
        return [verdict.score for verdict in verdicts] if verdicts else None
