"""One class of options gives the flags of a command, and the keywords of its function."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from fsdbench.datasets.readers.interface import ReadOptions
from fsdbench.estimators import FsdError
from fsdbench.harness.cli.commands import with_flags
from fsdbench.harness.options import DriftOptions, FileOptions, RunOptions


def options_from(flags, kind=FileOptions):
    app, seen = typer.Typer(), []
    app.command()(with_flags(kind)(seen.append))
    done = CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return seen[0]


def test_every_option_of_the_readers_has_a_flag():
    ours, theirs = ([f.name for f in dataclasses.fields(k)] for k in (FileOptions, ReadOptions))
    assert ours == theirs
    assert options_from("").reading == ReadOptions()


def test_flags_become_options():
    given = options_from("--no-header --drop a --drop b,c --skip-rows 2 --shape 1x2x3 --std .5,2")
    assert given.reading == ReadOptions(
        header=False, drop=("a", "b,c"), skip_rows=2, shape=(1, 2, 3), std=(0.5, 2)
    )


def test_flags_and_keywords_give_the_same_options():
    flags = "cost --seeds 3,1,3 --estimators ntk[size=5,reuse=1],ewc --data a.csv --target 2"
    keywords = {"seeds": np.array([3, 1]), "estimators": ["ntk[size=5,reuse=1]", "ewc"]}
    keywords |= {"data": "a.csv", "target": 2, "model": Path("base"), "mean": 0.5}
    found = options_from(f"{flags} --model base --mean 0.5 --device cpu:0", RunOptions)
    assert found == RunOptions(experiments="cost", **keywords)
    assert (found.seeds, found.data, found.device) == ((1, 3), Path("a.csv"), "cpu")
    assert options_from("", RunOptions).given == set()


@pytest.mark.parametrize(("text", "key"), [("logits", "logits"), ("1", 1), ("-1", -1)])
def test_an_output_key_is_a_name_or_a_position(text, key):
    found = options_from(f"old new --data a --output-key={text}", DriftOptions)
    assert (found.anchor, found.others, found.output_key) == ("old", ("new",), key)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--crop 1.5", "--crop takes whole numbers"), ("--skip-rows -1", "cannot be negative")],
)
def test_a_wrong_value_is_named(flags, message):
    with pytest.raises(FsdError, match=message):
        _ = options_from(flags).reading
