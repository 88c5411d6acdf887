"""From a table's bytes to rows of cells: the encoding and the delimiter."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fsdbench.datasets.readers import limits
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.readers.streams import opened
from fsdbench.datasets.readers.table_numbers import is_number
from fsdbench.estimators import FsdError

SPACE = " "
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 100_000
_NAMED = {"tab": "\t", r"\t": "\t", "space": SPACE}
_MARKED = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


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


class TableText:
    """Yields the rows that are not empty, as often as asked."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._skip = path, options.skip_rows
        self.notes: list[str] = []
        self._content = _read(path)
        self._encoding = self._find_encoding(options.encoding)
        given = _NAMED.get(options.delimiter or "", options.delimiter)
        if given is not None and (len(given) != 1 or given in '"\r\n'):
            raise FsdError(f"--delimiter takes one character, tab or space; got {given!r}.")
        self.delimiter = given or self._find_delimiter()

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self.delimiter, strict=True)

    def sample(self) -> list[Row]:
        return _first(iter(self))

    def _rows(self, delimiter: str, strict: bool) -> Iterator[Row]:
        lines: Iterator[str] = islice(self._lines(self._encoding), self._skip, None)
        if delimiter == SPACE:
            lines = (SPACE.join(line.split()) for line in lines)
        # Spreadsheets' minus sign and the byte-order marks of joined files are no part of a cell.
        lines = (line.replace("\u2212", "-").replace("\ufeff", "") for line in lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = self._skip + 1
        try:
            for cells in reader:
                cells = list(map(str.strip, cells))
                if delimiter == SPACE and cells[:1] == ["#"]:
                    cells[:2] = [f"# {''.join(cells[1:2])}"]
                if any(cells) and cells != ["\x1a"]:
                    yield Row(line, cells)
                line = self._skip + reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise FsdError(
                    f"{self.path}, line {line}: a quotation mark is unmatched, or a cell is far "
                    f"too long ({error})."
                ) from error

    def _lines(self, encoding: str, errors: str = "backslashreplace") -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._content), encoding, errors, newline="")

    def _find_encoding(self, given: str | None) -> str:
        marked = (name for marks, name in _MARKED if self._content.startswith(marks))
        named = given or next(marked, None)
        try:
            text = self._lines(named or "utf-8", "strict")
            while chunk := text.read(2**20):
                if "\0" in chunk:
                    raise self._binary()
        except LookupError as error:
            raise FsdError(f"Unknown encoding {given!r}. Try utf-8, utf-16 or cp1252.") from error
        except UnicodeError as error:
            if named:
                raise FsdError(f"{self.path} is not valid {named} text.") from error
            if b"\0" in self._content:
                raise self._binary() from error
            # Digits are the same in every code page, so a wrong one can only garble names.
            self.notes.append("The text is not UTF-8, so it was read as cp1252 (--encoding).")
            return "cp1252"
        return named or "utf-8"

    def _binary(self) -> FsdError:
        return FsdError(
            f"{self.path} is not .npz, .npy or IDX, and it has NUL bytes, which text does not. "
            "For UTF-16 without a byte-order mark, pass --encoding utf-16-le."
        )

    def _find_delimiter(self) -> str:
        """The first that splits most lines alike. Commas come late: they may be decimal marks."""
        spaced = self._body(SPACE)
        all_numbers = _splits(spaced) and all(is_number(c) for cells in spaced for c in cells)
        for delimiter in "\t;|,":
            body = self._body(delimiter)
            words = any(SPACE in cell and not is_number(cell) for cells in body for cell in cells)
            if _splits(body) and not (all_numbers and words):
                return delimiter
        return SPACE

    def _body(self, delimiter: str) -> list[list[str]]:
        """Some rows, from the first one that is likely to lie below any title."""
        rows = [row.cells for row in _first(self._rows(delimiter, False)) if not row.is_comment]
        numeric = [index for index, cells in enumerate(rows) if any(map(is_number, cells))]
        return rows[numeric[len(numeric) // 4] :] if numeric else rows[-1:]


def _splits(rows: list[list[str]]) -> bool:
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return 2 * widths.total() >= len(rows) > 0


def _first(rows: Iterator[Row]) -> list[Row]:
    sample, cells = [], 0
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        cells += len(row.cells)
        if cells > _SAMPLE_CELLS and len(sample) >= 20:
            break
    return sample


def _read(path: Path) -> bytes:
    most = limits.MAX_TABLE_BYTES
    with opened(path) as stream:
        # Measured without keeping anything: a small gzipped file can hold any amount.
        stream.seek(most)
        if stream.read(1):
            raise FsdError(
                f"{path} holds more than {most:,} bytes of text, the limit for a table. "
                "Save it as .npz, or use a part of it."
            )
        stream.seek(0)
        return stream.read()
