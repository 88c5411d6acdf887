"""Options: their notation, types and bounds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdbench.estimators import FsdError, available, create, register
from fsdbench.estimators.basics.options import (
    build,
    format_options,
    options_of,
    parse_spec,
    split_specs,
)
from fsdbench.estimators.weights import Weights


@dataclass(frozen=True)
class Knobs(Weights):
    count: int | None = 1
    scale: float = 1.0
    flag: bool = False
    mode: Literal["a", "b"] = "a"


def test_lists_split_outside_brackets():
    assert split_specs("a[x=1,y=2], b ,c[z=3],") == ["a[x=1,y=2]", "b", "c[z=3]"]


@given(
    st.builds(
        Knobs,
        st.none() | st.integers(),
        st.floats(allow_nan=False, allow_infinity=False),
        st.booleans(),
        st.sampled_from("ab"),
    )
)
def test_options_survive_their_notation(knobs):
    name, written = parse_spec(f"knobs[{format_options(options_of(knobs))}]")
    assert build(name, Knobs, written) == knobs


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("bgln_d", {}, "Did you mean 'bgln-d'"),
        ("EWC", {}, "Did you mean 'ewc'"),
        ("bgln-s[sample=3]", {}, "Did you mean 'samples'"),
        ("weights", {"size": 3}, "There are none"),
        ("bgln-s[samples=many]", {}, "whole number, not 'many'"),
        ("bgln-s[samples=none]", {}, "whole number"),
        ("bgln-s", {"samples": 2.5}, "whole number"),
        ("bgln-s", {"samples": True}, "whole number"),
        ("coreset[size=0]", {}, "at least 1"),
        ("coreset[samples=x]", {}, "a whole number or none, not 'x'"),
        ("coreset[size=2.0]", {}, "whole number"),
        ("ntk[size]", {}, "no value"),
        ("ntk[size=1,size=2]", {}, "twice"),
        ("ntk[size=1]", {"size": 2}, "both"),
        ("ntk[size=1", {}, "Cannot read"),
    ],
)
def test_wrong_calls(spec, options, message):
    with pytest.raises(FsdError, match=message):
        create(spec, **options)


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("count", "None", None),
        ("count", np.int8(3), 3),
        ("scale", "3", 3.0),
        ("scale", np.float32(0.5), 0.5),
        ("flag", "TRUE", True),
    ],
)
def test_options_get_their_declared_types(key, given, expected):
    found = getattr(build("knobs", Knobs, {key: given}), key)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("key", "given", "wanted"),
    [
        ("scale", "nan", "a finite number"),
        ("scale", True, "a finite number"),
        ("flag", 1, "true or false"),
        ("flag", "yes", "true or false"),
        ("mode", "c", "'a' or 'b'"),
    ],
)
def test_options_are_not_guessed(key, given, wanted):
    with pytest.raises(FsdError, match=f"knobs option '{key}' must be {wanted}, not"):
        build("knobs", Knobs, {key: given})


def test_a_new_default_keeps_the_bound_of_the_base_class():
    @dataclass(frozen=True)
    class Smaller(available()["coreset"]):
        size: int = 5

    with pytest.raises(FsdError, match="'size' must be at least 1, not 0"):
        Smaller(size=0)


def test_options_must_be_dataclass_fields_of_plain_types():
    class Undecorated(Weights):
        rows: int = 3

    @dataclass(frozen=True)
    class Listed(Weights):
        rows: tuple[int, ...] = ()

    @dataclass(frozen=True)
    class Seeded(Weights):
        seed: int = 0

    for kind, message in ((Undecorated, "@dataclass"), (Listed, "must be a"), (Seeded, "clashes")):
        with pytest.raises(FsdError, match=message):
            register("x")(kind)
