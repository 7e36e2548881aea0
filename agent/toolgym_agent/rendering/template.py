"""A model's chat template, and what probing shows that it can carry."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from toolgym.chat.messages import Message, ToolSchema, content_text, message_text
from toolgym.errors import InputError, describe
from toolgym_agent.rendering import conversation
from toolgym_agent.rendering.call_formats import READERS, CallReader
from toolgym_agent.rendering.reasoning import END_THINK, THINK, Channels, dialect_of, split_thought

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# A Unicode noncharacter. It stands for an image in a message's text, until the template is applied.
IMAGE = "\ufdd1"
_DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
_QUESTION: Message = {"role": "user", "content": "probe-question"}
_SYSTEM = {"role": "system", "content": "probe-system"}
_REPLY = {"role": "assistant", "content": "probe-reply"}
_PREFILL_END = "probe-prefill-end"
_PROBE_ARGUMENTS = {"words": "probe words", "count": 2}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {
                "words": {"type": "string", "description": "Some words."},
                "count": {"type": "integer", "description": "How many."},
            },
            "required": ["words", "count"],
        },
    },
}


class ChatTemplate:
    """Turns a conversation into text with the tokenizer's template, or a plain one if it has none.

    `image_marker` is the token that it writes for an image, if the model takes images.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: Mapping[str, Any],
        end_tokens: Iterable[int],
        image_marker: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._image_marker = image_marker
        self.options = dict(options)
        if not (tokenizer.chat_template or self.options.get("chat_template")):
            logger.warning("The model has no chat template, so a plain one is used.")
            self.options["chat_template"] = "{{ bos_token }}" * _has_bos(tokenizer) + _DEFAULT_TEMPLATE
        self.source: str = tokenizer.get_chat_template(self.options.get("chat_template"), [_PROBE_TOOL])
        self.dialect = dialect_of(self.source)
        self.wants_parts = False
        if "probe-question" not in self._probe([_QUESTION]):
            self.wants_parts = "probe-question" in self._probe([_in_parts(_QUESTION)])
        self.special_tokens = {
            id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ends = sorted({*end_tokens, *eos, *self._closing_tokens()})
        self.end_tokens = {id: str(tokenizer.decode([id])) for id in ends}
        if not self.end_tokens:
            raise InputError("the tokenizer has no end-of-sequence token, so a reply could never end")

    def render(self, messages: list[Message], tools: list[ToolSchema], asking: bool = True) -> str:
        """Return the conversation, and then what asks for the assistant's next turn."""
        messages = [*map(conversation.with_tagged_thought, conversation.without_prefills(messages))]
        if not self.takes_developer:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if not self.takes_several_systems:
            messages = conversation.with_one_system(messages)
        if tools and self.call_reader:
            messages = conversation.with_decoded_calls(conversation.answer_text_calls_in_text(messages))
            messages = messages if self._takes_parallel_calls else conversation.with_one_call_a_turn(messages)
        else:
            messages, tools = conversation.tools_in_text(messages, tools), []
        if not self.takes_system:
            messages = conversation.without_system(messages)
        if not self.takes_several_users:
            messages = conversation.with_turns_taken(messages)
        if self._wants_thought_apart:
            is_alone = isinstance(self.dialect, Channels)
            messages = [conversation.with_thought_in_fields(message, is_alone) for message in messages]
        return self._apply(messages, tools, asking)

    def prompt(self, messages: list[Message], tools: list[ToolSchema]) -> str:
        """Like `render`, but a last message of the assistant's is left open for the model to continue."""
        if not (prefill := conversation.prefill_of(messages)):
            return self.render(messages, tools)
        asked = self.render(messages[:-1], tools)
        if THINK in prefill and END_THINK not in prefill:
            before, _, thought = prefill.partition(THINK)
            if self.dialect.opens_thought(asked) and not before.strip():
                return asked + thought.lstrip("\n")
            return self._before_thought(asked) + before + self.dialect.opener + thought
        marked = [*messages[:-1], {"role": "assistant", "content": prefill + _PREFILL_END}]
        return asked + self._said(asked, marked, tools).partition(_PREFILL_END)[0]

    def reply(self, messages: list[Message], tools: list[ToolSchema]) -> str:
        """Return the last message as the assistant says it when asked, with its end token."""
        if (
            len(messages[-1].get("tool_calls") or ()) > 1
            and self.call_reader
            and not self._takes_parallel_calls
        ):
            raise InputError("a reply makes several calls, and the model's chat template takes one at a time")
        whole = conversation.without_prefills(messages)
        asked = self.render(whole[:-1], tools)
        said = self._said(asked, whole, tools)
        if len(whole) < len(messages) and conversation.prefill_of(messages[:-1]):
            said = (asked + said).removeprefix(self.prompt(messages[:-1], tools)).removeprefix(asked)
        ends = [(said.index(end), end) for end in self.end_tokens.values() if end in said]
        usual_end = self._tokenizer.eos_token or min(self.end_tokens.values())
        length, end = min(ends, default=(len(said), usual_end))
        return said[:length] + str(end)

    def _said(self, asked: str, messages: list[Message], tools: list[ToolSchema]) -> str:
        """Return what follows `asked`. Many templates drop a thought, or open one only when they ask."""
        last = conversation.with_tagged_thought(messages[-1])
        thought, rest = split_thought(last["content"])
        whole = self.render(messages, tools, asking=False)
        is_opened = self.dialect.opens_thought(asked)
        said = whole[len(asked) :] if whole.startswith(asked) else None
        if (
            said is not None
            and (thought or "").strip() in said
            and (not is_opened or self.dialect.closer in said)
        ):
            return said
        start, bare = self._before_thought(asked), last | {"content": rest.lstrip()}
        whole = self.render([*messages[:-1], bare], tools, asking=False)
        body = whole[len(start) :] if whole.startswith(start) else message_text(bare)
        body = re.sub(rf"^\s*{self._empty_thought}\s*", "", body)
        if not is_opened and (thought is None or start != asked):  # the prompt has closed the thought
            return body
        gap = rest[: len(rest) - len(rest.lstrip())]
        opening = (thought or "").lstrip("\n") if is_opened else self.dialect.opener + (thought or "")
        return opening + self.dialect.closer + gap + body

    def _before_thought(self, asked: str) -> str:
        """Return the prompt without the thought that it opens, or opens and closes."""
        ending = re.search(
            rf"(?:{self._empty_thought}|{re.escape(self.dialect.opener.rstrip())})\s*\Z", asked[-100:]
        )
        is_thought = ending and not isinstance(self.dialect, Channels)
        return asked[: -len(ending[0])] if ending and is_thought else asked

    @property
    def _empty_thought(self) -> str:
        return rf"(?:{re.escape(self.dialect.opener.rstrip())}\s*)?{re.escape(self.dialect.closer)}"

    @functools.cached_property
    def usually_opens_thought(self) -> bool:
        return self.dialect.opens_thought(self._probe([_QUESTION]))

    @functools.cached_property
    def reply_ending(self) -> str:
        """The markup between a reply's text and its end token, such as Cohere's `<|END_RESPONSE|>`."""
        after = self._probe([_QUESTION, _REPLY], asking=False).partition("probe-reply")[2]
        places = [after.index(end) for end in self.end_tokens.values() if end in after]
        return after[: min(places, default=0)].strip()

    @functools.cached_property
    def call_reader(self) -> CallReader | None:
        """The reader that recovers a call as this template writes it, if the template carries tools."""
        written = self._written_probe_call()
        for reader in READERS:
            calls = reader(written, [_PROBE_TOOL])[1]
            if [(call.name, call.arguments) for call in calls] == [("probe_tool", _PROBE_ARGUMENTS)]:
                return reader
        if re.search(r"\btool(?:s|_calls)\b|function_calls", self.source):
            logger.warning(
                "The chat template of %s has a tool format of its own, but does not both list the tools and "
                "write calls in a way that toolgym reads. So toolgym's own format is used, which the model "
                "may not know.",
                self._tokenizer.name_or_path or "the model",
            )
        return None

    @functools.cached_property
    def takes_system(self) -> bool:
        return "probe-system" in self._probe([_SYSTEM, _QUESTION])

    @functools.cached_property
    def takes_developer(self) -> bool:
        """Many templates print any role, so one must also name this one."""
        return "developer" in self.source and self._keeps(
            [_SYSTEM, _QUESTION | {"role": "developer"}, _QUESTION]
        )

    @functools.cached_property
    def takes_several_systems(self) -> bool:
        return self._keeps([_SYSTEM, _SYSTEM, _QUESTION, _REPLY, _SYSTEM, _QUESTION])

    @functools.cached_property
    def takes_several_users(self) -> bool:
        return self._keeps([_QUESTION, _QUESTION])

    @functools.cached_property
    def _takes_parallel_calls(self) -> bool:
        return self._probe([_QUESTION, *_probe_turn(calls=2)], [_PROBE_TOOL]).count("probe words") == 2

    @functools.cached_property
    def _wants_thought_apart(self) -> bool:
        """Whether the template takes reasoning only as a field of the message."""
        if self.dialect.opener != THINK:
            return True
        tagged = _REPLY | {"content": f"{THINK}\nprobe-thought\n{END_THINK}\n\nprobe-reply"}
        apart = conversation.with_thought_in_fields(tagged, alone_in_calls=False)
        inline, own = (self._probe([_QUESTION, reply], asking=False) for reply in (tagged, apart))
        return inline.partition("probe-question")[2].count(END_THINK) != 1 and "probe-thought" in own

    @functools.cached_property
    def _image_markup(self) -> dict[str, str]:
        """How to write an image in the text of each role whose image parts the template does not show."""
        parts = [{"type": "text", "text": "probe-before"}, {"type": "image"}]
        shown = {"content": [*parts, {"type": "text", "text": "probe-after"}]}
        call, result = _probe_turn(calls=1)
        probes = {
            "user": self._probe([_QUESTION | shown]),
            "tool": self._probe([_QUESTION, call, result | shown], [_PROBE_TOOL]),
            "system": self._probe([_SYSTEM | shown, _QUESTION]),
            "developer": self._probe([_SYSTEM | shown | {"role": "developer"}, _QUESTION]),
        }
        marker = str(self._image_marker)
        lacking = [role for role, text in probes.items() if marker not in text or "probe-after" not in text]
        usual = probes["user"].partition("probe-before")[2].partition("probe-after")[0]
        return dict.fromkeys(lacking, usual if marker in usual else marker)

    def _with_images(self, message: Message) -> Message:
        if not isinstance(text := message.get("content"), str) or IMAGE not in text:
            return message
        if markup := self._image_markup.get(message["role"]):
            return message | {"content": text.replace(IMAGE, markup)}
        pieces = filter(None, re.split(f"({IMAGE})", text))
        parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
        return message | {"content": parts}

    def _keeps(self, messages: list[Message]) -> bool:
        numbered = [each | {"content": f"probe-{number}-text"} for number, each in enumerate(messages)]
        text = self._probe(numbered)
        return all(text.count(each["content"]) == 1 for each in numbered)

    def _closing_tokens(self) -> set[int]:
        """Base models' templates close a reply with a token that their configs do not list."""
        if self.dialect.ends:
            return {id for id, token in self.special_tokens.items() if token in self.dialect.ends}
        text = self._probe([_QUESTION, _REPLY], asking=False)
        after = self._tokenizer.encode(text.partition("probe-reply")[2].strip(), add_special_tokens=False)
        return {token for token in after[:1] if token in self.special_tokens}

    def _written_probe_call(self) -> str:
        asked = self._probe([_QUESTION], [_PROBE_TOOL])
        answered = self._probe([_QUESTION, *_probe_turn(calls=1)], [_PROBE_TOOL])
        if "probe-description" not in asked or "probe-result" not in answered:
            return ""
        header = self._before_thought(asked).partition("probe-question")[2]
        written = answered.partition("probe-question")[2].removeprefix(header)
        for end in (*self.end_tokens.values(), *self.dialect.ends):
            written = written.partition(end)[0]
        return self.dialect.to_common(written, opened=False)

    def _probe(self, messages: list[Any], tools: Iterable[ToolSchema] = (), asking: bool = True) -> str:
        try:
            return self._apply(messages, [*tools], asking)
        except InputError:
            return ""

    def _apply(self, messages: list[Message], tools: list[ToolSchema], asking: bool = True) -> str:
        if self._image_marker:
            messages = [*map(self._with_images, messages)]
        if self.wants_parts:
            messages = [*map(_in_parts, messages)]
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=[*tools] or None,
                tokenize=False,
                add_generation_prompt=asking,
                **self.options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refused the conversation: {describe(error)}"
            ) from error
        return str(text)


def _has_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """GPT-2's first token is also its last, and it starts a text with neither."""
    bos = tokenizer.bos_token_id
    return bos is not None and (bos != tokenizer.eos_token_id or tokenizer.encode("a")[0] == bos)


def _in_parts(message: Message) -> Message:
    if isinstance(message.get("content"), list):
        return message
    return message | {"content": [{"type": "text", "text": content_text(message)}]}


def _probe_turn(calls: int) -> list[Message]:
    function = {"name": "probe_tool", "arguments": _PROBE_ARGUMENTS}
    ids = [f"call{number:05d}" for number in range(calls)]
    entries = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [
        {"role": "tool", "tool_call_id": id, "name": "probe_tool", "content": "probe-result"} for id in ids
    ]
    return [{"role": "assistant", "content": "", "tool_calls": entries}, *results]
