"""From records to examples: texts, pairs, token ids, or chats in OpenAI's or ShareGPT's form."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fsdbench.datasets.readers.interface import ReadOptions, listed
from fsdbench.datasets.readers.tables.columns import (
    Columns,
    RecordError,
    Records,
    plain,
    require_characters,
)
from fsdbench.datasets.readers.tables.spreadsheets import is_error
from fsdbench.datasets.readers.texts.columns import (
    TextColumns,
    choose_columns,
    holds_chats,
    is_conversation,
)
from fsdbench.estimators import FsdError

_FOR_EACH_TOKEN = (
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "completion_mask",
    "assistant_masks",
)
TOKEN_COLUMNS = (
    "input_ids",
    *_FOR_EACH_TOKEN,
    "labels",
    "decoder_input_ids",
    "decoder_attention_mask",
)
# The columns that go with a conversation or an instruction, and what each holds.
_BESIDE = dict.fromkeys(["system", "systemprompt", "systemmessage"], "system")
_BESIDE |= {"tools": "tools", "history": "history"}
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}


class Chat(NamedTuple):
    """A conversation, as `apply_chat_template` takes it."""

    messages: list[dict[str, Any]]
    """Each has a role (system, user, assistant or tool), a content, and perhaps further keys."""
    tools: list[Any] | None = None
    start: int = 0
    """Only the assistant's turns from this index on count."""


class Pair(NamedTuple):
    first: str
    second: str
    is_answer: bool
    """Whether `second` answers or translates `first`. Otherwise both are inputs."""
    system: str | None = None


@dataclass(frozen=True)
class Texts:
    examples: list[str] | list[Chat] | list[Pair] | list[dict[str, Any]]
    """A dict has one example's token columns, such as `input_ids`, as lists."""
    numbers: list[int]
    """Each example's record, data row or line that is not empty, counting from 0."""
    classes: list[Any] | None
    """The cells of the column that `--target` names."""
    notes: list[str]


def examples_of(records: Records, options: ReadOptions, further: Collection[str] = ()) -> Texts:
    if not records.places or not records.columns:
        raise FsdError(f"{records.source} has no examples.")
    records = _with_languages(records)
    names = list(records.columns)
    finder = Columns(records.source, names, len(names))
    asked = [names[column] for column in finder.find_all("--columns", options.columns)]
    if len(asked) > 2 or (asked and options.array is not None):
        raise FsdError("Name one column of texts with --array, or a pair with --columns.")
    if options.array is not None:
        asked = [names[finder.find("--array", options.array)]]
    classes = None
    if (target := finder.target(options)) is not None:
        if names[target] in asked:
            raise finder.error(target, "cannot be both the texts and the target.")
        classes = records.columns[names[target]]
        rest = {name: cells for name, cells in records.columns.items() if name != names[target]}
        records = replace(records, columns=rest)
    chosen = choose_columns(records, asked)
    maker = _ExampleMaker(records, chosen)
    if chosen.kind == "tokens":
        maker.names += [n for n in records.columns if n in further and n not in maker.names]
    examples = {}
    for number in range(len(records.places)):
        try:
            if (example := maker.example(number)) is not None:
                examples[number] = example
        except RecordError as error:
            raise records.error(number, error) from error
    if not examples:
        raise FsdError(f"{records.source} has no text in {listed(chosen.names)}.")
    notes = [*records.notes, *maker.notes()]
    if empty := len(records.places) - len(examples):
        notes.append(f"Skipped the examples that are empty: {empty:,}.")
    if classes is not None:
        classes = [classes[number] for number in examples]
    return Texts(list(examples.values()), list(examples), classes, notes)


def _with_languages(records: Records) -> Records:
    """Each language of a `translation` dict becomes a column."""
    cells = records.columns.get("translation", [])
    languages = list(dict.fromkeys(key for cell in cells if isinstance(cell, dict) for key in cell))
    if not languages or set(languages) & set(records.columns):
        return records
    columns = {name: one for name, one in records.columns.items() if name != "translation"}
    for language in languages:
        columns[language] = [c.get(language) if isinstance(c, dict) else None for c in cells]
    return replace(records, columns=columns, languages=languages)


