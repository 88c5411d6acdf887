"""From a table's text to rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fsdbench.datasets.readers import limits
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.table_numbers import is_number, is_text
from fsdbench.estimators import FsdError

SPACE = " "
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


class TableText:
    """Yields the rows that are not empty, as often as asked, without keeping them.

    `texts_between` is for a table of texts, and is its likeliest delimiter. Its cells keep every
    character, and a row of empty cells is a row.
    """

    def __init__(
        self, path: Path, text: str, options: ReadOptions, texts_between: str | None = None
    ) -> None:
        self.path, self._skip, self._verbatim = path, options.skip_rows, bool(texts_between)
        # The limit is one for the whole process, and by default less than a long document.
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TABLE_BYTES))
        self._text = text
        if texts_between:
            self.delimiter = _named_delimiter(options) or self._most_even(texts_between)
        else:
            # Spreadsheets' minus sign, the byte-order marks of joined files, and DOS's end of file.
            self._text = text.replace("\u2212", "-").replace("\ufeff", "").replace("\x1a", "")
            self.delimiter = _named_delimiter(options) or self._find_delimiter()

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self.delimiter, strict=True)

    def _lines(self) -> Iterator[str]:
        return (match[0] for match in islice(_LINE.finditer(self._text), self._skip, None))

    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        lines, is_spaced, is_quoted = self._lines(), True, True
        if self._verbatim:
            first = next(filter(str.strip, self._lines()), "")
            is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
            is_quoted = delimiter != "\t" or self._is_quoted_between_tabs(strict)
        elif delimiter == SPACE:
            lines = (SPACE.join(line.split()) for line in lines)
        reader = csv.reader(
            lines,
            delimiter=delimiter,
            skipinitialspace=is_spaced,
            strict=strict,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        )
        line = self._skip + 1
        try:
            for cells in reader:
                if not self._verbatim:
                    cells = list(map(str.strip, cells))
                    if cells[:1] == ["#"] and (delimiter == SPACE or len(cells) == 1):
                        cells[:2] = [f"# {''.join(cells[1:2])}"]
                if any(cells) or (cells and self._verbatim):
                    yield Row(line, cells)
                line = self._skip + reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise FsdError(
                    f"{self.path}, line {line}: a quotation mark is unmatched ({error}). Put the "
                    'whole cell in quotation marks, and write each one within it twice ("").'
                ) from error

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

    def _most_even(self, usual: str) -> str:
        """The delimiter that splits the most rows alike, if that is over half of them."""
        shares = {}
        for delimiter in dict.fromkeys(usual + "\t;|,"):
            widths = [len(row.cells) for row in first_rows(self._rows(delimiter, False))]
            alike = Counter(width for width in widths if width > 1)
            shares[delimiter] = max(alike.values(), default=0) / max(len(widths), 1)
        best = max(shares, key=shares.__getitem__)
        return best if shares[best] > 0.5 else usual

    def _find_delimiter(self) -> str:
        """The first that splits most rows. `csv.Sniffer` would split at decimal commas."""
        spaced = self._split_cells(SPACE)
        only_numbers = bool(spaced) and all(map(is_number, spaced))
        for delimiter in "\t;|,":
            cells = self._split_cells(delimiter)
            if cells and not (only_numbers and any(SPACE in c and is_text(c) for c in cells)):
                return delimiter
        return SPACE

    def _split_cells(self, delimiter: str) -> list[str]:
        """The cells of some rows below any title, if the delimiter splits half of those rows."""
        rows = [row.cells for row in first_rows(self._rows(delimiter, False)) if not row.is_comment]
        numeric = [index for index, cells in enumerate(rows) if any(map(is_number, cells))]
        rows = rows[numeric[len(numeric) // 4] :] if numeric else rows[-1:]
        splits = 2 * sum(len(cells) > 1 for cells in rows) >= len(rows)
        return [cell for cells in rows for cell in cells if splits]


def _named_delimiter(options: ReadOptions) -> str | None:
    if not (name := options.delimiter):
        return None
    delimiter = {"tab": "\t", r"\t": "\t", "space": SPACE}.get(name, name)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise FsdError(f"--delimiter takes one character, tab or space: {delimiter!r}.")
    return delimiter


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Enough to judge a table's form from: fewer of wide rows."""
    sample: list[Row] = []
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        if len(sample) >= max(20, _SAMPLE_CELLS / len(row.cells)):
            break
    return sample
