"""Where a table's data begins, and which row above it names the columns."""

from collections import Counter
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from fsdbench.datasets.readers.reading import ReadOptions, listed
from fsdbench.datasets.readers.table_numbers import is_number, is_text, parse
from fsdbench.datasets.readers.table_text import SPACE, Row, TableText, first_rows
from fsdbench.estimators import FsdError


class Layout(NamedTuple):
    names: list[str] | None
    width: int
    sample: list[Row]
    """The first rows of data."""
    notes: list[str]


def find_layout(text: TableText, options: ReadOptions) -> Layout:
    """Judged from the first row that has numbers in most of the numeric columns."""
    sample = first_rows(text)
    rows = [row for row in sample if not row.is_comment]
    numeric = _numeric_columns(rows)
    if not numeric:
        first = f" Its first row is {listed(rows[0].cells)}." if rows else ""
        raise FsdError(f"{text.path} holds no rows of numbers.{first}")
    full = (i for i, r in enumerate(rows) if 2 * sum(map(is_number, r.at(numeric))) > len(numeric))
    start = next(full, len(rows) - 1)
    body = rows[start:]
    width = Counter(row.filled for row in body).most_common(1)[0][0]
    header = None
    if options.header is not False:
        found = [_as_header(text, row, body, width) for row in sample if row.line < body[0].line]
        # With spaces for delimiters, a row of any other length is a sentence.
        found = [row for row in found if text.delimiter != SPACE or len(row.cells) == width]
        found = [row for row in found if _holds_names(row, numeric)]
        # The lowest, unless one names the target: there may be units below the names.
        target = (options.target or "").strip().casefold()
        naming = [row for row in found if target and target in map(str.casefold, row.cells)]
        header = next(reversed(naming or found), None)
        if header is None and (options.header or _is_numbered_header(text, body, numeric)):
            header = _as_header(text, body[0], body[1:], width)

    if header:
        units = takewhile(lambda r: r.line <= header.line or _holds_units(r, numeric), rows)
        body = rows[len(list(units)) :]
        if not body:
            raise FsdError(f"{text.path} has a header but no rows.")
        if len(header.cells) < width:
            raise _too_short(text, header, width)
    else:
        above = rows[:start] if options.header is None else []
        titles = list(takewhile(lambda row: _is_title(text, row, numeric, width), above))
        body = rows[len(titles) :]
        # A header looks short where decimal commas split each number in two.
        split = text.delimiter == "," and not any("." in c for r in body for c in r.at(numeric))
        if titles and split and len(titles[-1].cells) < width <= 2 * titles[-1].filled:
            raise _too_short(text, titles[-1], width)
    top = header or body[0]
    notes = [f"Line {top.line} is the header." if header else "The table has no header."]
    if skipped := [row for row in sample if row.line < body[0].line and row.line != top.line]:
        words = listed([SPACE.join(row.cells).strip() for row in skipped], 3)
        notes.append(f"Skipped the text above line {body[0].line}: {words}.")
    width = max(width, top.filled)
    if len(top.cells) > width:
        notes.append("Did not count the empty cells at the end of each row as columns.")
    return Layout(header.cells[:width] if header else None, width, body, notes)


def _numeric_columns(rows: list[Row]) -> list[int]:
    """Those in which half of the rows with any number have one, or a mark for a missing one."""
    cells = [pair for r in rows if any(map(is_number, r.cells)) for pair in enumerate(r.cells)]
    values = Counter(column for column, cell in cells if cell and not is_text(cell))
    numeric = {column for column, cell in cells if is_number(cell)}
    count = sum(column == 0 for column, _ in cells)
    return sorted(column for column in numeric if 2 * values[column] >= count)


def _as_header(text: TableText, row: Row, body: list[Row], width: int) -> Row:
    """NumPy writes the header as a comment. R numbers the rows, and gives that column no cell."""
    cells = [row.cells[0].removeprefix("# "), *row.cells[1:]]
    is_short = len(cells) == width - 1 and text.delimiter != "," and len(body) > 1
    return Row(row.line, [""] * (is_short and _counts_up([r.cells[0] for r in body])) + cells)