def as_text(example: object) -> str:
    """All the characters of an example, to search them."""
    if isinstance(example, str):
        return example
    return json.dumps(example, ensure_ascii=False, default=str)


class _ExampleMaker:
    """Makes an example of each record, from the chosen columns and those that go with them."""

    def __init__(self, records: Records, chosen: TextColumns) -> None:
        self.records, self.kind, self.names = records, chosen.kind, chosen.names
        self.beside: dict[str, str] = {}
        if self.kind == "tokens":
            self.names = [name for name in TOKEN_COLUMNS if name in records.columns]
        elif self.kind in ("chat", "answered"):
            others = [name for name in records.columns if name not in self.names]
            self.beside = {_BESIDE[plain(n)]: n for n in others if plain(n) in _BESIDE}
        if self.kind == "chat":
            self.beside.pop("history", None)
        self.spoken = [name for name in self.names[:2] if holds_chats(records, name)]
        extras = [self.beside[role] for role in ("tools", "history") if role in self.beside]
        has_extras = any(c and c not in ("[]", "null") for n in extras for c in records.columns[n])
        self.makes_chats = self.kind != "two inputs" and bool(self.spoken or has_extras)
        for name in self.names[:2]:
            if all(cell == "" for cell in records.columns[name]):
                raise FsdError(f"{records.source} has no text in {name!r}. See --array.")

    def notes(self) -> list[str]:
        used = [*self.names, *self.beside.values()]
        unused = [name for name in self.records.columns if name not in used]
        if len(used) == 1 and not unused and self.kind == "text":
            return []
        what = {
            "tokens": "token ids",
            "text": "the texts",
            "chat": "conversations",
            "answered": f"pairs in which {self.names[:2][-1]!r} answers {self.names[0]!r}",
            "two inputs": "pairs of inputs",
        }[self.kind]
        notes = [f"Took {what} from {listed(used)}."]
        if unused:
            notes.append(f"Did not use {listed(unused)} (--array, --columns).")
        return notes

    def example(self, number: int) -> Any:
        """The example that a record holds, or None if it is empty."""
        cells = {name: self.records.columns[name][number] for name in self.names}
        if self.kind == "tokens":
            return _tokens(cells)
        beside = {role: self.records.columns[name][number] for role, name in self.beside.items()}
        for name in self.names[:2]:
            if cells[name] is None:
                raise RecordError(f"{name!r} is missing or null")
        if all(isinstance(c, str | list) and not (c and str(c).strip()) for c in cells.values()):
            return None
        example: str | Chat | Pair
        if self.kind == "text":
            example = self._text(self.names[0], cells[self.names[0]])
        elif self.makes_chats:
            example = self._chat(cells, beside)
        else:
            second = self._text(self.names[1], cells[self.names[1]])
            example = Pair(
                self._first(cells), second, self.kind == "answered", self._system(beside)
            )
        require_characters(as_text(example))
        return None if isinstance(example, Chat) and not example.messages else example

    def _text(self, name: str, cell: Any) -> str:
        if not isinstance(cell, str):
            raise RecordError(
                f"{name!r} holds {str(cell)[:40]!r}, which is no text",
                "Give each example a record with a string, or see --array and --columns",
            )
        if self.records.is_sheet and is_error(cell):
            raise RecordError(
                f"{name!r} holds a formula without a value ({cell})",
                "Format the cell as text, or open and save the workbook to calculate it",
            )
        return cell

    def _system(self, beside: dict[str, Any]) -> str | None:
        cell = beside.get("system")
        return None if cell in (None, "") else self._text("system", cell)

    def _first(self, cells: dict[str, Any]) -> str:
        """The first text of a pair. An instruction is followed by its input."""
        inputs = [name for name in self.names[2:] if cells[name] is not None]
        first, *rest = (self._text(name, cells[name]) for name in (self.names[0], *inputs))
        return "\n\n".join([first, *filter(str.strip, rest)])

    def _chat(self, cells: dict[str, Any], beside: dict[str, Any]) -> Chat:
        first, start = self.names[0], 0
        if first in self.spoken:
            messages = _messages_of(cells[first], first)
        else:
            messages = [_turn("user", self._first(cells))]
        if self.kind == "answered":
            second = self.names[1]
            if second in self.spoken:
                answer = _messages_of(cells[second], second)
            else:
                answer = [_turn("assistant", self._text(second, cells[second]))]
            if not answer or answer[0]["role"] != "assistant":
                raise RecordError(
                    f"{second!r} does not begin with the assistant's turn",
                    f"If it is the whole conversation, pass --array {second}",
                )
            earlier = self._history(beside.get("history"))
            start = len(earlier) + len(messages) if self.spoken else 0
            messages = [*earlier, *messages, *answer]
        elif messages and messages[0]["role"] == "assistant" and "prompt" in self.records.columns:
            raise RecordError(f"{first!r} lacks its prompt", f"Pass --columns prompt,{first}")
        return _chat_of(messages, self._system(beside), beside.get("tools"), start)

    def _history(self, cell: Any) -> list[dict[str, Any]]:
        """The earlier turns. Alpaca stores them as pairs, each an instruction and its answer."""
        earlier = _optional_list(cell, "history")
        if is_conversation(earlier):
            return _messages_of(earlier, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            raise RecordError("'history' is no list of pairs, each a prompt and its answer")
        return [
            _turn(role, self._text("history", text))
            for pair in earlier
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]


def _tokens(cells: dict[str, Any]) -> dict[str, Any]:
    """An example of token ids. Its `labels` may also be one class or one real number."""
    example: dict[str, Any] = {}
    for name, cell in cells.items():
        if cell in (None, "") or (isinstance(cell, list) and None in cell):
            raise RecordError(f"{name!r} is missing, or holds a null")
        if name == "labels":
            is_spelled = isinstance(cell, str) and re.fullmatch(
                r"\[.*\]|-?[\d.]+", cell.strip(), re.S
            )
            example[name] = _parsed(cell, name) if is_spelled else cell
            continue
        row = _as_list(cell, name)
        if name not in TOKEN_COLUMNS:
            example[name] = row
            continue
        is_mask = "mask" in name
        if not row or not all(one in (0, 1) if is_mask else type(one) is int for one in row):
            raise RecordError(f"{name!r} is no list of {'0 and 1' if is_mask else 'whole numbers'}")
        example[name] = list(map(int, row)) if is_mask else row
        if name in _FOR_EACH_TOKEN and len(row) != len(example["input_ids"]):
            raise RecordError(f"{name!r} is not as long as its ids")
    return example


def _as_list(cell: Any, name: str) -> list[Any]:
    value = _parsed(cell, name)
    if not isinstance(value, list):
        raise RecordError(f"{name!r} holds {str(value)[:40]!r}, which is no list")
    return value


def _optional_list(cell: Any, name: str) -> list[Any]:
    return [] if cell in (None, "", "null") else _as_list(cell, name)


def _messages_of(cell: Any, name: str) -> list[dict[str, Any]]:
    return [_message(one, number) for number, one in enumerate(_as_list(cell, name), 1)]


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _chat_of(messages: list[dict[str, Any]], system: str | None, tools: Any, start: int) -> Chat:
    """`system` and `tools` are the record's own, beside its messages."""
    if system and messages:
        if messages[0]["role"] != "system":
            messages, start = [_turn("system", system), *messages], start + 1 if start else 0
        elif messages[0]["content"] != system:
            raise RecordError("its system column and its system message differ")
    return Chat(
        messages, [_parsed(t, "tools") for t in _optional_list(tools, "tools")] or None, start
    )


def _parsed(cell: Any, name: str) -> Any:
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
        rest["function_call"], content = _parsed(content, "function_call"), None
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
    return _turn(role, content) | rest


def _text_of_part(part: Any, number: int) -> str:
    text = part.get("text") if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        raise RecordError(f"message {number} has a part that is no text, such as an image")
    return text
