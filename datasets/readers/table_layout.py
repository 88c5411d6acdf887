"""Where a table's data begins, and which row above it names the columns."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from fsdbench.datasets.readers.reading import ReadOptions, listed
from fsdbench.datasets.readers.table_numbers import is_missing, is_number, is_text
from fsdbench.datasets.readers.table_text import SPACE, Row, TableText
from fsdbench.estimators import FsdError


@dataclass(frozen=True)
class Layout:
    names: list[str] | None
    width: int
    sample: list[Row]
    """The first rows of data."""
    notes: list[str]


def find_layout(text: TableText, options: ReadOptions) -> Layout:
    everything = text.sample()
    rows = [row for row in everything if not row.is_comment]
    numeric = _numeric_columns(rows)
    if not numeric:
        first = f" Its first row is {listed(rows[0].cells)}." if rows else ""
        raise FsdError(f"{text.path} holds no rows of numbers.{first}")
    first_data = next(
        (row for row in rows if 2 * sum(map(is_number, _cells(row, numeric))) > len(numeric)),
        rows[-1],
    )
    body = [row for row in rows if row.line >= first_data.line]
    width = Counter(row.filled for row in body).most_common(1)[0][0]
    header = None
    if options.header is not False:
        above = [_uncommented(row) for row in everything if row.line < first_data.line]
        header = _header_above(text, above, body, numeric, width, options)
        if header is None and (options.header or _names_by_number(text, body, numeric)):
            header = first_data
    units = []
    if header is not None:
        between = (row for row in rows if header.line < row.line < first_data.line)
        units = list(takewhile(lambda row: _is_worded(row, numeric), between))
        body = [row for row in rows if row.line > max(row.line for row in (header, *units))]
    elif options.header is None:
        start = next(row for row in rows if row is first_data or _is_gappy(row, numeric, width))
        body = [row for row in rows if row.line >= start.line]
    else:
        body = rows
    if not body:
        raise FsdError(f"{text.path} has a header but no rows.")

    top = header or body[0]
    notes = [f"Line {top.line} is the header." if header else "The table has no header."]
    if titles := [row for row in everything if row.line < top.line]:
        words = listed([SPACE.join(row.cells).strip() for row in titles], 3)
        notes.append(f"Skipped the text above line {top.line}: {words}.")
    notes += [f"Skipped line {row.line}, below the header: {listed(row.cells)}." for row in units]
    if header is None:
        _require_titles(text, [row for row in titles if not row.is_comment], body, width)
        if len(body[0].cells) > max(width, body[0].filled):
            notes.append("Did not count the empty cells at the end of each row as columns.")
        return Layout(None, max(width, body[0].filled), body, notes)
    names = [""] * _has_row_names(text, header, body, width) + header.cells
    if len(names) < width:
        raise FsdError(
            f"{text.path}: the header on line {header.line} has {len(names)} cells, but the rows "
            f"have {width}. Are there decimal commas? See --delimiter and --skip-rows."
        )
    width = max(width, header.filled)
    return Layout(names[:width], width, body, notes)


def _cells(row: Row, columns: list[int]) -> list[str]:
    return [row.cells[column] for column in columns if column < len(row.cells)]


def _numeric_columns(rows: list[Row]) -> list[int]:
    """Those in which about half of the rows with any number have one, or have no value."""
    rows = [row for row in rows if any(map(is_number, row.cells))]
    numbers = Counter(i for row in rows for i, cell in enumerate(row.cells) if is_number(cell))
    gaps = Counter(
        i for row in rows for i, cell in enumerate(row.cells) if cell and is_missing(cell)
    )
    return sorted(i for i, count in numbers.items() if 2 * (count + gaps[i]) >= len(rows))


def _uncommented(row: Row) -> Row:
    """`numpy.savetxt` writes the header as a comment."""
    return Row(row.line, [row.cells[0].removeprefix("# "), *row.cells[1:]])


def _header_above(
    text: TableText,
    above: list[Row],
    body: list[Row],
    numeric: list[int],
    width: int,
    options: ReadOptions,
) -> Row | None:
    """The lowest row with names for most columns of numbers, or the one that names the target."""
    found = []
    for row in above:
        cells = [""] * _has_row_names(text, row, body, width) + row.cells
        if text.delimiter == SPACE and len(cells) != width:
            continue  # A sentence.
        named = [column for column in numeric if column or cells[0]] or numeric
        own = _cells(Row(row.line, cells), named)
        fractions = any(is_number(cell) and not cell.isdecimal() for cell in own)
        if 2 * sum(map(is_text, own)) > len(named) and not fractions:
            found.append(row)
    target = (options.target or "").strip().casefold()
    naming = [row for row in found if target and target in map(str.casefold, row.cells)]
    return (naming or found)[-1] if found else None


def _has_row_names(text: TableText, header: Row, body: list[Row], width: int) -> bool:
    """R numbers the rows, and gives that column no cell in the header."""
    if len(header.cells) != width - 1 or text.delimiter == "," or len(body) < 2:
        return False
    return _counts([row.cells[0] for row in body])


def _counts(cells: list[str]) -> bool:
    whole = all(cell.isdecimal() and len(cell) < 19 for cell in cells)
    return whole and all(int(second) == int(first) + 1 for first, second in pairwise(cells))


def _names_by_number(text: TableText, body: list[Row], numeric: list[int]) -> bool:
    """Whether a first row of numbers is a header, such as pandas' `0,1,2` for an array."""
    first, *rest = body
    cells = _cells(first, numeric)
    numbers = [cell for cell in cells if is_number(cell)]
    worded = any(map(is_text, cells))
    if _counts(numbers):
        later = [cell for row in rest for cell in _cells(row, numeric)]
        fractional = any(is_number(cell) and not cell.isdecimal() for cell in later)
        from_zero = numbers[:1] == ["0"]
        if from_zero and (not first.cells[0] or (fractional and len(numbers) > 2)):
            return True
        if worded and len(numbers) > 1 and (from_zero or fractional):
            return True
        doubtful = (from_zero and (fractional or len(numbers) > 1)) or (
            fractional and len(numbers) > 2
        )
    else:
        doubtful = False
    if worded or doubtful:
        raise FsdError(
            f"{text.path}, line {first.line}: {listed(first.cells)} could be a header or data. "
            "Say which with --header or --no-header."
        )
    return False


