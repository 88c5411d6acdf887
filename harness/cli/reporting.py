"""The commands `report` and `figure`."""

import io
import re
from pathlib import Path
from typing import Annotated

import typer

from fsdbench.estimators import FsdError
from fsdbench.harness.cli.commands import heavy_imports
from fsdbench.harness.terminal import show

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
Shown = Annotated[
    str | None, typer.Option(help="The methods to draw, such as 'ntk,bgln-s'. Default: all.")
]
Names = Annotated[
    list[str] | None,
    typer.Option("--name", metavar="LABEL=NAME", help="What to call a method. Repeatable."),
]
Columns = Annotated[int, typer.Option(min=1, max=2, help="The width, in a paper's columns.")]
Stamp = Annotated[bool, typer.Option(help="Say on a figure which data and seeds it shows.")]

_FORMATS = ("pdf", "png", "svg")


def report(
    folder: Folder,
    estimators: Shown = None,
    name: Names = None,
    columns: Columns = 2,
    stamp: Stamp = True,
    svg: Annotated[bool, typer.Option("--svg", help="Write the figures as SVG too.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Print every chapter's main tables and notes.")
    ] = False,
) -> None:
    """Draw scores, figures and the page again from a result folder's tables."""
    with heavy_imports():
        from fsdbench.reports.build import build_report
        from fsdbench.reports.render.terminal import print_report
        from fsdbench.reports.render.theme import FigureStyle

    style = FigureStyle(_labels(estimators), _names(name), columns, stamp, svg)
    print_report(build_report(folder, style), everything)


def figure(
    which: Annotated[str, typer.Argument(metavar="FIGURE", help="Such as figure-3a.")],
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .pdf, .svg or .png file.")],
    estimators: Shown = None,
    name: Names = None,
    columns: Columns = 2,
    stamp: Stamp = True,
    dataset: Annotated[str | None, typer.Option(help="Default: the page's first.")] = None,
    profile: Annotated[str | None, typer.Option(help="Default: the page's first.")] = None,
    distance: Annotated[str | None, typer.Option(help="Default: the page's first.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite FILE.")] = False,
) -> None:
    """Draw one figure for a paper. The result folder stays as it is."""
    with heavy_imports():
        from fsdbench.estimators.basics.files import replacing
        from fsdbench.reports import open_results

    if (kind := out.suffix.lower()[1:]) not in _FORMATS:
        raise FsdError(f"--out names a file that ends in .pdf, .svg or .png; got {out}.")
    if out.exists() and not replace:
        raise FsdError(f"{out} exists. Choose another --out, or add --replace.")
    drawn = open_results(folder).figure(
        which,
        estimators=_labels(estimators),
        names=_names(name),
        columns=columns,
        stamp=stamp,
        dataset=dataset,
        profile=profile,
        distance=distance,
    )
    drawn.savefig(content := io.BytesIO(), format=kind)
    with replacing(out) as scratch:
        scratch.write_bytes(content.getvalue())
    show(f"Figure: {out.resolve()}")


def _labels(text: str | None) -> list[str] | None:
    from fsdbench.estimators.basics.options import split_specs

    return None if text is None else split_specs(text)


def _names(given: list[str] | None) -> dict[str, str]:
    """Both sides may have an equals sign, the label only within its brackets."""
    names = {}
    for text in given or ():
        if (found := re.fullmatch(r"((?:[^=\[]|\[[^\]]*\])+)=(.+)", text)) is None:
            raise FsdError(f"--name takes LABEL=NAME, such as 'ntk=NTK'; got {text!r}.")
        names[found[1].strip()] = found[2].strip()
    return names
