"""Excel's `.xlsx` files. A sheet is read as the CSV that it would be saved as."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsdbench.datasets.readers.interface import listed
from fsdbench.datasets.readers.opening import opened, require_room
from fsdbench.estimators import FsdError

_UNCALCULATED = "#UNCALCULATED!"
_ERRORS = {_UNCALCULATED, "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#N/A"}


def is_error(cell: str) -> bool:
    return cell in _ERRORS


def sheet_names(path: Path) -> list[str]:
    with _sheets(path) as sheets:
        return list(sheets)


def sheet_as_csv(path: Path, name: str | None, advice: str = "") -> str:
    """The named sheet, or the only visible one that has cells. `advice` follows `--array`."""
    with _sheets(path) as sheets, _sheets(path, formulas=True) as formulas:
        if name is None:
            visible = [title for title, s in formulas.items() if s.sheet_state == "visible"]
            filled = [title for title in visible if next(_cells(formulas[title]), None)]
            if len(filled) > 1:
                raise FsdError(
                    f"{path} has the sheets {listed(filled)}. Choose one with --array{advice}."
                )
            if not filled:
                raise FsdError(f"{path} has no visible sheet with cells.")
            (name,) = filled
        if name not in sheets:
            raise FsdError(f"{path}: {FsdError.unknown('sheet', name, sheets)}")
        rows: dict[int, dict[int, Any]] = {}
        for cell in _cells(formulas[name]):
            value = _UNCALCULATED if cell.data_type == "f" else _unescaped(cell.value)
            rows.setdefault(cell.row, {})[cell.column] = value
        if any(_UNCALCULATED in row.values() for row in rows.values()):
            for cell in _cells(sheets[name]):
                rows.setdefault(cell.row, {})[cell.column] = _unescaped(cell.value)
    width = max(map(max, rows.values()), default=0)
    require_room(path, (len(rows), width), 8)
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    for number in range(1, max(rows, default=0) + 1):
        row = rows.get(number)
        writer.writerow(map(row.get, range(1, width + 1)) if row else [""])
    return text.getvalue()


@contextmanager
def _sheets(path: Path, formulas: bool = False) -> Iterator[dict[str, Any]]:
    """Cells have their formulas, or the values that were last calculated."""
    if find_spec("openpyxl") is None:
        raise FsdError(
            f"{path} is a spreadsheet. Run `pip install openpyxl`, or save the spreadsheet as CSV."
        )
    import openpyxl

    with opened(path) as stream, warnings.catch_warnings(action="ignore"):
        try:
            book = openpyxl.load_workbook(stream, read_only=True, data_only=not formulas)
            with closing(book):
                yield {sheet.title: sheet for sheet in book.worksheets}
        except FsdError:
            raise
        except (LookupError, SyntaxError, TypeError, ValueError) as error:
            raise FsdError(f"{path} is damaged ({error}). Save the spreadsheet as CSV.") from error


def _cells(sheet: Any) -> Iterator[Any]:
    """The cells with a value, even a formula's empty text, whatever size the sheet declares."""
    sheet.reset_dimensions()
    for row in sheet.iter_rows():
        yield from (cell for cell in row if cell.value is not None or cell.data_type == "str")


def _unescaped(value: Any) -> Any:
    """Excel stores a carriage return as `_x000D_`, and openpyxl leaves it so."""
    if not isinstance(value, str):
        return value
    return re.sub("_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value)
