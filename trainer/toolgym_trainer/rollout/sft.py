"""Saved episodes and conversation files as the batches of supervised training."""

import dataclasses
import functools
import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from toolgym.chat.messages import Message, content_text, image_urls, is_message, message_text, transcript
from toolgym.data.fields import first_readable
from toolgym.data.load import load_rows
from toolgym.data.sources import Rows, too_many_bad, warn_of_bad_rows
from toolgym.errors import InputError
from toolgym_agent import Branch, Renderer, Sample, Trajectory, load_episodes
from toolgym_agent.failures import refuse_rows
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.rendering.conversation import with_tagged_thought
from toolgym_agent.sampling import derive_seed
from toolgym_agent.storage import holds_episodes
from toolgym_trainer.interface import Datum, Scorer
from toolgym_trainer.rollout.buffer import Batch
from toolgym_trainer.rollout.conversations import read_conversation
from toolgym_trainer.run.checkpoints import Position
from toolgym_trainer.run.folder import episode_files

T = TypeVar("T")
logger = logging.getLogger(__name__)


def read_demonstrations(pattern: str, min_reward: float | None, eval_questions: Set[str]) -> list[Trajectory]:
    """`min_reward` is for saved episodes, since a conversation has no reward."""
    kept: list[Trajectory] = []
    count = 0
    sources: Sequence[Path | str] = episode_files(pattern)
    for source in sources or [pattern]:  # what is no file may be a data set on the hub
        is_ours = isinstance(source, Path) and holds_episodes(source)
        if is_ours or {"format", "opening"} <= first_readable(rows := load_rows(source)).keys():
            count += len(episodes := load_episodes(source))
            kept += whole_episodes(episodes, pattern, min_reward)
        else:
            kept += _conversations(rows, str(source))
    if not kept:
        raise InputError(
            f"none of the {count} episodes in {pattern} has algorithm.min_reward, {min_reward}, "
            "with no reply that was cut off"
        )
    unseen = [
        each for each in kept if eval_questions.isdisjoint(map(message_text, each.messages[: each.opening]))
    ]
    if not unseen:
        raise InputError(f"every episode in {pattern} is of a task that the run is tested on")
    if left_out := len(kept) - len(unseen):
        logger.warning(
            "%d saved episodes are of this run's test tasks, and are left out of training.", left_out
        )
    return unseen


def tokenised(episodes: Sequence[Trajectory], renderer: Renderer, context_length: int) -> list[Trajectory]:
    return _usable(episodes, lambda each: in_tokens(each, renderer, context_length), "algorithm.episodes")


