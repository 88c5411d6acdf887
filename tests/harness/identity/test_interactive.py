"""The identity of a class that a notebook cell defines."""

import pytest

from fsdbench.estimators import FsdError
from fsdbench.harness.identity.code import Code

CELL = """
import functools, threading, torch
from dataclasses import dataclass
from fsdbench.estimators import Estimator

SCALE, TABLE, UNUSED = 2, torch.ones(3), 1

class Helper:
    def apply(self, x):
        return x + 1

def outer(shift):
    @functools.cache
    def inner(x):
        return [shift + value for value in (x, SCALE)] if x not in {"a", "b"} else inner(0)
    return inner

helper, shifted = Helper(), outer(5)

@dataclass(frozen=True)
class Mine(Estimator):
    "Words."
    rows: int = 7

    def summarize(self, anchor, data, context):
        "More words."
        return {"table": TABLE * self.twice}

    @property
    def twice(self):
        return 2 * self.rows

    @torch.no_grad()
    def estimate(self, state, anchor, model, context):
        return helper.apply(shifted(11))
"""


def key_of(cell):
    exec(cell, names := {"__name__": "__main__"})
    return Code.of(names["Mine"]).key


@pytest.mark.parametrize(
    ("old", "new"),
    [("", ""), ("ords.", "ording."), ("\nSCALE", "\n\n# A note.\nSCALE"), ("(3), 1", "(3), 9")],
)
def test_what_cannot_change_a_number_keeps_it(old, new):
    assert key_of(CELL.replace(old, new)) == key_of(CELL)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2,", "= 3,"),
        ("ones", "zeros"),
        ("x + 1", "x - 1"),
        ("outer(5)", "outer(6)"),
        ("= 7", "= 8"),
        ("2 * self", "3 * self"),
        ("(11)", "(12)"),
        ('"b"', '"c"'),
    ],
)
def test_whatever_the_code_reaches_changes_it(old, new):
    assert key_of(CELL.replace(old, new)) != key_of(CELL)


def test_a_value_that_no_job_could_get_is_named():
    with pytest.raises(FsdError, match="Mine uses a value that cannot be copied"):
        key_of(CELL.replace("torch.ones(3)", "threading.Lock()"))
