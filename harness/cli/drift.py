"""The `fsdbench drift` command. Heavy modules are imported once it runs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fsdbench.estimators import FsdError
from fsdbench.harness.cli.data_flags import MaxLength, TrustRemoteCode, with_reading_flags
from fsdbench.harness.cli.output import parse_key, printing_to_stderr, say
from fsdbench.reports.render.text import printable

if TYPE_CHECKING:
    from fsdbench.datasets.readers.reading import ReadOptions

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHOWN_CHARACTERS = 100


@with_reading_flags
def drift(
    anchor: Annotated[
        str, typer.Argument(help="A save_pretrained folder, an adapter, or a hub or timm name.")
    ],
    other: Annotated[str, typer.Argument(metavar="MODEL", help="The model that has moved.")],
    data: Annotated[
        Path, typer.Option(metavar="FILE", help="Text, token ids, or any data that measure takes.")
    ],
    model: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FACTORY", help="The code, if the two are plain checkpoints."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    distance: Annotated[
        str | None, typer.Option(help="Default: kl for the logits of a text model, else euclidean.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="For a distance of logits.")] = 1.0,
    per: Annotated[
        str | None, typer.Option(help="example or position. Default: position for text.")
    ] = None,
    layer: Annotated[str | None, typer.Option(help="Compare this submodule's output.")] = None,
    class_axis: Annotated[int | None, typer.Option(help="Default: the last.")] = None,
    output_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Picks from a dict or tuple output.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="The most rows in a pass.")] = None,
    max_length: MaxLength = None,
    worst: Annotated[int, typer.Option(min=0, help="How many of the worst inputs to show.")] = 5,
    dtype: Annotated[
        str | None, typer.Option(help="Such as float32, for both. Default: each as it was saved.")
    ] = None,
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
    import torch

    from fsdbench.harness.measure.drifts import Comparison
    from fsdbench.harness.measure.examples import Source
    from fsdbench.harness.measure.pairs import Pairs
    from fsdbench.harness.models.factories import ModelFactory
    from fsdbench.harness.models.pretrained import load_pretrained
    from fsdbench.harness.planning.selection import parse_device

    if dtype not in (None, *_DTYPES):
        raise FsdError.unknown("dtype", dtype, _DTYPES)
    device = parse_device(device)
    with printing_to_stderr():
        if model is None:
            networks = [load_pretrained(name, trust_remote_code) for name in (anchor, other)]
        else:
            factory = ModelFactory.parse(model)
            pairs = Pairs(
                factory, anchor, [other], device=device, float64=False, key=key, unpickle=unpickle
            )
            networks = [pairs.anchor, pairs.other(other)]
            for note in pairs.notes:
                say(note)
        first, second = (n.to(device, getattr(torch, dtype) if dtype else None) for n in networks)
        options: dict[str, Any] = {
            "distance": distance,
            "temperature": temperature,
            "per": per,
            "layer": layer,
        }
        options |= {"class_axis": class_axis, "batch_size": batch_size}
        options |= {"output_key": parse_key(output_key)}
        source = Source(data, reading, max_length=max_length, trust_remote_code=trust_remote_code)
        examples = source.read(first, [] if model else [anchor, other])
        for note in examples.notes:
            say(note)
        found = Comparison((anchor, other), (first, second), examples, options, worst).run()
    print(json.dumps(found, indent=1) if as_json else "\n".join(map(printable, _lines(found))))


def _lines(found: dict[str, Any]) -> list[str]:
    error = "" if found["standard_error"] is None else f" ± {found['standard_error']:.2g}"
    quantiles = ", ".join(f"{float(q):.0%}: {value:.4g}" for q, value in found["quantiles"].items())
    lines = [
        f"{found['distance']} per {found['per']}, over {found['examples']:,} examples and "
        f"{found['positions']:,} positions",
        f"Mean              {found['mean']:.4g}{error}",
        f"Quantiles         {quantiles}",
        f"Same top class    {found['agreement']:.2%}",
    ]
    if found["perplexity_ratio"] is not None:
        lines.append(f"Perplexity ratio  {found['perplexity_ratio']:.4g}")
    lines += ["", "The inputs that moved most, counting from 0:"] * bool(found["worst"])
    for one in found["worst"]:
        text = " ".join(one.get("text", "").split())
        text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        lines.append(f"{one['example']:>8}  {one['distance']:<10.4g}  {text}".rstrip())
    return lines
