"""Excel's `.xlsx` files. A sheet is read as the CSV that it would be saved as."""

import csv
import io
import warnings
from importlib.util import find_spec
from pathlib import Path

from fsdbench.datasets.readers.reading import listed
from fsdbench.datasets.readers.streams import opened
from fsdbench.estimators import FsdError


def sheet_as_csv(path: Path, name: str | None) -> str:
    """The named sheet, or the only visible one that has cells."""
    if find_spec("openpyxl") is None:
        raise FsdError(
            f"{path} is a spreadsheet. Run `pip install openpyxl`, or save the spreadsheet as CSV."
        )
    import openpyxl

    with opened(path) as stream, warnings.catch_warnings(action="ignore"):
        try:
            sheets = openpyxl.load_workbook(stream, data_only=True).worksheets
        except (KeyError, SyntaxError, TypeError, ValueError) as error:
            raise FsdError(f"{path} is damaged ({error}). Save the spreadsheet as CSV.") from error
    filled = {s.title: s for s in sheets if any(v is not None for row in s.values for v in row)}
    if name is None:
        visible = [title for title, sheet in filled.items() if sheet.sheet_state == "visible"]
        if len(visible) > 1:
            raise FsdError(f"{path} has the sheets {listed(visible)}. Choose one with --array.")
        if not visible:
            raise FsdError(f"{path} has no visible sheet with cells.")
        (name,) = visible
    if name not in filled:
        raise FsdError(f"{path}: {FsdError.unknown('sheet', name, filled)}")
    csv.writer(text := io.StringIO()).writerows(filled[name].values)
    return text.getvalue()
