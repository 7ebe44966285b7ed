"""Renders chats with the model's chat template, and notes which of their parts the template has no place for."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import Refused, first_line
from ..wording import listed
from .chats import REASONING_FIELDS
from .documents import Chat, Message, Text, cleaned
from .tokenizer import Tokenizer


def _without_fields(chat: Chat, *names: str) -> Chat:
    return replace(chat, messages=[{k: v for k, v in message.items() if k not in names} for message in chat.messages])


# How to take each optional part out of a chat. If that leaves the rendered text as it was, the template ignores it.
_PARTS: dict[str, Callable[[Chat], Chat]] = {
    "tools": lambda chat: replace(chat, options={k: v for k, v in chat.options.items() if k != "tools"}),
    "tool calls": lambda chat: _without_fields(chat, "tool_calls"),
    "reasoning": lambda chat: _without_fields(chat, *REASONING_FIELDS),
}


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        self._render_chat, self._name = tokenizer.render_chat, name
        self._is_rendered: dict[str, bool] = {}  # for each part that some chat had, whether any chat's text showed it
        self._has_joined_pairs = False

    @property
    def warnings(self) -> list[str]:
        if self._has_joined_pairs:
            return [f"The tokenizer has no chat template, so each question and answer of {self._name} is plain text."]
        if ignored := [part for part, is_rendered in self._is_rendered.items() if not is_rendered]:
            parts = listed(ignored, "and")
            return [f"The model's chat template leaves out the {parts} of {self._name}, so calibration does too."]
        return []

    def text_of(self, chat: Chat) -> Text:
        """Renders a chat as text. The template marks where it ends, so no separator token goes between two chats."""
        if self._render_chat is None:
            return self._joined(chat)
        text = self._rendered(chat)
        for part, remove in _PARTS.items():
            if not self._is_rendered.get(part) and (bare := remove(chat)) != chat:
                self._is_rendered[part] = True
                with suppress(Refused):
                    self._is_rendered[part] = self._rendered(bare) != text
        return Text(cleaned(text), continues=True)

    def _joined(self, chat: Chat) -> Text:
        if not chat.is_pair:
            fix = "Give plain text instead, or a tokenizer that has a template with --tokenizer."
            raise Refused(f"{self._name} holds chats, and the tokenizer has no chat template.", fix)
        self._has_joined_pairs = True
        texts = (message.get(name) for message in chat.messages for name in (*REASONING_FIELDS, "content"))
        return Text(cleaned("\n\n".join(filter(None, texts))))

    def _rendered(self, chat: Chat) -> str:
        assert self._render_chat
        errors = []
        for messages in _spellings(chat.messages):
            try:
                return self._render_chat(messages, chat.options)
            except Exception as error:  # a template is untrusted code in a sandbox, and can fail in any way
                errors.append(error)
        cause = f"The model's chat template rejects a conversation of {self._name}: {first_line(errors[0])}."
        raise Refused(cause, "Correct that conversation's roles and tools, or give plain text.") from errors[0]


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The forms of a chat to try in turn, since templates disagree on two things.

    Most take a tool call's arguments as an object, and some as a JSON string. Each has its own name for reasoning.
    """
    for named in ([_with_every_reasoning_name(message) for message in messages], messages):
        for convert in (_as_object, _as_string):
            yield [_with_arguments(message, convert) for message in named]


def _with_every_reasoning_name(message: Message) -> Message:
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if isinstance(reasoning, str) else message


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"].get("arguments") or {})}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _as_object(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(arguments, strict=False)
    return arguments


def _as_string(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
