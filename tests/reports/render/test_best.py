"""Which values of a table are its best."""

import pytest

from fsdbench.reports.render.best import with_best_in_bold
from fsdbench.reports.render.tables import Line, TextTable


@pytest.mark.parametrize(
    ("name", "heading", "cells", "expected"),
    [
        ("", "Spearman", ["0.90\n0.1 to 1.0", "-0.95", "0.90", "–"], ["0.90", "0.90"]),
        ("", "Penalty FSD", ["★ 2.00e-07", "0.001", "missed", "∞"], ["2.00e-07"]),
        ("", "Estimate ÷ truth", ["0.600", "1.500", "0"], ["1.500"]),
        ("", "Fit", ["1.0 s", "20 ms"], ["20 ms"]),
        ("", "FLOPs, value", ["1.00 G", "900 M"], ["900 M"]),
        ("", "Seeds", ["1", "3"], []),
        ("", "Factor", ["1.5", "1.5"], []),
        ("table-2", "x", ["-3.00 ± 1.00 (3)†", "-4.00 (1)", "1 of 3 diverged"], ["-3.00"]),
        ("table-1", "x", ["90.00 (1)", "80.00 (1)", "not run\npaper 99.00"], ["90.00"]),
        ("table-4", "x", ["0.9 / 0.5 (3)", "0.8 / 0.7 (3)"], ["0.9", "0.7"]),
    ],
)
def test_the_best(name, heading, cells, expected):
    table = TextTable([heading], [Line("a", [cell], False) for cell in cells])
    lines = with_best_in_bold(table, name).lines
    assert [x.cells[0][start:stop] for x in lines for _, start, stop in x.bold] == expected
