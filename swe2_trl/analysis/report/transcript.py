"""An episode's messages as plain text of bounded size. Whatever a model or a tool wrote, it is never an error."""

import json
from dataclasses import dataclass
from typing import Any

_HEAD_CHARACTERS, _TAIL_CHARACTERS = 900, 500
_HEAD_ITEMS, _TAIL_ITEMS = 8, 6
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Cut:
    """The mark left where something was taken out."""

    count: int
    what: str


@dataclass(frozen=True)
class Message:
    role: str
    speaker: str
    reasoning: list[str | Cut]
    content: list[str | Cut]
    calls: list[list[str | Cut]]


def transcript(messages: Any) -> list[Message | Cut]:
    kept = _shortened(_listed(messages), "messages")
    return [message if isinstance(message, Cut) else _message(message) for message in kept]


def pieces(value: Any) -> list[str | Cut]:
    """`value` as text. If it is long, its two ends with a cut between."""
    text = _text(value)
    extra = len(text) - _HEAD_CHARACTERS - _TAIL_CHARACTERS
    if extra < 100:
        return [text] if text else []
    return [text[:_HEAD_CHARACTERS], Cut(extra, "characters"), text[-_TAIL_CHARACTERS:]]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _shortened(items: list[Any], what: str) -> list[Any]:
    extra = len(items) - _HEAD_ITEMS - _TAIL_ITEMS
    return items if extra < 2 else [*items[:_HEAD_ITEMS], Cut(extra, what), *items[-_TAIL_ITEMS:]]


def _message(message: Any) -> Message:
    fields = message if isinstance(message, dict) else {"content": message}
    role = _text(fields.get("role")) or "text"
    speaker = f"{role}: {_text(fields['name'])}" if fields.get("name") else role
    calls = _shortened(_listed(fields.get("tool_calls")), "tool calls")
    return Message(
        role=role if role in _ROLES else "other",
        speaker=speaker[:80],
        reasoning=pieces(fields.get("reasoning_content")),
        content=pieces(fields.get("content")),
        calls=[[call] if isinstance(call, Cut) else pieces(_call(call)) for call in calls],
    )


def _call(call: Any) -> str:
    function = call.get("function", call) if isinstance(call, dict) else call
    if not isinstance(function, dict) or "name" not in function:
        return _text(call)
    return f"{function['name']}({_text(function.get('arguments'))})"


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if isinstance(value, dict) and value.get("type") == "text":
        return _text(value.get("text"))
    return json.dumps(value, ensure_ascii=False)
