"""Conversations to tokens, and sampled tokens to messages."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from toolgym.chat.calls import CLOSE, OPEN, read_calls
from toolgym.chat.images import ImageFile, read_image, require_few_images
from toolgym.chat.messages import (
    NOT_SHOWN,
    Message,
    ToolSchema,
    content_text,
    image_urls,
    is_image,
    message_text,
)
from toolgym.errors import InputError
from toolgym_agent.image_tokens import NoVisionError
from toolgym_agent.rendering.call_formats import read_tagged_json
from toolgym_agent.rendering.conversation import prefill_of, with_tagged_thought, without_prefills
from toolgym_agent.rendering.exported import exported_template
from toolgym_agent.rendering.images import ImageExpander
from toolgym_agent.rendering.reasoning import END_THINK, THINK, Channels, split_thought
from toolgym_agent.rendering.template import IMAGE, ChatTemplate

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

# A Unicode noncharacter. It goes inside any special token that a message spells out, and text is tokenised
# in pieces between the breaks, so a tool's output or a row cannot end a turn or open one.
_BREAK = "\ufdd0"
_ASSISTANT_MARKUP = (THINK, END_THINK, OPEN, CLOSE)
_PROMPT_END_TOKENS = 32  # enough to hold any marker that opens a thought


class Renderer:
    """Speaks a model's chat template and tool-call format.

    Args:
        tokenizer: A transformers tokenizer.
        end_tokens: Tokens that end a reply, beside the tokenizer's and the template's own.
        template_kwargs: Passed to the template, such as `enable_thinking`.
        processor: A vision-language model's transformers processor. Without one, images are refused.
        image_kwargs: Passed to its image processor, such as `do_image_splitting`.
    """

    why_no_images = "the Renderer was made without processor="

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        end_tokens: Iterable[int] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        processor: Any = None,
        image_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if image_kwargs and processor is None:
            raise InputError("image_kwargs needs processor=")
        self._tokenizer = tokenizer
        self._images = images = None if processor is None else ImageExpander(processor, image_kwargs or {})
        options = dict(template_kwargs or {})
        if images and processor.chat_template and not tokenizer.chat_template:
            options.setdefault("chat_template", processor.chat_template)
        self._template = ChatTemplate(tokenizer, options, end_tokens, images.marker if images else None)
        self.end_tokens = frozenset(self._template.end_tokens)
        self._end = re.compile("|".join(map(re.escape, self._template.end_tokens.values())))
        spellings = {*self._template.special_tokens.values(), *self._template.end_tokens.values()}
        if images:
            spellings |= {images.marker, images.placeholder_text, IMAGE}
        self._special = _first_character_of(spellings)
        self._special_in_reply = _first_character_of(spellings.difference(_ASSISTANT_MARKUP))

    def prompt(self, messages: list[Message], tools: list[ToolSchema]) -> list[int]:
        """Return the tokens that ask for the assistant's next turn, or to continue its last message."""
        files = self._files(messages)
        messages, tools = self._guarded(messages), _broken(tools, self._special)
        render = self._template.prompt if prefill_of(messages) else self._render
        return self._encode(render(messages, tools), files)

    def next_prompt(self, tokens: list[int], messages: list[Message], tools: list[ToolSchema]) -> list[int]:
        """Return the next turn's prompt, given the last turn's prompt and sample as `tokens`.

        It extends `tokens`, unless the template rewrites what came before, as those that drop reasoning do.
        """
        files = self._files(messages)
        messages, tools = self._guarded(without_prefills(messages)), _broken(tools, self._special)
        whole = self._render(messages, tools)
        start = self._end_of_reply(whole, messages, tools)
        if start is None:
            return self._encode(whole, files)
        new_files = files[whole.count(self._images.marker, 0, start) :] if self._images else []
        # The end token that was sampled stands. If none was, the template's own is context like the rest.
        return tokens + self._encode(whole[start:], new_files)[tokens[-1] in self.end_tokens :]

    def reply(self, messages: list[Message], tools: list[ToolSchema]) -> list[int]:
        """Return the tokens with which the model would say the last message, after the others' `prompt`."""
        return self._encode(self._template.reply(self._guarded(messages), _broken(tools, self._special)))

    def image(self, file: ImageFile) -> list[int]:
        """Return the tokens that the processor writes for an image, without the template's around them."""
        return self._encode(self.require_images().marker, [file])

    def require_images(self) -> ImageExpander:
        if not self._images:
            raise NoVisionError(f"the model cannot be shown images: {self.why_no_images}")
        return self._images

    def parse(
        self,
        tokens: Sequence[int],
        tools: list[ToolSchema],
        first_call: int = 0,
        *,
        prompt: Sequence[int] | None = None,
        prefill: str = "",
    ) -> Message:
        """Return a sample as an assistant message, with any reasoning in `<think>` tags.

        Calls that cannot be read stay in its text. `prompt` shows whether the sample starts inside a
        thought; by default it does if the template's prompts do. `prefill` is the text that it continues.
        """
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        dialect = self._template.dialect
        if not isinstance(dialect, Channels):  # whose last message must be seen to end
            text = text.removesuffix(self._template.reply_ending)
        if prefill:
            is_open = THINK in prefill and END_THINK not in prefill and dialect.opener != THINK
            text = prefill + dialect.to_common(text, is_open).removeprefix(THINK * is_open)
        elif prompt is None:
            text = dialect.to_common(text, self._template.usually_opens_thought)
        else:
            text = dialect.to_common(text, dialect.opens_thought(self.decode(prompt[-_PROMPT_END_TOKENS:])))
        if tools:
            content, calls = (self._template.call_reader or read_tagged_json)(text, tools)
            if calls and not any(call.fault for call in calls):
                entries = [
                    call.to_openai(f"call{number:05d}") for number, call in enumerate(calls, first_call)
                ]
                return {"role": "assistant", "content": content, "tool_calls": entries}
        return {"role": "assistant", "content": text}

    def closing_of_thought(self, last_words: str) -> list[int]:
        """Return the tokens that end an open thought with these words."""
        return self._encode(last_words + self._template.dialect.closer)

    def exported_template(self) -> str:
        """Return a Jinja template with which transformers, or a server, gives these same prompts."""
        return exported_template(self._template)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _end_of_reply(self, whole: str, messages: list[Message], tools: list[ToolSchema]) -> int | None:
        """Find the last reply's end token in `whole`, if everything up to there is as the model saw it."""
        last = max(number for number, message in enumerate(messages) if message["role"] == "assistant")
        asked = self._render(messages[:last], tools)
        if not whole.startswith(asked) or not (end := self._end.search(whole, len(asked))):
            return None
        said = _squeezed(whole[len(asked) : end.start()])
        parts = split_thought(content_text(with_tagged_thought(messages[last])))
        if any(_squeezed(part or "") not in said for part in parts):
            return None
        # The end token must close the reply, not the observation after it.
        altered = [{**message, "content": _BREAK} for message in messages[last + 1 :]]
        if not self._render(messages[: last + 1] + altered, tools).startswith(whole[: end.end()]):
            return None
        return end.start()

    def _render(self, messages: list[Message], tools: list[ToolSchema]) -> str:
        try:
            return self._template.render(messages, tools)
        except InputError:  # some templates refuse an empty reply, and a break gives no token
            return self._template.render([*map(_not_empty, messages)], tools)

    def _files(self, messages: list[Message]) -> list[ImageFile]:
        """A text model may use a server's tools although one of them, such as a screenshot, gives images."""
        if not (urls := image_urls(messages)):
            return []
        if not self._images and not image_urls(each for each in messages if each["role"] != "tool"):
            _warn_of_unseen_images(self.why_no_images)
            return []
        self.require_images()
        require_few_images(len(urls))
        return [*map(read_image, urls)]

    def _guarded(self, messages: list[Message]) -> list[Message]:
        return [
            self._guarded_reply(message) if message["role"] == "assistant" else self._guarded_input(message)
            for message in messages
        ]

    def _guarded_input(self, message: Message) -> Message:
        """Its content becomes one string. Texts are joined first, since two could spell a token together."""
        if not isinstance(content := message.get("content"), list):
            return dict(_broken(message, self._special))
        texts = [""]
        for part in content:
            texts[-1:] = [texts[-1], ""] if is_image(part) else [texts[-1] + part["text"]]
        text = (IMAGE if self._images else NOT_SHOWN).join(_broken(texts, self._special))
        return {**_broken(message | {"content": ""}, self._special), "content": text}

    def _guarded_reply(self, reply: Message) -> Message:
        """Templates decode a call's arguments, and so would spell out a token that the JSON had escaped."""
        guarded: Message = _broken(reply, self._special_in_reply)
        entries = guarded.get("tool_calls") or ()
        for entry, call in zip(entries, read_calls(reply) if entries else (), strict=False):
            if (arguments := _broken(call.arguments, self._special)) != call.arguments:
                entry["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        return guarded

    def _encode(self, text: str, files: Sequence[ImageFile] = ()) -> list[int]:
        if files and self._images:
            return self._images.with_images(self._encode(self._images.expanded(text, files)), files)
        encode = self._tokenizer.encode
        return [
            id
            for piece in text.split(_BREAK)
            for id in encode(piece, add_special_tokens=False, verbose=False)
        ]


@functools.cache
def _warn_of_unseen_images(why: str) -> None:
    logger.warning("A tool returned an image, and the model is told that it is not shown, since %s.", why)


def _first_character_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings))})).", re.DOTALL)


def _broken(value: Any, special: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        broken = special.sub(rf"\g<0>{_BREAK}", value)
        return broken.replace(IMAGE + _BREAK, _BREAK)  # only an image may be written so
    if isinstance(value, dict):
        return {_broken(key, special): _broken(item, special) for key, item in value.items()}
    return [_broken(item, special) for item in value] if isinstance(value, list) else value


def _not_empty(message: Message) -> Message:
    is_empty = message["role"] == "assistant" and not message_text(message).strip()
    return message | {"content": content_text(message) + _BREAK} if is_empty else message


def _squeezed(text: str) -> str:
    return "".join(text.split())
