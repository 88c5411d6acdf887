"""CSV, TSV and whitespace tables, as spreadsheets, pandas, NumPy and R save them."""

import re
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fsdbench.datasets.readers.reading import Array, ReadOptions, Stored, listed
from fsdbench.datasets.readers.table_columns import Columns
from fsdbench.datasets.readers.table_layout import Layout, find_layout
from fsdbench.datasets.readers.table_numbers import Numbers, is_missing, is_number, is_text
from fsdbench.datasets.readers.table_text import SPACE, Row, TableText
from fsdbench.estimators import FsdError

_LABEL_NAMES = ("label", "labels", "target", "class")
_ID_NAME = re.compile(r"(?i:id|idx|index|row|no\.?|nr\.?|.*[ _.-]id)|.*[a-z](Id|ID)")
_TOTAL = re.compile(r"(grand )?totals?:?|sum(me)?:?|mean:?|average:?", re.I)
_WHOLE = re.compile(r"\d+([.,]0*)?")
_MIN_COUNTED_ROWS = 5


def read_table(path: Path, options: ReadOptions) -> Stored:
    text = TableText(path, options)
    layout = find_layout(text, options)
    columns = Columns(path, layout.names, layout.width)
    target, listed_inputs = columns.target(options), columns.several("--columns", options.columns)
    kept = {*columns.several("--keep", options.keep), *listed_inputs}
    dropped = set(columns.several("--drop", options.drop))
    if twice := [c for c in kept | dropped if c == target or c in kept & dropped]:
        raise FsdError(
            f"{path}: {columns.title(min(twice))} can be only one of the target, an input "
            "and dropped."
        )
    free = set() if listed_inputs else set(range(layout.width)) - kept - dropped - {target}
    empty, index = _unnamed_columns(columns, layout, free)
    left_out = {target, *dropped, *empty, *index}
    inputs = listed_inputs or [column for column in range(layout.width) if column not in left_out]
    if not inputs:
        raise FsdError(f"{path} has no columns left for the inputs.")
    _require_inputs(columns, layout, [c for c in inputs if c not in kept], options)

    def cells_of(chosen: list[int]) -> Iterator[tuple[int, list[str]]]:
        for row in _body(text, layout, empty):
            yield row.line, [row.cells[column] for column in chosen]

    used = inputs if target is None else [*inputs, target]
    numbers = Numbers(path, lambda: cells_of(used), options.decimal, text.delimiter in (",", SPACE))
    values, targets, last = array("d"), [], layout.sample[0]
    for last in _body(text, layout, empty):
        parsed = numbers.parse_row(last.line, [last.cells[column] for column in inputs])
        if parsed is None:
            raise _bad_cell(columns, last, next(c for c in inputs if not is_number(last.cells[c])))
        values.extend(parsed)
        if target is not None:
            if is_missing(last.cells[target]):
                raise _bad_cell(columns, last, target)
            targets.append((last.line, last.cells[target]))
    table = np.frombuffer(values).reshape(-1, len(inputs))
    _refuse_total(path, table, last, layout)
    for position, column in enumerate(inputs):
        if column not in kept and len(inputs) > 1:
            _refuse_identifier(columns, column, table[:, position])

    notes = [*text.notes, *layout.notes]
    if comments := [r.line for r in text if r.is_comment and r.line > layout.sample[0].line]:
        count = f"{len(comments):,} line{'s' * (len(comments) > 1)}"
        notes.append(f"Skipped {count} as comments ('# '), the first at line {comments[0]}.")
    if numbers.mark == ",":
        notes.append("Read commas as decimal marks.")
    notes += [f"Dropped {columns.title(column)}, an unnamed index." for column in index]
    if dropped:
        notes.append(f"Dropped {', '.join(map(columns.title, sorted(dropped)))}.")
    names = f": {listed([layout.names[column] for column in inputs])}" if layout.names else ""
    notes.append(f"Took {len(inputs)} columns as inputs{names}.")
    stored = Stored("table", table, notes=notes)
    stored.columns = [columns.plain_name(column) for column in inputs if layout.names]
    if target is None:
        notes += ["There are no labels (--target)."] * (options.labels is None)
    else:
        notes.append(f"Took {columns.title(target)} of {layout.width} as the target.")
        stored.labels = _labels(columns, target, targets, numbers)
    return stored


def _body(text: TableText, layout: Layout, empty: list[int]) -> Iterator[Row]:
    for row in text:
        if row.line < layout.sample[0].line or row.is_comment:
            continue
        if len(row.cells) < layout.width or row.filled > layout.width:
            raise FsdError(
                f"{text.path}, line {row.line} has {len(row.cells)} cells, but the table has "
                f"{layout.width} columns: {listed(row.cells)}. Mend or delete the line, or see "
                "--delimiter."
            )
        if stray := [row.cells[column] for column in empty if row.cells[column]]:
            raise FsdError(f"{text.path}, line {row.line} has {listed(stray)} in an empty column.")
        yield row


