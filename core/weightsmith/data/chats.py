"""Turns a row's conversation into what a chat template takes: messages in OpenAI's form, and tools."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import Refused
from .documents import Chat, Message, cleaned

Cells = Mapping[str, Any]  # a row, with the names of its columns in lower case

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
_SYSTEM_COLUMNS = ("system", "system_prompt")
_MEDIA_PARTS = ("image", "audio", "video", "file")


def parsed(value: Any, place: str, fix: str) -> Any:
    """Parses a string as JSON, which is how a table holds a list. Other values stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{place} is not valid JSON: {getattr(error, 'msg', 'too deep or too long')}.", fix) from error


def is_blank(cell: object) -> bool:
    return cell is None or cell == [] or cell == {} or (isinstance(cell, str) and not cell.strip())


def is_message(item: object) -> bool:
    return isinstance(item, dict) and any(key.lower() in ("role", "from") for key in item)


def chat_of(items: list[Any], cells: Cells, columns: tuple[str, ...], place: str, *, is_pair: bool = False) -> Chat:
    """Builds a row's chat from its messages, and the system prompt, tools and template arguments in its columns."""
    messages = [_message(parsed(item, place, "Write each message as a JSON object."), place) for item in items]
    system = next((name for name in _SYSTEM_COLUMNS if isinstance(cells.get(name), str) and cells[name].strip()), None)
    if system and all(message["role"] != "system" for message in messages):
        messages, columns = [{"role": "system", "content": cleaned(cells[system])}, *messages], (system, *columns)
    options, option_columns = _options(cells, place)
    return Chat(messages, options, is_pair, columns=(*columns, *option_columns))


def pair_chat(cells: Cells, question: str, answer: str, place: str) -> Chat:
    """The chat of a row that has a question and an answer as columns, such as an Alpaca row with its history."""
    asked = [name for name in dict.fromkeys((question, "input", "context")) if not is_blank(cells.get(name))]
    if unfit := [name for name in (*asked, answer) if not isinstance(cells[name], str | int | float | None)]:
        raise Refused(f"{place} has no text in its column '{unfit[0]}'.", "Name one column with --calib-column.")
    fix = "Write the history as a JSON list of [question, answer] pairs."
    history = [] if is_blank(cells.get("history")) else parsed(cells["history"], place, fix)
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise Refused(f"{place} has a history that is not a list of pairs.", fix)
    turns = [*history, ["\n".join(str(cells[name]) for name in asked), cells[answer]]]
    items = [
        {"role": role, "content": str(text)}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
        if not is_blank(text)
    ]
    reasoning = [name for name in REASONING_FIELDS if isinstance(cells.get(name), str) and not is_blank(cells[answer])]
    items[-1] |= {name: cells[name] for name in reasoning}
    columns = (*asked, *reasoning, answer)
    return chat_of(items, cells, ("history", *columns) if history else columns, place, is_pair=True)


def _options(cells: Cells, place: str) -> tuple[dict[str, Any], list[str]]:
    """The chat template's arguments other than the messages, and the columns that they came from."""
    options: dict[str, Any] = {}
    used = [name for name in ("tools", "functions", "chat_template_kwargs") if not is_blank(cells.get(name))]
    for name in used:
        fix = f"Write the {name} of each row as a JSON {'object' if name == 'chat_template_kwargs' else 'list'}."
        value = parsed(cells[name], place, fix)
        if not isinstance(value, dict if name == "chat_template_kwargs" else list):
            raise Refused(f"{place} has {str(value)[:40]!r} as its {name}.", fix)
        if isinstance(value, dict):
            options |= value
        elif tools := [parsed(tool, place, fix) for tool in value]:
            options["tools"] = tools if name == "tools" else [{"type": "function", "function": tool} for tool in tools]
    documents = cells.get("documents")
    if documents and isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        options["documents"], used = documents, [*used, "documents"]
    if not is_blank(cells.get("reasoning_effort")):
        options["reasoning_effort"], used = cells["reasoning_effort"], [*used, "reasoning_effort"]
    return options, used


def _message(item: object, place: str) -> Message:
    """One message with all its fields. ShareGPT's names, and OpenAI's older `function_call`, become today's."""
    names = {"from": "role", "value": "content"}
    given = item.items() if isinstance(item, Mapping) else ()
    message = {names.get(name.lower(), name.lower()): value for name, value in given if value is not None}
    if isinstance(message.get("content"), list):
        message |= _joined_parts(message["content"], place)
    if str(message.get("role")).lower() == "function_call":
        message = {"role": "assistant", "function_call": message.get("content")}
    calls = _tool_calls(message.pop("tool_calls", None) or message.pop("function_call", None), place)
    if calls or any(name in message for name in REASONING_FIELDS):
        message.setdefault("content", "")
    role, content = message.get("role"), message.get("content")
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(role, str) or not isinstance(content, str):
        raise Refused(f"{place} has a message without a role or content.", "Give each message both, as text.")
    message |= {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
    return message | {"tool_calls": calls} if calls else message


def _joined_parts(parts: list[Any], place: str) -> Message:
    """The text and the reasoning of a content that is a list of parts. Calibration runs no images or sound."""
    fields = {"content": ""}
    for part in ({"text": part} if not isinstance(part, Mapping) else part for part in parts):
        kind = str(part.get("type") or "text")
        if isinstance(part.get("thinking"), str):
            fields["thinking"] = fields.get("thinking", "") + part["thinking"]
        elif "text" in kind or part.get("text"):
            fields["content"] += str(part.get("text") or "")
        elif not any(medium in kind for medium in _MEDIA_PARTS):
            fix = "Write the chat in OpenAI's form, with tool_calls and messages of the role 'tool'."
            raise Refused(f"{place} has a message with a part of the type {kind[:40]!r}.", fix)
    return fields


def _tool_calls(value: object, place: str) -> list[dict[str, Any]]:
    if is_blank(value):
        return []
    fix = 'Write tool calls as [{"type": "function", "function": {"name": ..., "arguments": ...}}].'
    found = parsed(value, place, fix)
    calls = [parsed(call, place, fix) for call in (found if isinstance(found, list) else [found])]
    if not all(isinstance(call, dict) and isinstance(call.get("function", call), dict) for call in calls):
        raise Refused(f"{place} has a tool call that is not a JSON object.", fix)
    return [call if "function" in call else {"type": "function", **call, "function": call} for call in calls]
