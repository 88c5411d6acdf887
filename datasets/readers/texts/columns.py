"""Which columns hold the examples of text, and whether a table's first row names them.

A column is taken unasked only by its name, or if no other could be meant.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fsdbench.datasets.readers.interface import ReadOptions, listed
from fsdbench.datasets.readers.tables.cells import is_missing, is_number
from fsdbench.datasets.readers.tables.columns import Records, plain
from fsdbench.datasets.readers.tables.delimited import Row, TextRows
from fsdbench.estimators import FsdError

# All names are as `plain` gives them.
_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "sentence", "content", "review", "reviewtext", "prompt", "document", "tweet")
_REPLIES = ("completion", "response", "output", "answer")
_ANSWERED = (
    *((first, second) for first in ("instruction", "prompt", "question") for second in _REPLIES),
    *(("input", "output"), ("query", "response"), ("query", "answer"), ("problem", "solution")),
    *(("document", "summary"), ("article", "summary"), ("dialogue", "summary")),
    *(("article", "highlights"), ("sourcetext", "targettext"), ("inputtext", "targettext")),
    *(("user", "assistant"), ("human", "assistant"), ("prompt", "target"), ("prompt", "chosen")),
    *(("source", "target"), ("src", "tgt"), ("input", "target"), ("inputs", "targets")),
)
_TWO_INPUTS = (
    *(("question", "context"), ("question", "passage"), ("question", "sentence")),
    *(("sentence1", "sentence2"), ("question1", "question2"), ("text1", "text2")),
    *(("sentencea", "sentenceb"), ("texta", "textb"), ("text", "textpair")),
    *(("premise", "hypothesis"), ("query", "passage"), ("query", "document")),
)
_DOUBTFUL = re.compile(r".*(source|name|title)|src|tgt|targets?")
"""Names of columns that describe a text as often as they hold one. The user is asked."""
_USUAL = {*_CHATS, *_TEXTS, "chosen", "rejected", "inputids"}.union(*_ANSWERED, *_TWO_INPUTS)
_USUAL -= {"user", "human", "assistant"}  # As often a cell as a name.
_ABOUT_A_TEXT = re.compile(
    r"(?i:(.*[ _.-])?(u?u?id|idx|index|key|hash|url|date|time|timestamp|created([ _]?at)?|"
    r"labels?|class|category|sentiment|split|lang|language|author|user(name)?|file(name)?|path))"
    r"|(?i:(id|date)[ _.-].*)|.*[a-z](Id|ID|Date)"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_DATE = re.compile(rf"(?=.*\d)([\d\W年月日时時分秒tz]|{_MONTH}|[ap]m|utc|gmt|st|nd|rd|th)++", re.I)
_CODE = re.compile(r"(?=.*[\d/_@])[!-~]+")
_TOTAL = re.compile(r"(grand )?totals?:?", re.I)
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|from)["']\s*:)""", re.DOTALL)
_SAMPLE, _MAX_CLASSES = 1000, 20


class TextColumns(NamedTuple):
    kind: Literal["tokens", "text", "chat", "answered", "two inputs"]
    names: list[str]
    """For a pair, its first and its second, and then any input that belongs to an instruction."""


def choose_columns(records: Records, asked: Sequence[str]) -> TextColumns:
    """The columns that make up an example. `asked` are those that flags name, if any."""
    if len(asked) == 2:
        return TextColumns("answered", list(asked))
    if asked:
        return _single(records, asked[0])
    named = {plain(name): name for name in records.columns}
    if "input_ids" in records.columns:
        return _single(records, "input_ids")
    if "chosen" in named and "rejected" in named:
        advice = "Take one side with --array chosen"
        if "prompt" in named:
            advice += " or a prompt and one answer with --columns prompt,chosen"
        raise FsdError(f"{records.source} holds preferences. {advice}.")
    if {"role", "content"} <= set(named) or {"from", "value"} <= set(named):
        raise FsdError(
            f"Each record of {records.source} is one message. Save each conversation as "
            '{"messages": [...]}, or name a column of texts with --array.'
        )
    usual = [name for name in records.columns if plain(name) in _CHATS]
    if chats := [name for name in usual if holds_chats(records, name)]:
        return _only(records, chats)
    if pair := _pair(records, named):
        return pair
    usual = [name for name in records.columns if plain(name) in _TEXTS]
    texts = [name for name in usual if plain(name) == "text"] or [
        name for name in usual if not _all_values(records.columns[name])
    ]
    if not usual:
        texts = [name for name, cells in records.columns.items() if _could_be_meant(name, cells)]
        if all(_DOUBTFUL.fullmatch(plain(name)) for name in texts):
            texts = []
    return _only(records, texts)


def _only(records: Records, names: list[str]) -> TextColumns:
    if len(names) != 1:
        raise FsdError(
            f"{records.source} has the columns {listed(list(records.columns), 20)}. Name the texts "
            "or chats with --array or a pair with --columns, or save token ids as input_ids."
        )
    return _single(records, names[0])