def hold_out(
    episodes: Sequence[Trajectory], seed: int, most: int
) -> tuple[list[Trajectory], list[Trajectory]]:
    """Return those to train on, and `most` of a held-out tenth.

    All that share a prompt stay together, and so do those whose prompts go on from it, as later turns do.
    """
    starts = [_prompt_starts(episode) for episode in episodes]
    prompts, by_prompt = {own[-1] for own in starts}, defaultdict(list)
    for episode, own in zip(episodes, starts, strict=True):
        by_prompt[next(start for start in own if start in prompts)].append(episode)
    if len(by_prompt) < 2:
        raise InputError(
            "with no env, algorithm.episodes needs two or more prompts, so that one can be held out"
        )
    groups = random.Random(derive_seed(seed, "split")).sample([*by_prompt.values()], len(by_prompt))
    count = max(len(groups) // 10, 1)
    return [each for group in groups[count:] for each in group], [group[0] for group in groups[:count]][:most]


def _prompt_starts(episode: Trajectory) -> list[int]:
    """A hash of its prompt's first message, of its first two, and so on."""
    texts = (transcript([message]) for message in episode.messages[: episode.opening])
    return [*accumulate(texts, lambda before, text: hash((before, text)), initial=0)][1:]


async def mean_loss(model: Scorer, episodes: Sequence[Trajectory]) -> float:
    """The cross entropy for each of the assistant's tokens."""
    logprobs = await model.forward(
        [Datum(own.tokens, own.positions) for each in episodes for own in each.branches]
    )
    return -sum(map(sum, logprobs)) / sum(map(len, logprobs))


def _conversations(rows: Rows, name: str) -> list[Trajectory]:
    return _usable(range(len(rows)), lambda index: read_conversation(rows[index], index, rows), name)


def _usable(items: Sequence[T], read: Callable[[T], Trajectory], name: str) -> list[Trajectory]:
    episodes, faults = [], {}
    for index, item in enumerate(items):
        try:
            episodes.append(read(item))
        except NoVisionError:
            raise
        except InputError as error:
            faults[index] = str(error)
    if too_many_bad(len(faults), len(items)):
        refuse_rows(faults[min(faults)], len(faults), len(items))
    warn_of_bad_rows(faults, name)
    return episodes


def whole_episodes(
    episodes: Iterable[Trajectory], pattern: str, min_reward: float | None
) -> Iterable[Trajectory]:
    for episode in episodes:
        places = (place for history in episode.conversations for place in history.places)
        if not (
            0 < episode.opening <= len(episode.messages)
            and all(map(is_message, episode.messages))
            and all(0 <= place < len(episode.messages) for place in places)
        ):
            raise InputError(
                f"an episode in {pattern} has no opening, or a message with no known role or no text"
            )
        if (
            episode.reward is not None
            and not (episode.cut_off or any("cut_off" in message for message in episode.messages))
            and episode.reply_places()
            and (min_reward is None or episode.reward >= min_reward)
        ):
            yield episode


class Demonstrations:
    """A buffer that goes through the episodes in a new order each epoch."""

    def __init__(self, episodes: Sequence[Trajectory], size: int, seed: int, position: Position) -> None:
        self.position = position
        self._episodes = episodes
        self._size = size
        self._seed = seed
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    async def next_batch(self) -> Batch:
        places = (divmod(self.position.drawn + offset, len(self._episodes)) for offset in range(self._size))
        chosen = [self._order(epoch)[place] for epoch, place in places]
        episodes = [dataclasses.replace(episode, group=group) for group, episode in enumerate(chosen)]
        return Batch(episodes, episodes)

    def step_done(self) -> None:
        self.position = Position(self.position.drawn + self._size)

    async def close(self) -> None:
        pass

    def _shuffled(self, epoch: int) -> list[Trajectory]:
        return random.Random(derive_seed(self._seed, "demonstrations", epoch)).sample(
            self._episodes, len(self._episodes)
        )


def in_tokens(episode: Trajectory, renderer: Renderer, context_length: int) -> Trajectory:
    episode = _in_tokens(episode, renderer)
    if (longest := max(len(branch.tokens) for branch in episode.branches)) > context_length:
        raise InputError(
            f"a saved episode takes {longest} tokens, and the model's context is {context_length}"
        )
    return episode


def _in_tokens(episode: Trajectory, renderer: Renderer) -> Trajectory:
    """Keep the sampled tokens if they are this model's and the text is unedited. Otherwise tokenise it.

    Saved ids do not say which image they stood for, or how it was prepared.
    """
    if has_images := bool(image_urls(episode.messages)):
        renderer.require_images()
    prompt = renderer.prompt(episode.messages[: episode.opening], episode.tools)
    if (
        episode.branches
        and not has_images
        and episode.branches[0].tokens[: len(prompt)] == prompt
        and _tokens_say(episode, renderer)
    ):
        branches = [
            Branch(branch.tokens, branch.positions, turns=branch.turns) for branch in episode.branches
        ]
        return dataclasses.replace(episode, branches=branches)
    spelled = dataclasses.replace(episode, branches=[], rewards=[])
    for history in episode.histories():
        messages, tools, branch = [episode.messages[place] for place in history.places], history.tools, None
        for place in range(history.opening, len(messages)):
            if messages[place].get("weight") == 0:  # OpenAI's mark for a reply that is only context
                branch = None
            elif messages[place]["role"] == "assistant":
                before = messages[:place]
                prompt = (
                    renderer.next_prompt(branch.tokens, before, tools)
                    if branch
                    else renderer.prompt(before, tools)
                )
                reply = Sample(renderer.reply(messages[: place + 1], tools), [], [], cut_off=False)
                branch = spelled.add_tokens(prompt, reply, branch)
                spelled.rewards.append(0.0)  # which counts the turn
    return dataclasses.replace(spelled, rewards=episode.rewards)


def _tokens_say(episode: Trajectory, renderer: Renderer) -> bool:
    turns = defaultdict(list)
    for branch in episode.branches:
        for position, turn in zip(branch.positions, branch.turns, strict=True):
            turns[turn].append(branch.tokens[position])
    replies, text = episode.reply_places(), renderer.decode(episode.branches[-1].tokens)
    said = [renderer.parse(tokens, episode.tools) for tokens in turns.values()]
    observations = (
        each for each in episode.messages[episode.opening : replies[-1]] if each["role"] != "assistant"
    )
    return [*map(_gist, said)] == [_gist(episode.messages[place]) for place in replies] and all(
        message_text(each) in text for each in observations
    )


def _gist(reply: Message) -> object:
    text = content_text(with_tagged_thought(reply))  # episodes of older runs may lack the opening tag
    return text, [call.get("function") for call in reply.get("tool_calls", ())]
