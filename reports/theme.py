"""One look for all figures. An estimator keeps its colour and marker everywhere."""

import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from fsdbench.reports.reductions import as_sentence, seeds_in
from fsdbench.reports.studies import Study

WIDTH = 7.0
"""Inches: the text width of a two-column paper."""


class Look(NamedTuple):
    color: str
    marker: str


# Colour-blind safe (Okabe and Ito's, and Tol's): a colour to a family, a marker to a member.
_LOOKS = {
    "exact": Look("#000000", "*"),
    "none": Look("#777777", "X"),
    "weights": Look("#999999", "s"),
    "ewc": Look("#E69F00", "s"),
    "kfac": Look("#E69F00", "D"),
    "ntk": Look("#CC79A7", "^"),
    "coreset": Look("#009E73", "o"),
    "mixture": Look("#332288", "o"),
    "laftr": Look("#56B4E9", "v"),
    "bgln-s": Look("#0072B2", "o"),
    "bgln-s-var": Look("#0072B2", "v"),
    "bgln-s-cw": Look("#0072B2", "D"),
    "bgln-s-coreset": Look("#0072B2", "P"),
    "bgln-d": Look("#D55E00", "o"),
    "bgln-d-var": Look("#D55E00", "v"),
    "bgln-d-cw": Look("#D55E00", "D"),
    "pbrf": Look("#000000", "*"),
    "cg": Look("#009E73", "s"),
    "loss": Look("#882255", "P"),
    "random": Look("#999999", "."),
    "finetune": Look("#777777", "X"),
    "joint": Look("#000000", "P"),
    "online-ewc": Look("#E69F00", "o"),
    "si": Look("#E69F00", "v"),
    "osla": Look("#E69F00", "^"),
    "vcl": Look("#661100", "s"),
    "vcl-coreset": Look("#661100", "P"),
    "frcl": Look("#EE3377", "v"),
    "fromp": Look("#EE3377", "s"),
    "var-gp": Look("#EE3377", "D"),
    "s-fsvi": Look("#EE3377", "o"),
}
_PLUGIN_COLORS = ("#44AA99", "#882255", "#117733", "#999933", "#AA4499")
_PLUGIN_MARKERS = "hp<>d"


def look(estimator: str) -> Look:
    color, marker = divmod(zlib.crc32(estimator.encode()) % 25, 5)
    return _LOOKS.get(estimator, Look(_PLUGIN_COLORS[color], _PLUGIN_MARKERS[marker]))


def literal(name: str, most: int = 48) -> str:
    """A name for matplotlib, which would read `$…$` as a formula. A long one loses its middle."""
    if len(name) > most:
        name = f"{name[: most // 2]}…{name[1 - most // 2 :]}"
    return name.replace("$", r"\$")


def themed() -> AbstractContextManager[None]:
    """Our settings over matplotlib's defaults, so that a user's matplotlibrc changes nothing."""
    settings: dict[Any, Any] = {k: v for k, v in mpl.rcParamsDefault.items() if k != "backend"}
    settings |= sns.axes_style("ticks") | sns.plotting_context("paper", font_scale=0.8)
    settings |= {
        "font.sans-serif": ["DejaVu Sans"],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.linewidth": 0.6,
        "grid.color": "0.92",
        "figure.constrained_layout.use": True,
        "savefig.dpi": 200,
        "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    }
    for axis in ("xtick", "ytick"):
        settings |= {f"{axis}.major.size": 2.5, f"{axis}.major.width": 0.6}
        settings |= {f"{axis}.minor.size": 1.5, f"{axis}.minor.width": 0.4}
    return mpl.rc_context(settings)


def stamp(figure: Figure, study: Study, table: pd.DataFrame) -> None:
    """Say on the figure which data, profile and seeds it shows, and with what reductions."""
    stamp_as(figure, study.title, table, [study])


def stamp_as(figure: Figure, title: str, table: pd.DataFrame, studies: Iterable[Study]) -> None:
    less = as_sentence(phrase for study in studies for phrase in study.reductions)
    lines = [literal(line, most=130) for line in (f"{title}, {seeds_in([table])}", less)]
    figure.suptitle("\n".join(lines).strip(), x=0.995, ha="right", fontsize=6.5, color="0.35")
