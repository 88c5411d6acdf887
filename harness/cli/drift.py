"""The `fsdbench drift` command. Heavy modules are imported once it runs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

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
from fsdbench.reports.render.text import printable

if TYPE_CHECKING:
    from fsdbench.datasets.readers.reading import ReadOptions

_SHOWN_CHARACTERS = 100


@with_reading_flags
def drift(
    anchor: Annotated[
        str, typer.Argument(help="A save_pretrained folder, an adapter, or a hub or timm name.")
    ],
    other: Annotated[str, typer.Argument(metavar="MODEL", help="The model that has moved.")],
    data: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="Text, chats, token ids, or any data that measure takes."
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FACTORY", help="The code, if the two are plain checkpoints."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    distance: DistanceName = None,
    temperature: Annotated[float, typer.Option(help="For a distance of logits.")] = 1.0,
    per: Per = None,
    layer: Annotated[str | None, typer.Option(help="Compare this submodule's output.")] = None,
    class_axis: ClassAxis = None,
    mask_key: MaskKey = None,
    output_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Picks from a dict or tuple output.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows in a pass.")] = None,
    max_length: MaxLength = None,
    worst: Annotated[int, typer.Option(min=0, help="How many of the worst inputs to show.")] = 5,
    dtype: Precision = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    key: Annotated[str | None, typer.Option(help="Where the weights are in a checkpoint.")] = None,
    unpickle: Annotated[
        bool, typer.Option("--unpickle", help="Let checkpoints run code. For trusted files only.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
    *,
    reading: "ReadOptions",
) -> None:
    """Show how far a model's outputs have moved from another's."""
    from fsdbench.harness.measure.comparison import Comparison
    from fsdbench.harness.measure.drifts import drift_figures
    from fsdbench.harness.models.data_files import DataFile
    from fsdbench.harness.models.factories import ModelFactory
    from fsdbench.harness.planning.selection import parse_device

    options: dict[str, Any] = {"distance": distance, "temperature": temperature, "per": per}
    options |= {"layer": layer, "class_axis": class_axis, "batch_size": batch_size}
    with printing_to_stderr(), naming_flags():
        asked = Comparison(
            anchor,
            [other],
            DataFile(data, reading, max_length=max_length, mask_key=mask_key),
            options | {"output_key": parse_key(output_key)},
            device=parse_device(device),
            factory=None if model is None else ModelFactory.parse(model),
            dtype=dtype,
            key=key,
            unpickle=unpickle,
            trust_remote_code=trust_remote_code,
        )
        found = drift_figures(asked, worst, say)
    print(json.dumps(found, indent=1) if as_json else "\n".join(map(printable, _lines(found))))


def _lines(found: dict[str, Any]) -> list[str]:
    error = "" if found["standard_error"] is None else f" ± {found['standard_error']:.2g}"
    quantiles = ", ".join(f"{float(q):.0%}: {value:.4g}" for q, value in found["quantiles"].items())
    lines = [
        f"{found['distance']} per {found['per']}, over {found['examples']:,} examples and "
        f"{found['positions']:,} positions, in {found['dtype']}",
        f"Mean              {found['mean']:.4g}{error}",
        f"Quantiles         {quantiles}",
    ]
    if found["agreement"] is not None:
        title = "Same top class" if found["agreement_of"] == "top class" else "Same neighbour"
        lines.append(f"{title:<18}{found['agreement']:.2%}")
    if found["perplexity_ratio"] is not None:
        lines.append(f"Perplexity ratio  {found['perplexity_ratio']:.4g}")
    if found["worst"]:
        lines += ["", "The inputs that moved most, counting from 0:"]
    for one in found["worst"]:
        text = " ".join(one.get("text", "").split())
        text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        lines.append(f"{one['example']:>8}  {one['distance']:<10.4g}  {text}".rstrip())
    return lines