def _single(records: Records, name: str) -> TextColumns:
    if name == "input_ids":
        return TextColumns("tokens", [name])
    return TextColumns("chat" if holds_chats(records, name) else "text", [name])


def holds_chats(records: Records, name: str) -> bool:
    """Judged by the name or by most cells, since one text among others may look like a chat."""
    found = [is_conversation(cell) for cell in records.columns[name] if cell]
    return any(found) and (plain(name) in _CHATS or 2 * sum(found) > len(found))


def is_conversation(cell: object) -> bool:
    """Whether it is a list of messages, or one that was written out for a table's cell."""
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return isinstance(cell, list) and any(map(_is_message, cell))


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= set(value))


def _pair(records: Records, named: dict[str, str]) -> TextColumns | None:
    found = [
        (named[first], named[second])
        for first, second in (*_ANSWERED, *_TWO_INPUTS)
        if first in named and second in named and _is_pair(records, named[first], named[second])
    ]
    instructed = [pair for pair in found if plain(pair[0]) == "instruction"]
    if len(instructed) == 1:
        inputs = [named[name] for name in ("input", "context") if name in named]
        return TextColumns("answered", [*instructed[0], *inputs])
    if len(found) > 1:
        flags = " or ".join(f"--columns {first},{second}" for first, second in found)
        raise FsdError(f"{records.source} holds several pairs of texts. Choose with {flags}.")
    if found:
        is_answer = tuple(map(plain, found[0])) in _ANSWERED
        if not is_answer:
            return TextColumns("two inputs", list(found[0]))
        inputs = [named[name] for name in ("input", "context") if name in named]
        return TextColumns("answered", list(dict.fromkeys([*found[0], *inputs])))
    if len(records.languages) == 2 and set(records.languages) <= set(records.columns):
        return TextColumns("answered", list(records.languages))
    return None


def _is_pair(records: Records, first: str, second: str) -> bool:
    """`source` and `target` are also usual names for a text's origin and its class."""
    if plain(second) not in ("target", "targets", "tgt"):
        return True
    others = {name: cells for name, cells in records.columns.items() if name not in (first, second)}
    length = _length(records.columns[first])
    return (
        _could_be_meant(first, records.columns[first])
        and not _all_values(records.columns[second])
        and not any(
            plain(name) in _TEXTS or (_could_be_meant(name, cells) and _length(cells) > length)
            for name, cells in others.items()
        )
    )


def _length(cells: list[Any]) -> int:
    return sum(len(cell) for cell in cells[:_SAMPLE] if isinstance(cell, str))


def _is_value(cell: Any) -> bool:
    """Whether it is a number, a truth value or a date."""
    if not isinstance(cell, str):
        return not isinstance(cell, list | dict | bytes)
    return len(cell) < 50 and bool(is_number(cell.strip()) or _DATE.fullmatch(cell.strip()))


def _filled(cells: Sequence[Any]) -> list[Any]:
    sample = (cell for cell in cells[:_SAMPLE] if cell is not None)
    return [cell for cell in sample if not (isinstance(cell, str) and is_missing(cell.strip()))]


def _all_values(cells: Sequence[Any]) -> bool:
    return bool(filled := _filled(cells)) and all(map(_is_value, filled))


def _could_be_meant(name: str, cells: list[Any]) -> bool:
    """Whether it may hold the texts: not numbers, dates, codes like `doc-17` or a few classes."""
    if _ABOUT_A_TEXT.fullmatch(name) or _all_values(cells):
        return False
    filled = _filled(cells)
    if not filled:
        return not name.isdecimal() or any(cells)  # Spreadsheets pad with unnamed, empty columns.
    if not all(isinstance(cell, str) for cell in filled):
        return True
    are_words = all(len(cell) <= 20 and len(cell.split()) == 1 for cell in filled)
    kinds = len(set(filled))
    are_classes = (
        are_words and len(filled) > 1 and kinds <= min(_MAX_CLASSES, (len(filled) + 1) / 2)
    )
    return not are_classes and not all(map(_CODE.fullmatch, filled))


