"""Writing a trajectory as it happens, and keeping what the model is shown apart from all that was said."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from toolgym.chat.messages import Message, ToolSchema, with_text_added
from toolgym_agent.policies.base import Reply
from toolgym_agent.trajectory import Branch, Conversation, Trajectory


@dataclass
class Thread:
    """One conversation as the model is shown it, and the branch on which its last reply stands."""

    opening: list[Message]
    tools: list[ToolSchema]
    messages: list[Message]
    record: Conversation | None = None
    branch: Branch | None = None
    is_shortened: bool = False


class Transcript:
    def __init__(self, episode: Trajectory) -> None:
        self.episode = episode
        self.thread = Thread([], [], [])
        self._threads: dict[int, Thread] = {}
        self._is_notified = False

    @property
    def can_be_notified(self) -> bool:
        """Only an observation takes a notice, so that a task's prompt is always its own."""
        thread, said = self.thread, self.episode.messages
        is_observation = len(thread.messages) > len(thread.opening) and thread.messages[-1] is said[-1]
        return not self._is_notified and is_observation and said[-1]["role"] != "assistant"

    def notify(self, text: str) -> None:
        """It joins the last message, since many templates refuse a user's message after a tool's."""
        last = self.thread.messages[-1]
        amended = with_text_added(last, f"\n\n{text}")
        self.thread.messages[-1] = self.episode.messages[-1] = amended
        self._is_notified = True

    def hear(
        self,
        messages: list[Message],
        conversation: int | None,
        tools: list[ToolSchema],
        stop_strings: Sequence[str] | None,
    ) -> None:
        """A conversation's first messages are its opening. With no number, the present one goes on."""
        episode = self.episode
        if not self._threads:
            episode.opening, episode.tools = len(messages), tools
        if not self._threads or (conversation is not None and conversation not in self._threads):
            thread = self._threads[conversation or 0] = Thread(list(messages), tools, [])
            if conversation is not None:
                thread.record = Conversation(tools, len(messages), [])
                episode.conversations.append(thread.record)
            self.thread = thread
        elif conversation is not None:
            self.thread = self._threads[conversation]
        if stop_strings is not None:
            episode.stop_strings = list(stop_strings)
        self._add(messages)

    def say(self, reply: Reply, marked: bool = False) -> Message:
        """Take a turn, which has earned nothing yet. A reply that is `marked` tells the env of its cut."""
        action = reply.action or ""
        message = {"role": "assistant", "content": action} if isinstance(action, str) else action
        message = message | {"cut_off": True} if marked else message
        self.thread.branch = self.add_tokens(reply, self.thread.branch)
        self.episode.rewards.append(0.0)
        self._add([message])
        return message

    def add_tokens(self, reply: Reply, after: Branch | None) -> Branch | None:
        self.episode.sampled_tokens += reply.tokens
        if reply.prompt is None or reply.sample is None:
            return None
        if reply.first_part:
            after = self.episode.add_tokens(*reply.first_part, after)
        return self.episode.add_tokens(reply.prompt, reply.sample, after)

    def branch_of(self, conversation: int) -> Branch | None:
        return self._threads[conversation].branch if conversation in self._threads else None

    def view(self) -> Trajectory:
        """What the policy is to continue."""
        thread = self.thread
        if len(self._threads) == 1 and not thread.is_shortened:
            return self.episode
        return self.view_of(thread.messages, thread.tools, thread.branch)

    def view_of(
        self, messages: list[Message], tools: list[ToolSchema], branch: Branch | None = None
    ) -> Trajectory:
        opening = min(len(self.thread.opening), len(messages))
        branches = [branch] if branch else []
        return dataclasses.replace(
            self.episode, messages=messages, opening=opening, tools=tools, branches=branches, conversations=[]
        )

    def _add(self, messages: list[Message]) -> None:
        said = self.episode.messages
        if record := self.thread.record:
            record.places += range(len(said), len(said) + len(messages))
        said += messages
        self.thread.messages += messages