def _is_worded(row: Row, numeric: list[int]) -> bool:
    """Such as a row of units."""
    cells = _cells(row, numeric)
    return 2 * sum(map(is_text, cells)) > len(numeric) and not any(map(is_number, cells))


def _require_titles(text: TableText, titles: list[Row], body: list[Row], width: int) -> None:
    """What lies above a table without a header must be neither data nor a header after all."""
    for row in titles:
        words = re.findall(r"[^\s,;|]+", SPACE.join(row.cells))
        if len(words) > 1 and all(map(is_number, words)):
            raise FsdError(
                f"{text.path}, line {row.line} holds numbers, but not in the table's {width} "
                f"columns: {listed(row.cells)}. Mend it, or pass --skip-rows {row.line}."
            )
    if titles and text.delimiter == "," and len(titles[-1].cells) < width <= 2 * titles[-1].filled:
        cells = (cell for row in body for cell in row.cells if is_number(cell))
        if not any("." in cell for cell in cells):
            raise FsdError(
                f"{text.path}, line {titles[-1].line}: is {listed(titles[-1].cells)} a header "
                "above numbers with decimal commas? Then save the table with semicolons, and pass "
                f"--delimiter ';'. If it is a title, pass --skip-rows {titles[-1].line}."
            )


def _is_gappy(row: Row, numeric: list[int], width: int) -> bool:
    """A row of data with many cells missing, which must not pass for a title."""
    cells = _cells(row, numeric)
    some = any(cell and not is_text(cell) for cell in cells)
    return (
        len(row.cells) >= width and some and (row.filled >= width or not any(map(is_text, cells)))
    )
