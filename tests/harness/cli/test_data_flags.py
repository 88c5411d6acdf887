import dataclasses
import inspect

import pytest
import typer
from typer.testing import CliRunner

from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.estimators import FsdError
from fsdbench.harness.cli.data_flags import with_reading_flags


def options_from(flags):
    app, seen = typer.Typer(), []

    @app.command()
    @with_reading_flags
    def command(*, reading):
        seen.append(reading)

    CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    return seen[0]


def test_every_option_has_a_flag():
    flags = inspect.signature(with_reading_flags(lambda *, reading: None)).parameters
    assert list(flags) == [field.name for field in dataclasses.fields(ReadOptions)]


def test_flags_become_options():
    assert options_from("") == ReadOptions()
    given = options_from("--no-header --drop a --drop b,c --skip-rows 2 --shape 1x2x3 --std .5,2")
    assert given == ReadOptions(
        header=False, drop=("a", "b,c"), skip_rows=2, shape=(1, 2, 3), std=(0.5, 2)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--crop 1.5", "--crop takes whole numbers"), ("--skip-rows -1", "cannot be negative")],
)
def test_a_wrong_value_is_named(flags, message):
    with pytest.raises(FsdError, match=message):
        options_from(flags)
