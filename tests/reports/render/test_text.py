"""Numbers as text."""

import pytest

from fsdbench.reports.render import text


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (text.significant, 0.09996, "0.100"),
        (text.significant, 12345, "12300"),
        (text.significant, 2e-7, "2.00e-07"),
        (text.nbytes, 0, "0 B"),
        (text.nbytes, 999_600, "1.00 MB"),
        (text.seconds, 0.9996, "1.0 s"),
        (text.seconds, 0.00123, "1.2 ms"),
        (text.factor, 1.0152, "1.015"),
        (text.factor, float("nan"), "–"),
    ],
)
def test_numbers(show, value, expected):
    assert show(value) == expected
