"""Estimates against the true FSD, as figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fsdbench.reports.core.statistics import factor_and_ratio
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import FIGURE_3A
from fsdbench.reports.render import text
from fsdbench.reports.render.methods import look, overlaid_looks, ranked_by
from fsdbench.reports.render.scales import ratio_scale
from fsdbench.reports.render.theme import (
    against_truth,
    current_style,
    display_name,
    log_limits,
    method_panels,
    new_figure,
    stamp,
    title_panel,
)

_LINEAR_WITHIN = 0.08
"""The axis of ratios is linear in log(estimate ÷ truth) up to here, and compresses the rest."""


def figure_3a(study: Study) -> Figure:
    """Estimated against true FSD, a panel per method, on common axes."""
    table, methods = study.tables["fidelity"], list(_methods(study))
    figure, panels = method_panels(len(methods), "True FSD", "Estimated FSD")
    for axes, (method, pairs, left_out) in zip(panels, methods, strict=True):
        against_truth(axes, table, "true_fsd", y_ticks=5)
        style = look(method["estimator"], method["name"])._asdict()
        axes.scatter(pairs["true_fsd"], pairs["estimate"], 7, alpha=0.6, lw=0, **style)
        remark = f"factor {text.factor(method['factor'])}\n{left_out}"
        title_panel(axes, method["name"], remark.strip())
    stamp(figure, study, table)
    return figure


def ratio_figure(study: Study) -> Figure:
    """Estimate ÷ truth for every pair, in a row per method. The colour is the pair's true FSD."""
    table, methods = study.tables["fidelity"], list(_methods(study))
    is_narrow = current_style().is_narrow
    figure = new_figure((1.7 if is_narrow else 1.3) + 0.2 * len(methods))
    axes = figure.subplots()
    shades, reach = LogNorm(*log_limits(table["true_fsd"])), [1 / 1.1]
    for row, (_, pairs, _) in enumerate(methods):
        ratios, truths = pairs["estimate"] / pairs["true_fsd"], pairs["true_fsd"]
        heights = row + 0.6 * (0.5 - truths.rank(pct=True))
        dots = axes.scatter(ratios, heights, 5, c=truths, norm=shades, cmap="viridis", lw=0)
        axes.plot(ratios.median(), row, "|", ms=11, mew=1.2, color="#D55E00")
        reach += list(ratios)
    label = "Estimate ÷ truth; a bar is the median\n(log scale, stretched near 1)"
    ratio_scale(axes.xaxis, label, reach, _LINEAR_WITHIN * (3 if is_narrow else 1))
    names = [f"{display_name(m['name'], 28)}\n{left_out}".strip() for m, _, left_out in methods]
    axes.set_yticks(range(len(methods)), names)
    axes.set(ylim=(len(methods) - 0.4, -0.6), axisbelow=True)
    axes.axvline(1, color="0.25", lw=0.6, zorder=0.9)
    axes.grid(axis="x")
    side = "top" if is_narrow else "right"
    figure.colorbar(dots, label="True FSD", aspect=30, pad=0.02, location=side).minorticks_off()
    stamp(figure, study, table)
    return figure


def one_panel_figure(study: Study) -> Figure | None:
    """As the paper draws it: its methods together, or those that the user chose."""
    methods = list(_methods(study))
    if current_style().estimators is None:
        methods = [each for each in methods if each[0]["name"] in FIGURE_3A]
        if len(methods) < len(FIGURE_3A):
            return None
    figure = new_figure(3.3 if current_style().is_narrow else 4, 4.6)
    axes, table = figure.subplots(), study.tables["fidelity"]
    table = table[table["name"].isin([method["name"] for method, _, _ in methods])]
    against_truth(axes, table, "true_fsd", y_ticks=5)
    handles, names = [axes.lines[0]], ["estimate = truth"]
    looks = overlaid_looks(table.drop_duplicates("name"))
    for method, pairs, left_out in methods:
        handles += axes.plot(pairs["true_fsd"], pairs["estimate"], **looks[method["name"]])
        handles[-1].set(ls="", ms=3, mew=0, alpha=0.7)
        names.append(", ".join(filter(None, [display_name(method["name"], 32), left_out])))
    axes.legend(handles, names, frameon=False, loc="upper left")
    axes.set(xlabel="True FSD", ylabel="Estimated FSD")
    stamp(figure, study, table)
    return figure


def _factors(table: pd.DataFrame) -> pd.DataFrame:
    """Each method's factor as in its scores, without the seconds that their intervals take."""
    fits = table.reindex(columns=["estimator", "name", "seed", "fit"]).fillna({"fit": 0})
    groups = fits.groupby(list(fits)).indices
    pairs = table[["true_fsd", "estimate"]].to_numpy(float).T[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = {key: factor_and_ratio(*pairs[..., rows])[0][0] for key, rows in groups.items()}
    by_seed = (
        pd.Series(factors, name="factor").rename_axis(list(fits)).groupby(list(fits)[:3]).mean()
    )
    return by_seed.groupby(["estimator", "name"]).mean().reset_index()


def _methods(study: Study) -> Iterator[tuple[pd.Series, pd.DataFrame, str]]:
    """Best first: scores, the pairs that a logarithmic axis can show, and words for the rest."""
    table = study.tables["fidelity"]
    for _, method in ranked_by(_factors(table), "factor").iterrows():
        pairs = table[table["name"] == method["name"]]
        shown = pairs[(pairs["estimate"] > 0) & (pairs["true_fsd"] > 0)]
        left_out = len(pairs) - len(shown)
        yield method, shown, f"{left_out} not positive" if left_out else ""
