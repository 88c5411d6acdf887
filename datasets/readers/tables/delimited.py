"""CSV, TSV and whitespace tables: their rows of cells, and where a table of numbers begins.

Neither `csv.Sniffer` nor pandas' `sep=None` will do for the delimiter: they split at decimal
commas, and go by a title.
"""

import csv
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsdbench.datasets.readers.interface import Array, ReadOptions, listed
from fsdbench.datasets.readers.opening import MAX_TABLE_BYTES
from fsdbench.datasets.readers.tables.cells import is_number, is_text, parse
from fsdbench.estimators import FsdError

SPACE = " "
_DELIMITERS = "\t;|,"
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 100_000
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"(?:[^"]|"")*+"(?![^\t\r\n])')
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")

    @property
    def filled(self) -> int:
        """The number of cells, less the empty ones at the end."""
        return next(count for count in range(len(self.cells), 0, -1) if self.cells[count - 1])

    def at(self, columns: list[int]) -> list[str]:
        """The cells in those of the columns that the row reaches."""
        return [self.cells[column] for column in columns if column < len(self.cells)]


class _DelimitedText(ABC):
    """Yields the rows as often as asked, without keeping them."""

    def __init__(self, path: Path, text: str, options: ReadOptions) -> None:
        self.path, self._text, self._skip = path, text, options.skip_rows
        # The limit is one for the whole process, and by default less than a long document.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_BYTES))
        self.delimiter = _named_delimiter(options) or self._find_delimiter()

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self.delimiter, strict=True)

    @abstractmethod
    def _find_delimiter(self) -> str: ...

    @abstractmethod
    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        """`strict` is off while delimiters are tried, since a wrong one breaks the quoting."""

    def _lines(self) -> Iterator[str]:
        return (match[0] for match in islice(_LINE.finditer(self._text), self._skip, None))

    def _parse(self, lines: Iterable[str], strict: bool, **dialect: Any) -> Iterator[Row]:
        reader, line = csv.reader(lines, strict=strict, **dialect), self._skip + 1
        try:
            for cells in reader:
                if cells:
                    yield Row(line, cells)
                line = self._skip + reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise FsdError(
                    f"{self.path}, line {line}: a quotation mark is unmatched ({error}). Put the "
                    'whole cell in quotation marks, and write each one within it twice ("").'
                ) from error


class TextRows(_DelimitedText):
    """A table of texts. Its cells keep every character, and a row of empty cells is a row."""

    def __init__(self, path: Path, text: str, options: ReadOptions, usual_delimiter: str) -> None:
        self._usual = usual_delimiter
        super().__init__(path, text, options)

    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        first = next(filter(str.strip, self._lines()), "")
        is_quoted = delimiter != "\t" or self._is_quoted_between_tabs(strict)
        return self._parse(
            self._lines(),
            strict,
            delimiter=delimiter,
            skipinitialspace=0 < first.count(delimiter) == first.count(f"{delimiter} "),
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )

    def _is_quoted_between_tabs(self, strict: bool) -> bool:
        """Texts between tabs are often written as they are, and then their marks are their own."""
        quoted = list(_QUOTED_CELL.finditer(self._text))
        if any('""' in cell[0][1:-1] for cell in quoted):
            return True
        if '"' in _QUOTED_CELL.sub("", self._text):
            return False
        long = next((cell for cell in quoted if re.search("[\r\n]", cell[0])), None)
        if strict and long and len({s.count("\t") for s in self._lines() if s.strip()}) == 1:
            line = len(_LINE.findall(self._text[: long.start() + 1])) - 1
            raise FsdError(
                f"{self.path}, line {line}: a quotation mark is unmatched, or begins a text of "
                "several lines. Save the table as CSV or JSON Lines, which tell the two apart."
            )
        return True

    def _find_delimiter(self) -> str:
        """The one that splits the most rows alike, if that is over half of them."""
        shares = {}
        for delimiter in dict.fromkeys(self._usual + _DELIMITERS):
            widths = [len(row.cells) for row in first_rows(self._rows(delimiter, False))]
            alike = Counter(width for width in widths if width > 1)
            shares[delimiter] = max(alike.values(), default=0) / max(len(widths), 1)
        best = max(shares, key=shares.__getitem__)
        return best if shares[best] > 0.5 else self._usual


