"""The `fsdbench measure` command. Heavy modules are imported once it runs."""

import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import require_writable
from fsdbench.harness.cli.data_flags import (
    ClassAxis,
    DistanceName,
    MaskKey,
    MaxLength,
    Per,
    Precision,
    TrustRemoteCode,
    with_reading_flags,
)
from fsdbench.harness.cli.output import naming_flags, parse_key, printing_to_stderr, say

if TYPE_CHECKING:
    from fsdbench.datasets.readers.reading import ReadOptions


@with_reading_flags
def measure(
    anchor: Annotated[
        str, typer.Option(metavar="CKPT", help="The weights or pretrained model to measure from.")
    ],
    other: Annotated[
        list[str], typer.Option(metavar="CKPT...", help="The weights to measure to. Repeatable.")
    ],
    data: Annotated[
        Path, typer.Option(metavar="FILE", help="Arrays, a table, an image folder or text.")
    ],
    # An option takes one value, so the rest of `--other a b c` arrives as arguments.
    more: Annotated[list[str] | None, typer.Argument(metavar="CKPT", hidden=True)] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FACTORY", help="The code. Pretrained models need none."),
    ] = None,
    estimators: Annotated[
        str | None,
        typer.Option(
            help="Such as 'bgln-s[samples=64],ntk'. Default: those that take a minute or less."
        ),
    ] = None,
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Registers estimators or distances. Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder for tables and Figure 3a.")
    ] = None,
    distance: DistanceName = None,
    per: Per = None,
    class_axis: ClassAxis = None,
    mask_key: MaskKey = None,
    layer: Annotated[str | None, typer.Option(help="Compare this submodule's output.")] = None,
    temperature: Annotated[float, typer.Option(help="For a distance of logits.")] = 1.0,
    output_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Picks from a dict or tuple output: a name or position."),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="Draws, for estimators that sample. Default: 4000; 64 of text."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For coresets and draws.")] = 0,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Precision = None,
    float64: Annotated[bool, typer.Option("--float64", help="Short for --dtype float64.")] = False,
    key: Annotated[
        str | None, typer.Option(help="Where the weights are in each checkpoint. Or CKPT:KEY.")
    ] = None,
    unpickle: Annotated[
        bool, typer.Option("--unpickle", help="Let checkpoints run code. For trusted files only.")
    ] = False,
    split: Annotated[str, typer.Option(help="train or test, where the data has both.")] = "train",
    max_length: MaxLength = None,
    trust_remote_code: TrustRemoteCode = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Compare the estimators with the true FSD between your checkpoints."""
    from fsdbench.harness.measure.comparison import Comparison
    from fsdbench.harness.measure.estimates import Request, run_measurement
    from fsdbench.harness.models.data_files import DataFile
    from fsdbench.harness.models.factories import ModelFactory
    from fsdbench.harness.planning import selection
    from fsdbench.reports import measurements

    if split not in ("train", "test"):
        raise FsdError.unknown("split", split, ["train", "test"])
    if float64 and dtype not in (None, "float64"):
        raise FsdError("Give --float64 or --dtype, not both.")
    if out is not None:
        require_writable(out / measurements.FILES[0])
        inputs = [Path(name).expanduser() for name in (data, reading.labels) if name]
        measurements.check_folder(out, inputs)
    options: dict[str, Any] = {"distance": distance, "temperature": temperature, "per": per}
    options |= {"layer": layer, "class_axis": class_axis, "output_key": parse_key(output_key)}
    with printing_to_stderr() as show, naming_flags():
        plugins = selection.load_plugins(plugin or ())
        for message in (*plugins.warnings, *plugins.failures):
            say(message)
        methods = selection.choose_methods(estimators, plugins)
        asked = Comparison(
            anchor,
            _expand([*other, *(more or ())]),
            DataFile(data, reading, split, max_length, mask_key),
            options,
            device=selection.parse_device(device),
            factory=None if model is None else ModelFactory.parse(model),
            dtype="float64" if float64 else dtype,
            key=key,
            unpickle=unpickle,
            trust_remote_code=trust_remote_code,
        )
        request = Request(asked, methods, estimators is not None, samples, seed)
        result = run_measurement(request, say, say if as_json else show)
    if as_json:
        print(measurements.as_json(result))
    else:
        measurements.print_closing(result)
    if out is not None:
        written = measurements.write_folder(result, out)
        say(f"Wrote {', '.join(path.name for path in written.paths.values())} to {out}.")
        for note in written.notes:
            say(note)
    elif result.is_scored:
        say("Pass --out DIR for Figure 3a and the tables as CSV.")
    if plugins.failures or any(row.status == "failed" for row in result.rows):
        raise typer.Exit(1)


def _expand(names: list[str]) -> list[str]:
    """Each name once. Patterns are expanded here for shells that leave them."""
    expanded = []
    for name in names:
        # pathlib's `glob` takes no absolute pattern.
        matches = [] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
        expanded += matches or [name]
    return list(dict.fromkeys(expanded))
