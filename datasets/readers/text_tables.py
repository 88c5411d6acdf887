"""CSV and TSV whose cells are texts. Unlike numbers, they keep every character."""

import csv
import io
import re
from itertools import islice
from pathlib import Path

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.table_numbers import is_number
from fsdbench.datasets.readers.table_text import named_delimiter
from fsdbench.estimators import FsdError

TEXT_NAMES = ("text", "sentence", "content")
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]|"")*+"(?![^\t\r\n])')


def text_columns(
    path: Path, text: str, options: ReadOptions, usual: str
) -> tuple[dict[str, list[str]], list[str]]:
    """By name, or else by number from 1; and notes. `usual` is the delimiter to try first."""
    given = named_delimiter(options)
    tables = [_rows(path, text, one, options.skip_rows) for one in given or usual + "\t;|,"]
    even = [rows for rows in tables if len({len(row) for row in rows}) == 1]
    rows = next((rows for rows in even if len(rows[0]) > 1), tables[0])
    if rows not in even or (len(rows[0]) == 1 and not given and _mostly_split(tables)):
        raise FsdError(
            f"The rows of {path} differ in their number of cells. See --delimiter and --skip-rows."
        )
    if options.header is None and any(map(_has_usual_name, rows[1:5])):
        raise FsdError(f"{path} seems to have rows above its header. See --skip-rows and --header.")
    names = [cell.strip() for cell in rows[0]]
    if not (_is_header(names, rows, options) if options.header is None else options.header):
        columns = {str(n): list(cells) for n, cells in enumerate(zip(*rows, strict=True), 1)}
        return columns, ["The table has no header (--header)."]
    if len(set(named := list(filter(None, names)))) < len(named):
        raise FsdError(f"{path} has two columns of one name.")
    if repeats := [n for n, row in enumerate(rows[1:], 1) if row == rows[0]]:
        raise FsdError(f"{path} repeats its header as example {repeats[0]}. Delete that row.")
    return {name: [row[n] for row in rows[1:]] for n, name in enumerate(names) if name}, []


def _rows(path: Path, text: str, delimiter: str, skip: int) -> list[list[str]]:
    """Texts between tabs are seldom quoted, so quotation marks count only if all are in place."""
    is_raw = delimiter == "\t" and '"' in _QUOTED_CELL.sub("", text)
    lines = list(islice(io.StringIO(text, newline=""), skip, None))
    is_spaced = bool(lines) and 0 < lines[0].count(delimiter) == lines[0].count(f"{delimiter} ")
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        skipinitialspace=is_spaced,
    )
    try:
        return [row for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise FsdError(f"Cannot read {path} as a table: {error}.") from error


def _mostly_split(tables: list[list[list[str]]]) -> bool:
    """Whether some other delimiter splits nearly every row alike, as below a title."""
    widths = ([len(row) for row in rows] for rows in tables)
    return any(w[-1] > 1 and w.count(w[-1]) > 0.7 * len(w) for w in widths if w)


def _has_usual_name(cells: list[str]) -> bool:
    return any(cell.strip().lower() in TEXT_NAMES for cell in cells)


def _is_header(names: list[str], rows: list[list[str]], options: ReadOptions) -> bool:
    """It has a known name, or words above a column of numbers."""
    if {options.array, options.target} & {n for n in names if not is_number(n)}:
        return True
    if _has_usual_name(names):
        return True
    columns = zip(*rows, strict=True)
    return len(rows) > 1 and any(
        not is_number(first) and all(map(is_number, others)) for first, *others in columns
    )
