"""One look for all figures. An estimator keeps its colour and marker everywhere."""

import io
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.captions import reduced, seeds_in
from fsdbench.reports.render.style import STYLE, FigureStyle, current_style

_SAVING: dict[Any, Any] = {
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "ps.fonttype": 42,
    "savefig.dpi": 200,
    "svg.hashsalt": "fsdbench",  # Otherwise the same figure gets new ids each time.
}


class PaperFigure(Figure):
    """Is saved with our settings wherever it goes, and shows in a notebook without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with mpl.rc_context(_SAVING):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=130)
        return png.getvalue()


def new_figure(height: float, width: float = float("inf")) -> Figure:
    """In inches, and no wider than the chosen columns."""
    return PaperFigure((min(width, current_style().width), height))


class Look(NamedTuple):
    color: str
    marker: str


# Colour-blind safe (Okabe and Ito's, and Tol's): a colour to a family, a marker to a member.
_FAMILIES = {
    "#000000": {"exact": "*", "pbrf": "*", "joint": "P"},
    "#777777": {"none": "X", "finetune": "X"},
    "#999999": {"weights": "s", "random": ".", "new-inputs": "^", "lwf": "v"},
    "#E69F00": {
        "ewc": "s",
        "kfac": "D",
        "ekfac": "P",
        "layerwise": "X",
        "online-ewc": "o",
        "si": "v",
        "osla": "^",
    },
    "#CC79A7": {"ntk": "^"},
    "#009E73": {"coreset": "o", "cg": "s", "replay": "v", "der": "D"},
    "#332288": {
        "mixture": "o",
        "synthetic": "D",
        "self-sample": "s",
        "ngram": "v",
        "balanced": "P",
    },
    "#56B4E9": {"laftr": "v"},
    "#0072B2": {"bgln-s": "o", "bgln-s-var": "v", "bgln-s-cw": "D", "bgln-s-coreset": "P"},
    "#D55E00": {"bgln-d": "o", "bgln-d-var": "v", "bgln-d-cw": "D"},
    "#882255": {"loss": "P"},
    "#661100": {"vcl": "s", "vcl-coreset": "P"},
    "#EE3377": {"frcl": "v", "fromp": "s", "var-gp": "D", "s-fsvi": "o"},
}
_LOOKS = {
    name: Look(c, marker) for c, family in _FAMILIES.items() for name, marker in family.items()
}
_PLUGIN_COLORS = ("#44AA99", "#882255", "#117733", "#999933", "#AA4499")
_PLUGIN_MARKERS = "hp<>d"


def look(estimator: str) -> Look:
    color, marker = divmod(zlib.crc32(estimator.encode()) % 25, 5)
    return _LOOKS.get(estimator, Look(_PLUGIN_COLORS[color], _PLUGIN_MARKERS[marker]))


def literal(name: str, width: int = 48) -> str:
    """A name for matplotlib, which would read `$…$` as a formula. A long one loses its middle."""
    if len(name) > width:
        name = f"{name[: width // 2]}…{name[1 - width // 2 :]}"
    return name.replace("$", r"\$")


def display_name(name: str, width: int = 48) -> str:
    """What the user calls a method, whole; or else its label, which may be shortened."""
    given = current_style().names.get(name)
    return literal(name, width) if given is None else literal(given, len(given))


@contextmanager
def themed(style: FigureStyle | None = None) -> Iterator[None]:
    """Our settings over matplotlib's defaults, so that a user's matplotlibrc changes nothing."""
    import seaborn as sns  # It is slow to import, and workers import sections only to score.

    settings: dict[Any, Any] = {k: v for k, v in mpl.rcParamsDefault.items() if k != "backend"}
    settings |= sns.axes_style("ticks") | sns.plotting_context("paper", font_scale=0.8)
    settings |= {
        "font.sans-serif": ["DejaVu Sans"],
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.linewidth": 0.6,
        "grid.color": "0.92",
        "figure.constrained_layout.use": True,
    }
    for axis in ("xtick", "ytick"):
        settings |= {f"{axis}.major.size": 2.5, f"{axis}.major.width": 0.6}
        settings |= {f"{axis}.minor.size": 1.5, f"{axis}.minor.width": 0.4}
    token = STYLE.set(style or FigureStyle())
    try:
        with mpl.rc_context(settings | _SAVING):
            yield
    finally:
        STYLE.reset(token)


def stamp(figure: Figure, study: Study, table: pd.DataFrame) -> None:
    """Say on the figure which data, profile and seeds it shows, and with what reductions."""
    stamp_as(figure, study.title, table, [study])


def stamp_as(figure: Figure, title: str, table: pd.DataFrame, studies: Iterable[Study]) -> None:
    lines = [literal(line, 130) for line in (f"{title}, {seeds_in([table])}", reduced(studies))]
    if current_style().stamp:
        words = "\n".join(wrapped(figure, line) for line in lines).strip()
        figure.suptitle(words, x=0.995, ha="right", fontsize=6.5, color="0.35")


def wrapped(figure: Figure, line: str) -> str:
    """Small print, in lines that fit the figure."""
    return textwrap.fill(line, round(19 * figure.get_figwidth()), break_on_hyphens=False)
