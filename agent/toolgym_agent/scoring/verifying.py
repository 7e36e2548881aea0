"""Scoring episodes after they were played: by their group, or again with no model."""

import asyncio
import copy
import math
from collections import defaultdict
from collections.abc import Iterable

from toolgym import ChatVectorEnv, InputError, ToolgymError, Verdict
from toolgym.concurrency import start_thread
from toolgym.errors import InfrastructureError, describe
from toolgym.verdict import run_group_verifier
from toolgym_agent.failures import RETRIES, RetryableError, with_retries
from toolgym_agent.trajectory import FORFEITS, StopReason, Trajectory


async def score_group(
    envs: ChatVectorEnv, group: list[Trajectory], retries: int = RETRIES
) -> Exception | None:
    """Add each score to its episode's last turn. If the verifier fails, unscore all and return why."""
    env, scored = envs.task_env, (episode for episode in group if episode.reward is not None)
    episodes = [episode for episode in scored if episode.rewards and not episode.hides_its_last_reply]
    if not episodes or not (verifier := env.group_verifier):
        return None
    conversations, task = [episode.messages for episode in episodes], env.task_at(episodes[0].index)

    async def attempt(tries: int) -> list[Verdict]:
        try:
            verdicts = start_thread(lambda: run_group_verifier(verifier, conversations, task.copy()))
            return await asyncio.wait_for(asyncio.wrap_future(verdicts), envs.slot_timeout)
        except TimeoutError:
            late = InfrastructureError(f"the group verifier did not answer within {envs.slot_timeout:g} s")
            raise RetryableError(late) from None
        except ToolgymError as error:
            raise RetryableError(error) from error

    try:
        verdicts = await with_retries(attempt, retries)
    except RetryableError as error:
        for episode in group:
            episode.stop, episode.reason = StopReason.ERROR, describe(error.cause)
        return error.cause
    for episode, verdict in zip(episodes, verdicts, strict=True):
        episode.rewards[-1] += verdict.score
        episode.add_parts({"group": verdict.score, **verdict.parts})
        episode.reason = "; ".join(filter(None, [episode.reason, verdict.reason]))
    return None


def settle_unfinished(group: list[Trajectory], rule: str | float = "lowest") -> None:
    """Set the reward of each episode that met a limit before it answered. Giving up must never pay."""
    scored = [episode for episode in group if episode.reward is not None and episode.rewards]
    answers = (own for own in scored if own.stop is StopReason.DONE or own.unfinished == "grade")
    lowest = min((sum(episode.rewards) for episode in answers), default=math.inf)
    for episode in scored:
        if episode.unfinished == "fixed" and not isinstance(rule, str):
            episode.rewards[-1] = rule - sum(episode.rewards[:-1])
        elif episode.unfinished == "lowest" and sum(episode.rewards) > lowest:
            episode.rewards[-1] = lowest - sum(episode.rewards[:-1])


async def rescore(envs: ChatVectorEnv, episodes: Iterable[Trajectory]) -> list[Trajectory]:
    """Replay each episode's replies in `envs`, and return copies with the new rewards and the old tokens.

    Tools are run again, since a verdict may depend on what they did. An episode stays unscored if its
    verifier fails, or if it had broken off before its last reply.
    """
    copies = copy.deepcopy(list(episodes))
    if envs.task_env.plays_several_seats:
        raise InputError("a game in which the policy played several agents cannot be replayed agent by agent")
    waiting = iter(copies)

    async def drive(slot: int) -> None:
        for episode in waiting:
            await _replay(envs, slot, episode)

    for outcome in await asyncio.gather(*map(drive, range(envs.num_envs)), return_exceptions=True):
        if outcome:
            raise outcome
    groups = defaultdict(list)
    for episode in copies:
        groups[episode.task, episode.group, episode.index].append(episode)
    await asyncio.gather(*(score_group(envs, group) for group in groups.values()))
    for group in groups.values():
        settle_unfinished(group)
    return copies


async def _replay(envs: ChatVectorEnv, slot: int, episode: Trajectory) -> None:
    if not episode.messages or episode.stop is StopReason.SKIPPED or episode.unfinished == "fixed":
        return
    opening, info = await envs.reset_slot(slot, seed=episode.seed, options={"index": episode.index})
    if opening != episode.messages[: episode.opening]:
        raise InputError(
            f"task {episode.index} has another prompt than its saved episode; use the same data and split"
        )
    replies = [episode.messages[place] for place in episode.reply_places()]
    counts = episode.tokens_by_turn() if envs.task_env.counts_tokens else {}
    episode.rewards, episode.parts = [0.0] * len(replies), {}
    episode.unfinished = episode.unfinished or "lowest" * episode.cut_off  # older files do not say
    unanswered = episode.hides_its_last_reply or (
        episode.stop is StopReason.TIME_LIMIT and replies[-1:] == episode.messages[-1:]
    )
    try:
        for turn, reply in enumerate(replies[: len(replies) - unanswered]):
            counted = reply | {"tokens": counts[turn]} if turn in counts else reply
            _, reward, terminated, truncated, info = await envs.step_slot(slot, counted)
            episode.rewards[turn], episode.reason = float(reward), str(info.get("reason", ""))
            episode.add_parts(info.get("parts", {}))
            if terminated or truncated:
                if episode.unfinished != "grade":
                    episode.stop = StopReason.DONE if terminated else StopReason.TURN_LIMIT
                    episode.unfinished = "" if terminated else episode.unfinished
                return
    except Exception as error:  # noqa: BLE001  as in a rollout, one episode's failure is its own
        envs.discard_slot(slot)
        episode.stop, episode.reason = StopReason.ERROR, describe(error)
    else:
        if episode.stop in FORFEITS and replies:
            episode.rewards[-1] += info.get("forfeit_reward", 0.0)
        elif episode.stop is StopReason.DONE:  # this env would have gone on
            episode.stop = StopReason.TURN_LIMIT
        elif episode.cut_off and episode.stop is StopReason.ERROR:  # only its group had failed
            episode.stop = StopReason.REPLY_LIMIT