def table_records(path: Path, text: str, options: ReadOptions, usual: str) -> Records:
    """A delimited table of texts. `usual` is the likeliest delimiter.

    A column without a name gets its number, from 1.
    """
    if not options.delimiter and _is_usual(first_line(text, options)):
        options = replace(options, delimiter=usual)
    rows = list(TextRows(path, text, options, usual))
    filled = [row for row in rows if any(map(str.strip, row.cells))]
    if not filled:
        raise FsdError(f"{path} has no text.")
    top = filled[0]
    if options.header is None and not _names_columns(top):
        for row in filter(_names_columns, filled[1:5]):
            raise FsdError(
                f"{path} seems to have rows above its header. Pass --skip-rows {row.line - 1}, or "
                f"--header or --no-header if line {row.line} is an example."
            )
    width = len(top.cells)
    for row in filled:
        if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
            raise FsdError(
                f"{path}, line {row.line} has {len(row.cells)} cells, and line {top.line} has "
                f"{width}. Put quotation marks around a text that holds the delimiter, or see "
                "--delimiter and --skip-rows. With --delimiter none, each line is one text."
            )
    has_header = _has_header(path, filled, options) if options.header is None else options.header
    names = [cell.strip() if has_header else "" for cell in top.cells]
    names = [name or str(number) for number, name in enumerate(names, 1)]
    if len(set(names)) < width:
        raise FsdError(f"{path} has two columns of one name. Rename one.")
    if has_header and width > 1 and (again := [r for r in filled[1:] if r.cells == top.cells]):
        raise FsdError(f"{path}, line {again[0].line} repeats the header. Delete it.")
    words = [cell.strip() for cell in _filled(filled[-1].cells) if not _is_value(cell)]
    if width > 1 and len(words) == 1 and _TOTAL.fullmatch(words[0]):
        raise FsdError(
            f"{path}, line {filled[-1].line} looks like a total. Delete it, or move it up if it is "
            "an example."
        )
    start = top.line + 1 if has_header else top.line
    body = [row for row in rows if row.line >= start]
    columns = {
        name: [row.cells[column] if column < len(row.cells) else "" for row in body]
        for column, name in enumerate(names)
    }
    note = f"Line {top.line} is the header." if has_header else "The table has no header."
    return Records(path, columns, [row.line for row in body], notes=[note])


def first_line(text: str, options: ReadOptions) -> str:
    lines = re.split(r"\r\n?|\n", text, maxsplit=options.skip_rows + 20)[options.skip_rows :]
    return next(filter(str.strip, lines), "")


def is_header_line(line: str) -> bool:
    """Whether a line that could be prose is a usual header, such as `id,text,label`."""
    cells = [cell.strip('" ') for cell in re.split("[,;|\t]", line)]
    known = [cell for cell in cells if _is_usual(cell) or _ABOUT_A_TEXT.fullmatch(cell)]
    is_one_name = len(cells) == 1 and plain(cells[0]) == "text"
    return is_one_name or (
        len(cells) > 1
        and any(map(_is_usual, known))
        and all(re.fullmatch(r"\w*", cell) or cell in known for cell in cells)
    )


def _is_usual(cell: str) -> bool:
    return len(cell) < 40 and plain(cell.strip('"')) in _USUAL


def _could_be_name(cell: str) -> bool:
    is_short = len(cell.encode(errors="replace")) <= 40 and len(cell.split()) <= 4
    return is_short and not re.search(r"[.!?。！？]\s*$", cell)


def _names_columns(row: Row) -> bool:
    return any(map(_is_usual, row.cells)) and all(map(_could_be_name, row.cells))


def _has_header(path: Path, rows: list[Row], options: ReadOptions) -> bool:
    """The first row must show signs of being names or of being an example, and not of both."""
    top = [cell.strip() for cell in rows[0].cells]
    body = [row for row in rows[1:_SAMPLE] if row.cells != rows[0].cells or len(top) == 1]
    below = [[row.cells[column].strip() for row in body] for column in range(len(top))]
    columns = [(cell, cells) for cell, cells in zip(top, below, strict=True) if _filled([cell])]
    flags = [options.array or "", options.target or "", *",".join(options.columns).split(",")]
    asked = {plain(flag) for flag in flags if not re.fullmatch(r"-?\d*|first|last|none", flag)}
    if asked & set(map(plain, top)):
        return True
    above_values = [_is_value(cell) for cell, cells in columns if _all_values(cells)]
    fits_in = any(above_values) or any(cell in cells for cell, cells in columns)
    stands_out = not all(above_values)
    lacks_label = any(re.fullmatch("none|unknown|unlabell?ed", cell, re.I) for cell in top)
    if all(map(_could_be_name, top)):
        are_identifiers = all(re.fullmatch(r"[\w.]*", cell, re.ASCII) for cell in top)
        is_known = any(_is_usual(cell) or _ABOUT_A_TEXT.fullmatch(cell) for cell in top)
        is_sure = any(map(_is_usual, top)) or (stands_out and (are_identifiers or is_known))
        if is_sure and not fits_in and not lacks_label:
            return True
        # A short text beside a label that other rows have too.
        has_label = any(_is_value(cell) and cell in cells for cell, cells in columns)
        if has_label and not (stands_out or are_identifiers or is_known):
            return False
    elif fits_in and not stands_out and not any(plain(c) == "text" or "?" in c for c in top):
        # A survey names its columns with questions.
        return False
    raise FsdError(
        f"{path}, line {rows[0].line}: {listed(top)} could be a header or an example. "
        "Say which with --header or --no-header, or pass --skip-rows if it is a title."
    )
