"""CSV, TSV and whitespace tables, as spreadsheets, pandas, NumPy and R save them."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.reading import Array, RawData, ReadOptions, listed
from fsdbench.datasets.readers.table_columns import Columns
from fsdbench.datasets.readers.table_layout import Layout, find_layout
from fsdbench.datasets.readers.table_numbers import find_mark, is_missing, is_number, is_text, parse
from fsdbench.datasets.readers.table_text import SPACE, Row, TableText
from fsdbench.estimators import FsdError

_LABEL_NAMES = ("label", "labels", "target", "class")
_ID_NAME = re.compile(r"(?i:id|idx|index|row|no\.?|nr\.?|.*[ _.-]id)|.*[a-z](Id|ID)")
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|mean:?|average:?", re.I)
_AMOUNT = re.compile(r"(?P<before>[^\d+-]{0,5})[+-]?\W?(?P<number>\d([\d.,' ]*\d)?)\D{0,12}")
_MIN_ROWS_FOR_A_PATTERN, _MAX_USUAL_CLASSES = 5, 20


def read_table(path: Path, content: str, options: ReadOptions) -> RawData:
    text = TableText(path, content, options)
    return read_rows(
        path, text, find_layout(text, options), options, text.delimiter in (",", SPACE)
    )


def read_rows(
    path: Path, rows: Iterable[Row], layout: Layout, options: ReadOptions, usually_points: bool
) -> RawData:
    """`rows` is read more than once. `usually_points` is as in `find_mark`."""
    notes = list(layout.notes)
    columns = Columns(path, layout.names, layout.width)
    target, chosen = columns.target(options), columns.find_all("--columns", options.columns)
    kept = {*columns.find_all("--keep", options.keep), *chosen}
    dropped = set(columns.find_all("--drop", options.drop))
    if twice := [c for c in kept | dropped if c == target or c in kept & dropped]:
        raise columns.error(min(twice), "can be only one of the target, an input and dropped.")
    left_out = {target, *dropped}
    unchecked = [] if chosen else [c for c in range(layout.width) if c not in left_out | kept]
    empty, index = _unnamed_columns(columns, layout, unchecked)
    inputs = chosen or [c for c in range(layout.width) if c not in {*left_out, *empty, *index}]
    if not inputs:
        raise FsdError(f"{path} has no columns left for the inputs.")
    for column in unchecked:
        if options.target is None and columns.plain_name(column) in _LABEL_NAMES:
            advice = "Name it with --target, or pass --target none if it is an input."
            raise columns.error(column, f"looks like the labels. {advice}")

    used = inputs if target is None else [*inputs, target]
    mark = options.decimal or find_mark(
        path,
        lambda: ((row.line, row.at(used)) for row in _body(path, rows, layout, empty, [])),
        usually_points,
    )
    values, targets, comments = array("d"), {}, list[Row]()
    for row in _body(path, rows, layout, empty, comments):
        if (numbers := parse(row.at(inputs), mark)) is None:
            column = next(c for c in inputs if not is_number(row.cells[c], mark))
            raise _bad_cell(columns, row.line, column, row.cells[column], mark)
        values.extend(numbers)
        if target is not None:
            targets[row.line] = row.cells[target]
    table = np.frombuffer(values).reshape(-1, len(inputs))
    _refuse_total(path, table, row, layout)
    for position, column in enumerate(inputs):
        if column not in kept and len(inputs) > 1 and _is_id(columns, column, table[:, position]):
            raise _drop_or_keep(columns, column, "looks like row numbers or IDs")

    for comment in comments:
        if len(comment.cells) == layout.width and parse(comment.at(inputs), mark) is not None:
            raise FsdError(
                f"{path}, line {comment.line} could be a comment or an example. Delete the line, "
                "or the '# ' at its start."
            )
    if comments:
        notes.append(f"Skipped comments ('# '): {len(comments):,}, from line {comments[0].line}.")
    if mark == ",":
        notes.append("Read commas as decimal marks.")
    notes += [f"Dropped {columns.title(column)}, an unnamed index." for column in index]
    if dropped:
        notes.append(f"Dropped {', '.join(map(columns.title, sorted(dropped)))}.")
    names = f": {listed([layout.names[column] for column in inputs])}" if layout.names else ""
    notes.append(f"Took {len(inputs)} columns as inputs{names}.")
    raw = RawData("table", table, notes=notes)
    raw.columns = [columns.plain_name(column) for column in inputs if layout.names]
    if target is not None:
        notes.append(f"Took {columns.title(target)} of {layout.width} as the target.")
        raw.labels = _labels(columns, target, targets, mark)
    elif options.labels is None:
        notes.append("There are no labels (--target).")
    return raw


def _body(
    path: Path, rows: Iterable[Row], layout: Layout, empty: list[int], comments: list[Row]
) -> Iterator[Row]:
    """The rows of data. The comments among them are added to `comments`."""
    for row in rows:
        if row.is_comment:
            comments.append(row)
        elif row.line < layout.sample[0].line:
            continue
        elif len(row.cells) < layout.width or row.filled > layout.width or any(row.at(empty)):
            raise FsdError(
                f"{path}, line {row.line} has {len(row.cells)} cells, which do not fit the "
                f"table's {layout.width} columns: {listed(row.cells)}. Correct or "
                "delete the line, or see --delimiter and --skip-rows."
            )
        else:
            yield row


def _unnamed_columns(
    columns: Columns, layout: Layout, unchecked: list[int]
) -> tuple[list[int], list[int]]:
    """The empty ones, and the index that pandas and R write before the first named one."""
    empty, index, leading = [], [], layout.names is not None
    for column in range(layout.width):
        name = columns.plain_name(column)
        unnamed = bool(re.fullmatch(r"|unnamed:[\d.]+" + "|#" * leading, name))
        leading &= unnamed
        if not unnamed or column not in unchecked:
            continue
        cells = [cell for row in layout.sample for cell in row.at([column])]
        numbers = filter(is_number, cells)
        if not any(cells):
            empty.append(column)
        elif leading and all(re.fullmatch(r"\d+([.,]0*)?", cell) for cell in numbers):
            index.append(column)
        elif layout.names:
            raise _drop_or_keep(columns, column, "has no name, so it may be an index")
    return empty, index


def _bad_cell(columns: Columns, line: int, column: int, cell: str, mark: str) -> FsdError:
    fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
    if is_number(cell):
        fault = f"{cell!r} is no number, since the decimal mark (--decimal) is {mark!r}"
    return FsdError(
        f"{columns.path}, line {line}, {columns.title(column)}: {fault}. Correct it or delete the "
        "line. If the column holds text or is no input, name it with --target or --drop."
    )


def _refuse_total(path: Path, table: Array, last: Row, layout: Layout) -> None:
    above = {cell for row in layout.sample if row.line < last.line for cell in row.cells}
    worded = any(_TOTAL.fullmatch(cell) and cell not in above for cell in last.cells)
    many = len(table) >= _MIN_ROWS_FOR_A_PATTERN and (table[:-1] != 0).sum(axis=0).max() > 2
    if worded or (many and table[-1].any() and np.allclose(table[:-1].sum(0), table[-1], atol=0)):
        raise FsdError(f"{path}, line {last.line} looks like a total, not an example. Delete it.")


def _is_id(columns: Columns, column: int, values: Array) -> bool:
    named = columns.names is not None and _ID_NAME.fullmatch(columns.names[column])
    counts = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    suspect = bool(named or (counts and len(values) >= _MIN_ROWS_FOR_A_PATTERN))
    return suspect and not (values % 1).any() and len(np.unique(values)) == len(values)


def _drop_or_keep(columns: Columns, column: int, doubt: str) -> FsdError:
    name = column + 1 if column else "first"
    advice = f"Pass --drop {name}, or --keep {name} if it is an input."
    return columns.error(column, f"{doubt}. {advice}")


def _are_amounts(cells: list[str]) -> bool:
    """Whether most are numbers with a currency or a unit. `class 1` and `>50K` are not."""
    kinds = set(cells)
    found = [m for m in map(_AMOUNT.fullmatch, kinds) if m and is_number(m["number"])]
    signed = [m for m in found if any(c == "%" or unicodedata.category(c) == "Sc" for c in m[0])]
    measured = [m for m in found if not m["before"] or not m["number"].isdecimal()]
    many = len(kinds) > min(_MAX_USUAL_CLASSES, max(2, len(cells) / 2))
    return 2 * max(len(signed) * (len(kinds) > 2), len(measured) * many) > len(kinds)


def _labels(columns: Columns, target: int, cells: dict[int, str], mark: str) -> Array:
    """Numbers, or class names if most are text. `cells` is by line."""
    numeric = 2 * sum(map(is_number, cells.values())) >= len(cells)
    spellings: dict[str, str] = {}
    names = []
    for line, cell in cells.items():
        if numeric and is_text(cell):
            fault = f"line {line}: {cell[:40]!r} is text, but most targets are numbers"
            raise FsdError(f"{columns.path}, {fault}. Write all of them one way.")
        if is_missing(cell) or (numeric and not is_number(cell, mark)):
            raise _bad_cell(columns, line, target, cell, mark)
        names.append(name := unicodedata.normalize("NFKC", cell))
        # Single letters are different classes in upper and lower case.
        key = name if len(name) == 1 else SPACE.join(name.casefold().rstrip(".").split())
        if not numeric and spellings.setdefault(key, name) != name:
            raise FsdError(
                f"{columns.path}, line {line}: are {name[:40]!r} and {spellings[key][:40]!r} one "
                "class? Spell them alike, or write class numbers if they are two."
            )
    if not numeric and _are_amounts(names):
        raise columns.error(
            target,
            f"holds amounts such as {names[0][:40]!r}. Write them as plain numbers, without a "
            "unit, or as words if they are classes.",
        )
    return np.array(parse(list(cells.values()), mark) if numeric else names)