def _unnamed_columns(
    columns: Columns, layout: Layout, free: set[int]
) -> tuple[list[int], list[int]]:
    """The empty ones, and the index that pandas and R write before the first named one."""
    empty, index, leading = [], [], layout.names is not None
    for column in range(layout.width):
        unnamed = bool(re.fullmatch(r"|#|unnamed:[\d.]+", columns.plain_name(column)))
        leading &= unnamed
        if not unnamed or column not in free:
            continue
        cells = [row.cells[column] for row in layout.sample if column < len(row.cells)]
        if not any(cells):
            empty.append(column)
        elif leading:
            if any(is_number(cell) and not _WHOLE.fullmatch(cell) for cell in cells):
                raise FsdError(
                    f"{columns.path}: {columns.title(column)} has no name, so it may be an index, "
                    f"but holds numbers like {cells[0]!r}. {_drop_or_keep(column)}"
                )
            index.append(column)
    return empty, index


def _require_inputs(
    columns: Columns, layout: Layout, inputs: list[int], options: ReadOptions
) -> None:
    for column in inputs:
        cells = [row.cells[column] for row in layout.sample if column < len(row.cells)]
        if any(map(is_text, cells)) and not any(map(is_number, cells)):
            raise FsdError(
                f"{columns.path}: {columns.title(column)} holds text, such as "
                f"{next(filter(is_text, cells))[:40]!r}. Name it with --target or --drop, or "
                "write it as the plain numbers that the network was trained on."
            )
        if re.fullmatch(r"unnamed:\d+", columns.plain_name(column)) or (
            columns.names and not columns.names[column]
        ):
            raise FsdError(
                f"{columns.path}: {columns.title(column)} has no name, so it may be an index. "
                f"{_drop_or_keep(column)}"
            )
        if options.target is None and columns.plain_name(column) in _LABEL_NAMES:
            raise FsdError(
                f"{columns.path}: {columns.title(column)} looks like the labels. Name it with "
                "--target, or pass --target none if it is an input."
            )


def _bad_cell(columns: Columns, row: Row, column: int) -> FsdError:
    cell = row.cells[column]
    fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
    return FsdError(
        f"{columns.path}, line {row.line}, {columns.title(column)}: {fault}. "
        "Fill it in, delete the line, or leave the column out with --drop."
    )


def _refuse_total(path: Path, table: Array, last: Row, layout: Layout) -> None:
    above = {cell for row in layout.sample if row.line < last.line for cell in row.cells}
    worded = any(_TOTAL.fullmatch(cell) and cell not in above for cell in last.cells)
    many = len(table) >= _MIN_COUNTED_ROWS and (table[:-1] != 0).sum(axis=0).max() > 2
    if worded or (many and table[-1].any() and np.allclose(table[:-1].sum(0), table[-1], atol=0)):
        raise FsdError(f"{path}, line {last.line} looks like a total, not an example. Delete it.")


def _refuse_identifier(columns: Columns, column: int, values: Array) -> None:
    named = columns.names is not None and _ID_NAME.fullmatch(columns.names[column])
    spans = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    suspect = named or (spans and len(values) >= _MIN_COUNTED_ROWS)
    if suspect and not (values % 1).any() and len(np.unique(values)) == len(values):
        raise FsdError(
            f"{columns.path}: {columns.title(column)} looks like row numbers or IDs. "
            f"{_drop_or_keep(column)}"
        )


def _drop_or_keep(column: int) -> str:
    name = column + 1 if column else "first"
    return f"Pass --drop {name}, or --keep {name} if it is an input."


def _labels(columns: Columns, target: int, cells: list[tuple[int, str]], numbers: Numbers) -> Array:
    """Numbers, or else class names. Numbers with a few words among them are a fault."""
    words = [(line, cell) for line, cell in cells if not is_number(cell)]
    if not words:
        return np.array([numbers.parse_row(line, [cell]) for line, cell in cells], float)[:, 0]
    if 2 * len(words) <= len(cells):
        line, cell = words[0]
        raise FsdError(
            f"{columns.path}, line {line}, {columns.title(target)}: {cell[:40]!r} is text, but "
            "most targets are numbers. Write all of them one way."
        )
    names = [unicodedata.normalize("NFKC", cell) for _, cell in cells]
    spellings: dict[str, str] = {}
    for (line, _), name in zip(cells, names, strict=True):
        # Single letters are classes of their own in either case.
        key = name if len(name) == 1 else SPACE.join(name.casefold().rstrip(".").split())
        if spellings.setdefault(key, name) != name:
            raise FsdError(
                f"{columns.path}, line {line}: are {name[:40]!r} and {spellings[key][:40]!r} one "
                "class? Spell them alike, or write class numbers if they are two."
            )
    return np.array(names)
