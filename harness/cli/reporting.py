"""The commands `report`, `figure` and `table`."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.basics.options import split_specs
from fsdbench.harness.cli.commands import heavy_imports
from fsdbench.harness.terminal import show, warn

Format = TypeVar("Format", bound=str)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
Shown = Annotated[
    str | None, typer.Option(help="The methods to show, such as 'ntk,bgln-s'. Default: all.")
]
Names = Annotated[
    list[str] | None,
    typer.Option("--name", metavar="LABEL=NAME", help="What to call a method. Repeatable."),
]
Colors = Annotated[
    list[str] | None,
    typer.Option("--color", metavar="LABEL=COLOR", help="A method's colour. Repeatable."),
]
First = Annotated[str | None, typer.Option(help="Default: the page's first.")]
Replace = Annotated[bool, typer.Option("--replace", help="Overwrite FILE.")]
Columns = Annotated[int, typer.Option(min=1, max=2, help="The width, in a paper's columns.")]
Stamp = Annotated[bool, typer.Option(help="Say on a figure which data and seeds it shows.")]


def report(
    folder: Folder,
    estimators: Shown = None,
    name: Names = None,
    color: Colors = None,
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

    style = FigureStyle(_labels(estimators), _names(name), columns, stamp, svg, _colors(color))
    print_report(build_report(folder, style), everything)


def figure(
    which: Annotated[str, typer.Argument(metavar="FIGURE", help="Such as figure-3a.")],
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .pdf, .svg or .png file.")],
    estimators: Shown = None,
    name: Names = None,
    color: Colors = None,
    panel: Annotated[
        str | None, typer.Option(help="One panel of frontier, such as factor-bytes.")
    ] = None,
    columns: Columns = 2,
    stamp: Stamp = True,
    dataset: First = None,
    profile: First = None,
    distance: First = None,
    replace: Replace = False,
) -> None:
    """Draw one figure for a paper. The result folder stays as it is."""
    kind = _format_of(out, replace, {".pdf": "pdf", ".svg": "svg", ".png": "png"})
    # Matplotlib imports much of itself only as it draws and saves.
    with heavy_imports(), warnings.catch_warnings(record=True) as cautions:
        from fsdbench.reports import open_results

        drawn = open_results(folder).figure(
            which,
            estimators=_labels(estimators),
            names=_names(name),
            colors=_colors(color),
            panel=panel,
            columns=columns,
            stamp=stamp,
            dataset=dataset,
            profile=profile,
            distance=distance,
        )
        drawn.savefig(content := io.BytesIO(), format=kind)
    warn(*(str(caution.message) for caution in cautions))
    _write(out, content.getvalue(), "Figure")


def table(
    which: Annotated[str, typer.Argument(metavar="TABLE", help="Such as fidelity or table-1.")],
    folder: Folder,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new .tex or .md file. Default: print the LaTeX."),
    ] = None,
    estimators: Shown = None,
    name: Names = None,
    columns: Annotated[
        str | None, typer.Option(help="The columns to show, such as 'factor,band-spearman'.")
    ] = None,
    bold: Annotated[bool, typer.Option("--bold", help="Mark each score's best value.")] = False,
    bare: Annotated[bool, typer.Option("--bare", help="Just the tabular.")] = False,
    dataset: First = None,
    profile: First = None,
    distance: First = None,
    replace: Replace = False,
) -> None:
    """Write one table for a paper. The result folder stays as it is."""
    formats: dict[str, Literal["latex", "markdown"]] = {".tex": "latex", ".md": "markdown"}
    kind = "latex" if out is None else _format_of(out, replace, formats)
    with heavy_imports():
        from fsdbench.reports import open_results

        results = open_results(folder)
    text = results.export(
        which,
        kind,
        estimators=_labels(estimators),
        names=_names(name),
        columns=None if columns is None else columns.split(","),
        bold=bold,
        bare=bare,
        dataset=dataset,
        profile=profile,
        distance=distance,
    )
    if out is None:
        print(text, end="")
    else:
        _write(out, text.encode(), "Table")


def _format_of(out: Path, replace: bool, formats: Mapping[str, Format]) -> Format:
    """By the file's suffix. A file that must not be written is refused before any work."""
    if out.suffix.lower() not in formats:
        raise FsdError(f"--out names a file that ends in {' or '.join(formats)}; got {out}.")
    if out.exists() and not replace:
        raise FsdError(f"{out} exists. Choose another --out, or add --replace.")
    return formats[out.suffix.lower()]


def _write(out: Path, content: bytes, kind: str) -> None:
    with replacing(out) as scratch:
        scratch.write_bytes(content)
    show(f"{kind}: {out.resolve()}")


def _labels(text: str | None) -> list[str] | None:
    return None if text is None else split_specs(text)


def _names(given: list[str] | None) -> dict[str, str]:
    return _by_label(given, "--name takes LABEL=NAME, such as 'ntk=NTK'")


def _colors(given: list[str] | None) -> dict[str, str]:
    return _by_label(given, "--color takes LABEL=COLOR, such as 'ntk=crimson'")


def _by_label(given: list[str] | None, usage: str) -> dict[str, str]:
    """Both sides may have an equals sign, the label only within its brackets."""
    values = {}
    for text in given or ():
        if (found := re.fullmatch(r"((?:[^=\[]|\[[^\]]*\])+)=(.+)", text)) is None:
            raise FsdError(f"{usage}; got {text!r}.")
        values[found[1].strip()] = found[2].strip()
    return values