class NumberRows(_DelimitedText):
    """A table of numbers. Its cells are stripped of spaces, and empty rows are left out."""

    def __init__(self, path: Path, text: str, options: ReadOptions) -> None:
        # Spreadsheets' minus sign, the byte-order marks of joined files, and DOS's end of file.
        text = text.replace("\u2212", "-").replace("\ufeff", "").replace("\x1a", "")
        super().__init__(path, text, options)

    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        lines = self._lines()
        if delimiter == SPACE:
            lines = (SPACE.join(line.split()) for line in lines)
        for row in self._parse(lines, strict, delimiter=delimiter, skipinitialspace=True):
            cells = list(map(str.strip, row.cells))
            if cells[0] == "#" and (delimiter == SPACE or len(cells) == 1):
                cells[:2] = [f"# {''.join(cells[1:2])}"]
            if any(cells):
                yield Row(row.line, cells)

    def _find_delimiter(self) -> str:
        """The first that splits most rows. Commas come last, since they may be decimal marks."""
        spaced = self._split_cells(SPACE)
        only_numbers = bool(spaced) and all(map(is_number, spaced))
        for delimiter in _DELIMITERS:
            cells = self._split_cells(delimiter)
            if cells and not (only_numbers and any(SPACE in c and is_text(c) for c in cells)):
                return delimiter
        return SPACE

    def _split_cells(self, delimiter: str) -> list[str]:
        """The cells of some rows below any title, if the delimiter splits half of those rows."""
        rows = [row.cells for row in first_rows(self._rows(delimiter, False)) if not row.is_comment]
        numeric = [index for index, cells in enumerate(rows) if any(map(is_number, cells))]
        rows = rows[numeric[len(numeric) // 4] :] if numeric else rows[-1:]
        if 2 * sum(len(cells) > 1 for cells in rows) < len(rows):
            return []
        return [cell for cells in rows for cell in cells]


def _named_delimiter(options: ReadOptions) -> str | None:
    if not (name := options.delimiter):
        return None
    delimiter = {"tab": "\t", r"\t": "\t", "space": SPACE}.get(name, name)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise FsdError(f"--delimiter takes one character, tab or space: {delimiter!r}.")
    return delimiter


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Enough rows to judge a table's form from. The wider they are, the fewer."""
    sample: list[Row] = []
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        if len(sample) >= max(20, _SAMPLE_CELLS / len(row.cells)):
            break
    return sample


class Layout(NamedTuple):
    names: list[str] | None
    width: int
    sample: list[Row]
    """The first rows of data."""
    notes: list[str]


def find_layout(text: NumberRows, options: ReadOptions) -> Layout:
    """Where the data begins, and which row above it names the columns.

    The search starts at the first row that has numbers in most of the numeric columns.
    """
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
    """The columns that hold a number or a missing value in half of the rows with any number."""
    cells = [pair for r in rows if any(map(is_number, r.cells)) for pair in enumerate(r.cells)]
    values = Counter(column for column, cell in cells if cell and not is_text(cell))
    numeric = {column for column, cell in cells if is_number(cell)}
    count = sum(column == 0 for column, _ in cells)
    return sorted(column for column in numeric if 2 * values[column] >= count)


def _as_header(text: NumberRows, row: Row, body: list[Row], width: int) -> Row:
    """NumPy writes the header as a comment. R numbers the rows, and gives that column no cell."""
    cells = [row.cells[0].removeprefix("# "), *row.cells[1:]]
    is_short = len(cells) == width - 1 and text.delimiter != "," and len(body) > 1
    if is_short and _counts_up([r.cells[0] for r in body]):
        cells.insert(0, "")
    return Row(row.line, cells)


def _holds_names(row: Row, numeric: list[int]) -> bool:
    """Whether most numeric columns have text here and none a fraction. An index needs no name."""
    named = [column for column in numeric if column or row.cells[0]] or numeric
    cells = row.at(named)
    return 2 * sum(map(is_text, cells)) > len(named) and not any(map(_is_fraction, cells))


def _holds_units(row: Row, numeric: list[int]) -> bool:
    cells = row.at(numeric)
    return 2 * sum(map(is_text, cells)) > len(numeric) and not any(map(is_number, cells))


def _is_title(text: NumberRows, row: Row, numeric: list[int], width: int) -> bool:
    """Words without values. Where spaces delimit, a title shorter than a row may hold numbers."""
    words = any(map(str.isalpha, "".join(filter(is_text, row.cells))))
    values = any(cell and not is_text(cell) for cell in row.at(numeric))
    return words and (not values or (text.delimiter == SPACE and len(row.cells) < width))


def _is_numbered_header(text: NumberRows, body: list[Row], numeric: list[int]) -> bool:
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
    if doubtful or _stands_out(first, body[1:], numeric):
        raise FsdError(
            f"{text.path}, line {first.line}: {listed(first.cells)} could be a header or data. "
            "Say which with --header or --no-header."
        )
    return False


def _stands_out(first: Row, others: list[Row], numeric: list[int]) -> bool:
    """Whether a row of numbers could be the columns' years, sizes or wavelengths.

    To take every row of numbers for data would misread these headers in silence. To ask about
    every one would refuse all tables without a header.
    """
    columns = [column for column in numeric if any(map(is_number, first.at([column])))]
    parsed = (
        parse(row.at(columns), ".") or parse(row.at(columns), ",") for row in (first, *others)
    )
    top, *rows = parsed
    rest = [row for row in rows if row and len(row) == len(columns)]
    if not top or not rest or not np.isfinite(table := np.array([top, *rest])).all():
        return False
    return _is_rounder_or_ordered(table) or _is_far_outside(table[0], table[1:])


def _is_rounder_or_ordered(table: Array) -> bool:
    """Whether the first row is round or in order, as at most a quarter of the others are."""
    top = table[0]
    with np.errstate(all="ignore"):
        steps = np.diff(table)
        ordered = np.asarray((steps > 0).all(1) | (steps < 0).all(1))
        even = np.isclose(steps, steps[:, :1], rtol=0.01, atol=0).all(1)
        is_round = [(table.round(places) == table).all(1) for places in range(-1, 5)]
    # A row of zeros is round too, but names mostly differ from each other.
    traits = is_round[:2] if any(top) and 2 * len(set(top)) >= len(top) else []
    if len(top) > 2 and ordered[0]:
        traits += is_round[2:]
        if len(table) > 3:
            traits += [ordered if len(top) > 5 else ordered & even]
    return any(trait[0] and trait[1:].mean() <= 0.25 for trait in traits)


def _is_far_outside(top: Array, rest: Array) -> bool:
    """Few rows say little about a column's range, and a constant column says nothing."""
    low, high = rest.min(0), rest.max(0)
    margin = (high - low) * (2 if len(rest) >= 10 else 10)
    far = ((top < low - margin) | (top > high + margin)) & (high > low)
    return bool(len(rest) > 2 and 2 * far.sum() > len(top) and far.sum() * len(rest) >= 6)


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.isdecimal()


def _counts_up(cells: list[str]) -> bool:
    whole = all(cell.isdecimal() and len(cell) < 19 for cell in cells)
    return whole and all(int(second) == int(first) + 1 for first, second in pairwise(cells))


def _too_short(text: NumberRows, row: Row, width: int) -> FsdError:
    return FsdError(
        f"{text.path}, line {row.line}: {listed(row.cells)} has {len(row.cells)} cells, but the "
        f"rows have {width}. If it is a header above decimal commas, separate the columns with "
        f"semicolons and pass --delimiter ';'. If it is a title, pass --skip-rows {row.line}."
    )
