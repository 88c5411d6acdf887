"""Conversations in OpenAI's or ShareGPT's form, as `apply_chat_template` takes them."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from fsdbench.datasets.readers.records import RecordError

_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)""", re.DOTALL)


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    """Each has a role (system, user, assistant or tool), a content, and perhaps further keys."""
    tools: list[Any] | None = None
    start: int = 0
    """Only the assistant's turns from this index on count."""


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= set(value))


def is_conversation(cell: object) -> bool:
    """Whether it is a list of messages, or one that was written out for a table's cell."""
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return isinstance(cell, list) and any(map(is_message, cell))


def as_list(cell: Any, name: str) -> list[Any]:
    value = parsed(cell, name)
    if not isinstance(value, list):
        raise RecordError(f"{name!r} holds {str(value)[:40]!r}, which is no list")
    return value


def optional_list(cell: Any, name: str) -> list[Any]:
    return [] if cell in (None, "", "null") else as_list(cell, name)


def messages_of(cell: Any, name: str) -> list[dict[str, Any]]:
    return [_message(one, number) for number, one in enumerate(as_list(cell, name), 1)]


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def chat_of(messages: list[dict[str, Any]], system: str | None, tools: Any, start: int) -> Chat:
    """`system` and `tools` are the record's own, beside its messages."""
    if system and messages:
        if messages[0]["role"] != "system":
            messages, start = [turn("system", system), *messages], start + 1 if start else 0
        elif messages[0]["content"] != system:
            raise RecordError("its system column and its system message differ")
    return Chat(
        messages, [parsed(t, "tools") for t in optional_list(tools, "tools")] or None, start
    )


def parsed(cell: Any, name: str) -> Any:
    """A table's cell holds a list as JSON, or in Python's form if pandas wrote it."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(cell.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise RecordError(
                f"{name!r} is not valid JSON ({error})",
                "Correct it, or save the data as JSON Lines",
            ) from error


def _message(stored: Any, number: int) -> dict[str, Any]:
    if not isinstance(stored, Mapping):
        raise RecordError(f"message {number} is {str(stored)[:40]!r}, without a role and a content")
    rest = {key: value for key, value in stored.items() if value is not None}
    speaker = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise RecordError(
            f"message {number} has the role {speaker!r}, not system, user, assistant or tool"
        )
    if speaker == "function_call" and content is not None:
        rest["function_call"], content = parsed(content, "function_call"), None
    if calls := rest.pop("function_call", None):
        calls = calls if isinstance(calls, list) else [calls]
        rest["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    # Templates ask whether the key is there, not whether it has any calls.
    if not rest.get("tool_calls"):
        rest.pop("tool_calls", None)
    elif content is None:
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of_part(part, number) for part in content)
    if not isinstance(content, str):
        raise RecordError(f"message {number} has no text as its content")
    return turn(role, content) | rest


def _text_of_part(part: Any, number: int) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise RecordError(f"message {number} has a part that is no text, such as an image")
    return text