def _holds_names(row: Row, numeric: list[int]) -> bool:
    """Most numeric columns have text and none a fraction. An index needs no name."""
    named = [column for column in numeric if column or row.cells[0]] or numeric
    cells = row.at(named)
    return 2 * sum(map(is_text, cells)) > len(named) and not any(map(_is_fraction, cells))


def _holds_units(row: Row, numeric: list[int]) -> bool:
    cells = row.at(numeric)
    return 2 * sum(map(is_text, cells)) > len(numeric) and not any(map(is_number, cells))


def _is_title(text: TableText, row: Row, numeric: list[int], width: int) -> bool:
    """A short row of data must not pass for one. Spaces split a title's own numbers off."""
    words = any(map(str.isalpha, "".join(filter(is_text, row.cells))))
    values = any(cell and not is_text(cell) for cell in row.at(numeric))
    return words and (not values or (text.delimiter == SPACE and len(row.cells) < width))


def _is_numbered_header(text: TableText, body: list[Row], numeric: list[int]) -> bool:
    """Whether a first row of numbers is a header, such as pandas' `0,1,2` for an array."""
    first = body[0]
    numbers = list(filter(is_number, first.at(numeric)))
    doubtful = worded = any(map(is_text, first.at(numeric)))
    if _counts_up(numbers):
        from_zero, count = numbers[:1] == ["0"], len(numbers)
        fractions = any(_is_fraction(cell) for row in body[1:] for cell in row.at(numeric))
        if from_zero and (not first.cells[0] or (fractions and count > 2)):
            return True
        if worded and count > 1 and (from_zero or fractions):
            return True
        doubtful |= (from_zero and (fractions or count > 1)) or (fractions and count > 2)
    if doubtful or _is_unlike(first, body[1:], numeric):
        raise FsdError(
            f"{text.path}, line {first.line}: {listed(first.cells)} could be a header or data. "
            "Say which with --header or --no-header."
        )
    return False


def _is_unlike(first: Row, others: list[Row], numeric: list[int]) -> bool:
    """Whether a row of numbers has a trait of years, sizes or wavelengths that other rows lack."""
    columns = [column for column in numeric if any(map(is_number, first.at([column])))]
    parsed = (
        parse(row.at(columns), ".") or parse(row.at(columns), ",") for row in (first, *others)
    )
    top, *rows = parsed
    rest = np.array([row for row in rows if row and len(row) == len(columns)])
    if not top or not len(rest) or not np.isfinite(table := np.array([top, *rest])).all():
        return False
    with np.errstate(all="ignore"):
        steps = np.diff(table)
        ordered = np.asarray((steps > 0).all(1) | (steps < 0).all(1))
        even = np.isclose(steps, steps[:, :1], rtol=0.01, atol=0).all(1)
        is_round = [(table.round(places) == table).all(1) for places in range(-1, 5)]
    # A row of zeros is round too, but names mostly differ from each other.
    traits = is_round[:2] if any(top) and 2 * len(set(top)) >= len(top) else []
    if len(top) > 2 and ordered[0]:
        traits += is_round[2:]
        if len(rest) > 2:
            traits += [ordered if len(top) > 5 else ordered & even]
    if any(trait[0] and trait[1:].mean() <= 0.25 for trait in traits):
        return True
    # Few rows say little about a column's range, and a constant column says nothing.
    low, high = rest.min(0), rest.max(0)
    margin = (high - low) * (2 if len(rest) >= 10 else 10)
    far = ((top < low - margin) | (top > high + margin)) & (high > low)
    return bool(len(rest) > 2 and 2 * far.sum() > len(top) and far.sum() * len(rest) >= 6)


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.isdecimal()


def _counts_up(cells: list[str]) -> bool:
    whole = all(cell.isdecimal() and len(cell) < 19 for cell in cells)
    return whole and all(int(second) == int(first) + 1 for first, second in pairwise(cells))


def _too_short(text: TableText, row: Row, width: int) -> FsdError:
    return FsdError(
        f"{text.path}, line {row.line}: {listed(row.cells)} has {len(row.cells)} cells, but the "
        f"rows have {width}. If it is a header above decimal commas, separate the columns with "
        f"semicolons and pass --delimiter ';'. If it is a title, pass --skip-rows {row.line}."
    )
