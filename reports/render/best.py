"""The best value of each column of a table, as the table shows it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from fsdbench.reports.render.tables import Span, TextTable


def _lowest(value: float) -> float:
    return value


def _highest(value: float) -> float:
    return -value


def _nearest_one(value: float) -> float:
    return abs(math.log(value)) if value > 0 else math.inf


# What the best value minimizes, by a column's whole heading. Any other column is no contest.
_BY_HEADING = {
    r"Factor|True FSD|Penalty FSD|Extra bytes|Stored|Working memory|Peak in fit|FLOPs, .*": _lowest,
    r"Estimate|Gradient(, .*)?|Fit|Value( and gradient)?|Task \d, after task \d": _lowest,
    r"÷ the network's pass": _lowest,
    r"(Band )?Spearman|Band|Kendall|Gradient cosine|Area|Found in \d+%|Task 1, test": _highest,
    r"Test loss|FSD a token|FSD ÷ exact|Summary": _lowest,
    r"Test (accuracy|R²)|Gap closed|FSD removed": _highest,
    r"Estimate ÷ truth": _nearest_one,
}
# These tables have one score throughout, and a column for each data set, family or size.
_BY_TABLE = {
    **dict.fromkeys(["table-1", "table-2", "table-8", "s-fsvi-table", "table-4"], _highest),
    **dict.fromkeys(["table-1-bytes", "table-4-factor", "table-4-time"], _lowest),
    **dict.fromkeys(["families", "equal-bytes"], _lowest),
}
_UNITS = {f"{p}{b}": 1e3**n for n, p in enumerate(["", *"kMGT"]) for b in ("", "B")}
_UNITS |= {"ms": 1e-3, "s": 1.0}
# A measured value leads its cell, or follows " / ". What is quoted or said in words does not.
_VALUE = re.compile(
    r"(?:^(?:★ )?| / )(?P<all>(?P<number>-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"
    r"(?: (?P<unit>[kMGT]?B|[kMGT]|m?s)|[%×])?)(?=$|[†‡]| [±(/*])"
)


def with_best_in_bold(table: TextTable, name: str) -> TextTable:
    """Values that are shown alike tie. References take no part, and a tie of all marks none.

    `name` is the table's name in `exports/`.
    """
    bold: dict[int, list[Span]] = defaultdict(list)
    for column, heading in enumerate(table.headings):
        if (loss := _BY_TABLE.get(name) or _loss_of(heading)) is None:
            continue
        contests = defaultdict(list)
        for row, line in enumerate(table.lines):
            for part, (found, value) in enumerate(_values(line.cells[column])):
                if not line.reference:
                    contests[part].append((loss(value), row, Span(column, *found.span("all"))))
        for entries in contests.values():
            losses = {entry[0] for entry in entries}
            for value, row, span in entries:
                if len(losses) > 1 and value == min(losses):
                    bold[row].append(span)
    return replace(table, lines=[replace(x, bold=bold[row]) for row, x in enumerate(table.lines)])


def _loss_of(heading: str) -> Callable[[float], float] | None:
    return next((loss for form, loss in _BY_HEADING.items() if re.fullmatch(form, heading)), None)


def _values(cell: str) -> Iterator[tuple[re.Match[str], float]]:
    for found in _VALUE.finditer(cell.partition("\n")[0]):
        yield found, float(found["number"]) * _UNITS[found["unit"] or ""]
