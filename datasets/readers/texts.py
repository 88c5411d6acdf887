"""Data for a language model: texts, conversations, pairs of texts, or token ids."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from fsdbench.datasets.readers import chats
from fsdbench.datasets.readers.arrays import read_named_array, read_npy
from fsdbench.datasets.readers.chats import Chat
from fsdbench.datasets.readers.detection import array_names, format_of
from fsdbench.datasets.readers.reading import FOR_TEXT, ReadOptions, listed
from fsdbench.datasets.readers.records import (
    RecordError,
    Records,
    is_json,
    json_values,
    parquet_columns,
    require_characters,
)
from fsdbench.datasets.readers.spreadsheets import is_error, sheet_as_csv, sheet_names
from fsdbench.datasets.readers.streams import is_guessed, read_text
from fsdbench.datasets.readers.table_columns import Columns, plain
from fsdbench.datasets.readers.tensors import as_array, read_tensors
from fsdbench.datasets.readers.text_columns import (
    Choice,
    choose_columns,
    first_line,
    holds_chats,
    is_header_line,
    table_records,
)
from fsdbench.estimators import FsdError

__all__ = ["Chat", "Pair", "Texts", "read_texts", "texts_of"]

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
_BESIDE = dict.fromkeys(["system", "systemprompt", "systemmessage"], "system")
_BESIDE |= {"tools": "tools", "history": "history"}
_FOR_RECORDS = ("array", "columns", "target")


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


def read_texts(path: Path, options: ReadOptions, further: Collection[str] = ()) -> Texts:
    """Read a file of examples for a language model. What is ambiguous is an `FsdError`.

    `further` names other columns to keep beside token ids, if the file has them.
    """
    _refuse_other_options("text", options, *_FOR_RECORDS, *FOR_TEXT, "encoding")
    kind = format_of(path)
    if kind == "text":
        return _read_text_file(path, options, further)
    if kind == "spreadsheet":
        return _read_workbook(path, options)
    _refuse_other_options(f"{path}, which is no text file", options, *_FOR_RECORDS)
    columns: dict[str, Any]
    match kind:
        case "parquet":
            columns = _without_nulls(parquet_columns(path))
        case "npy":
            columns = {"input_ids": read_npy(path).tolist()}
        case "npz":
            columns = {name: read_named_array(path, name).tolist() for name in array_names(path)}
        case "tensors":
            found = read_tensors(path)
            named = found if isinstance(found, dict) else {"input_ids": found}
            columns = {name: as_array(path, tensor).tolist() for name, tensor in named.items()}
        case _:
            raise FsdError(
                f"{path} holds an array ({kind}), and the model takes text or token ids."
            )
    return _examples(_of_columns(path, columns), options, further)


def texts_of(records: Iterable[Any], options: ReadOptions) -> Texts:
    """As `read_texts`, from strings, records (such as a `Dataset`'s) or lists of messages."""
    _refuse_other_options("data in memory", options, *_FOR_RECORDS)
    if hasattr(records, "iloc") and hasattr(records, "columns"):
        frame: Any = records  # Iterating would give the names of its columns.
        records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    if isinstance(records, str | bytes | Mapping):
        raise FsdError(
            f"The data is one {type(records).__name__}. Pass a list with an item for each example, "
            "or one split of a DatasetDict."
        )
    values = [_without_nulls(record) for record in records]
    return _examples(_of_values("The data", values, None), options)


def _refuse_other_options(kind: str, options: ReadOptions, *applicable: str) -> None:
    options.refuse(kind, *(one.name for one in fields(options) if one.name not in applicable))


def _read_text_file(path: Path, options: ReadOptions, further: Collection[str]) -> Texts:
    text, encoding = read_text(path, options.encoding)
    text = re.sub(r"(?<![^\r\n])\ufeff", "", text).removesuffix("\x1a")  # Joined files, and DOS's.
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if options.delimiter == "none":
        records = _lines(path, text, options)
    elif not options.delimiter and is_json(path, text):
        options.refuse("JSON", *FOR_TEXT)
        lines, values = json_values(path, text)
        records = _of_values(path, values, lines)
    elif options.delimiter or suffixes & {".csv", ".tsv"}:
        records = table_records(path, text, options, "\t" if ".tsv" in suffixes else ",")
    else:
        records = _lines(path, text, options)
        tabs = {line.strip().count("\t") for line in records.columns["text"]}
        has_columns = len(records.places) > 1 and len(tabs) == 1 and tabs != {0}
        if has_columns or is_header_line(first_line(text, options)):
            raise FsdError(
                f"{path} looks like a table. Name its delimiter, as in --delimiter tab or "
                "--delimiter ',', or pass --delimiter none if each line is one text."
            )
    found = _examples(records, options, further)
    if options.encoding is None and is_guessed(encoding):
        for number, example in zip(found.numbers, found.examples, strict=True):
            # Western text has its accents among plain letters. Another script has none between.
            if match := re.search(r".{0,20}[^\0-\x7f]{4}.{0,20}", _spelled(example)):
                raise FsdError(
                    f"{records.place(number)} is not in UTF-8. If it should read {match[0]!r}, "
                    f"pass --encoding {encoding}. Else name its code page, such as gbk or cp1251."
                )
    return found


def _lines(path: Path, text: str, options: ReadOptions) -> Records:
    if options.header is not None:
        raise FsdError("--header does not apply to plain text. See --skip-rows and --delimiter.")
    lines = list(enumerate(re.split(r"\r\n?|\n", text), 1))[options.skip_rows :]
    filled = {number: line for number, line in lines if line.strip()}
    return Records(path, {"text": list(filled.values())}, list(filled))


def _read_workbook(path: Path, options: ReadOptions) -> Texts:
    """`--array` names a sheet, or else a column of the only one."""
    options.refuse("a spreadsheet", "delimiter", "encoding")
    sheet = options.array if options.array in sheet_names(path) else None
    text = sheet_as_csv(path, sheet, " and, if need be, its column with --columns")
    as_table = replace(options, delimiter=",", array=None if sheet else options.array)
    records = table_records(path, text, as_table, ",")
    if sheet and (options.columns or sheet not in records.columns):
        options = replace(options, array=None)
    return _examples(replace(records, is_sheet=True), options)


def _without_nulls(value: Any, keep_keys: bool = True) -> Any:
    """Plain lists and dicts. Arrow gives each dict the keys of all the others, as nulls."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if keep_keys or item is not None)
        return {key: _without_nulls(item, keep_keys=False) for key, item in items}
    if isinstance(value, list | tuple):
        return [v if type(v) is int else _without_nulls(v, keep_keys=False) for v in value]
    return value


def _of_columns(path: Path, columns: dict[str, Any]) -> Records:
    columns = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
    if len(counts := set(map(len, columns.values()))) > 1:
        raise FsdError(
            f"In {path}, {listed(list(columns))} differ in their number of rows. "
            "Save only arrays that have a row for each example."
        )
    return Records(path, columns, range(1, max(counts, default=0) + 1), unit="row")


def _of_values(source: Path | str, values: list[Any], lines: list[int] | None) -> Records:
    """A bare value gets the name that its kind usually has."""
    rows = []
    for value in values:
        if isinstance(value, dict):
            rows.append({str(name): cell for name, cell in value.items()})
        elif isinstance(value, list) and value and all(isinstance(item, int) for item in value):
            rows.append({"input_ids": value})
        elif isinstance(value, list):
            rows.append({"messages": value})
        else:
            rows.append({"text": value})
    return Records.of(source, rows, lines)


def _examples(records: Records, options: ReadOptions, further: Collection[str] = ()) -> Texts:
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
    choice = choose_columns(records, asked)
    reader = _Reader(records, choice)
    if choice.kind == "tokens":
        reader.names += [n for n in records.columns if n in further and n not in reader.names]
    examples = {}
    for number in range(len(records.places)):
        try:
            if (example := reader.example(number)) is not None:
                examples[number] = example
        except RecordError as error:
            raise records.error(number, error) from error
    if not examples:
        raise FsdError(f"{records.source} has no text in {listed(choice.names)}.")
    notes = [*records.notes, *reader.notes()]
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


def _spelled(example: object) -> str:
    return (
        example
        if isinstance(example, str)
        else json.dumps(example, ensure_ascii=False, default=str)
    )


class _Reader:
    """Makes an example of each record, from the chosen columns and those that go with them."""

    def __init__(self, records: Records, choice: Choice) -> None:
        self.records, self.kind, self.names = records, choice.kind, choice.names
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
        """None if the record is empty."""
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
        require_characters(_spelled(example))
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
        """An instruction is followed by its input."""
        inputs = [name for name in self.names[2:] if cells[name] is not None]
        first, *rest = (self._text(name, cells[name]) for name in (self.names[0], *inputs))
        return "\n\n".join([first, *filter(str.strip, rest)])

    def _chat(self, cells: dict[str, Any], beside: dict[str, Any]) -> Chat:
        first, start = self.names[0], 0
        if first in self.spoken:
            messages = chats.messages_of(cells[first], first)
        else:
            messages = [chats.turn("user", self._first(cells))]
        if self.kind == "answered":
            second = self.names[1]
            if second in self.spoken:
                answer = chats.messages_of(cells[second], second)
            else:
                answer = [chats.turn("assistant", self._text(second, cells[second]))]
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
        return chats.chat_of(messages, self._system(beside), beside.get("tools"), start)

    def _history(self, cell: Any) -> list[dict[str, Any]]:
        """Alpaca's is a list of pairs, each an instruction and its answer."""
        earlier = chats.optional_list(cell, "history")
        if chats.is_conversation(earlier):
            return chats.messages_of(earlier, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
            raise RecordError("'history' is no list of pairs, each a prompt and its answer")
        return [
            chats.turn(role, self._text("history", text))
            for pair in earlier
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]


def _tokens(cells: dict[str, Any]) -> dict[str, Any]:
    """`labels` may also be one class or one real number."""
    example: dict[str, Any] = {}
    for name, cell in cells.items():
        if cell in (None, "") or (isinstance(cell, list) and None in cell):
            raise RecordError(f"{name!r} is missing, or holds a null")
        if name == "labels":
            is_spelled = isinstance(cell, str) and re.fullmatch(
                r"\[.*\]|-?[\d.]+", cell.strip(), re.S
            )
            example[name] = chats.parsed(cell, name) if is_spelled else cell
            continue
        row = chats.as_list(cell, name)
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
