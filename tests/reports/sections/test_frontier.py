"""The frontier's figure, and its first panel from `fidelity` alone."""

import folders
import numpy as np
import pandas as pd
import pytest
from digits import ROOT

from fsdbench.estimators import FsdError
from fsdbench.reports import open_results
from fsdbench.reports.sections.frontier import line_names


@pytest.fixture(scope="module")
def published():
    return open_results(ROOT / "docs/results")


def sized(estimator, options, factor, nbytes, seed=1, source="a"):
    label = f"{estimator}[{options}]" if options else estimator
    piece = folders.fidelity(
        label, factor, estimator=estimator, options=options, seed=seed, source=source
    )
    for row in piece.rows:
        row["nbytes"] = nbytes
    return piece


def bars_of(axes):
    return sorted(
        (x, low, high) for c in axes.collections[:-1] for (x, low), (_, high) in c.get_segments()
    )


@pytest.mark.parametrize("dataset", ["permuted-mnist", "text-small"])
def test_in_one_column_every_axis_has_ticks_around_its_points(published, dataset):
    figure = published.figure("frontier", columns=1, dataset=dataset)
    figure.draw_without_rendering()
    assert len(figure.axes) == 4
    assert figure.get_figheight() < 5.5
    for axes in figure.axes:
        points = np.concatenate([x.get_xydata() for x in axes.lines if x.get_marker() != "None"])
        for ticks, values in zip((axes.get_xticks(), axes.get_yticks()), points.T, strict=True):
            assert ticks[0] <= values.min() < values.max() <= ticks[-1]


def test_one_panel_has_the_range_over_seeds(published):
    (axes,) = published.figure("frontier", panel="penalty-bytes", estimators=["ntk"]).axes
    rows = published.table("frontier").query("estimator == 'ntk' and dataset == 'permuted-mnist'")
    ranges = rows.groupby("label")["penalty_fsd"].agg(["min", "max"])
    assert len(ranges) == 4
    assert sorted(bar[1:] for bar in bars_of(axes)) == sorted(map(tuple, ranges.to_numpy()))
    with pytest.raises(FsdError, match="Choose from: factor-bytes"):
        published.figure("frontier", panel="penalty")


@pytest.mark.parametrize(("name", "panel"), [("factor-bytes", None), ("frontier", "factor-bytes")])
def test_a_sweep_of_fidelity_alone_is_one_line_with_intervals(tmp_path, name, panel):
    pieces = [
        sized("mine", f"size={size}", 1 + seed / size, 100 * size, seed)
        for size in (200, 10, 40)
        for seed in (1, 3)
    ]
    results = open_results(folders.write(tmp_path, *pieces, sized("other", "", 5, 0)))
    figure = results.figure(name, panel=panel, estimators=["mine[size=10|40|200]"], columns=1)
    (axes,) = figure.axes
    assert dict(axes.lines[0].get_xydata()) == pytest.approx({1000: 1.2, 4000: 1.05, 20000: 1.01})
    scores = results.table("fidelity_scores").query("estimator == 'mine'").sort_values("nbytes")
    assert bars_of(axes) == list(map(tuple, scores[["nbytes", "factor_low", "factor_high"]].values))
    words = [text.get_text() for text in figure.legends[0].texts]
    assert words == ["mine", "Pareto front", "95% interval"]


def test_factor_bytes_has_the_sizes_that_only_the_frontier_has(published):
    figure = published.figure("factor-bytes", estimators=["mixture"], dataset="permuted-mnist")
    scores = published.table("frontier_scores").query("dataset == 'permuted-mnist'")
    sizes = scores["state_nbytes"][scores["estimator"] == "mixture"]
    assert len(sizes) > 1
    assert list(figure.axes[0].lines[0].get_xdata()) == sorted(sizes)


def test_a_figure_warns_of_the_rows_that_it_leaves_out_as_stale(tmp_path):
    old = [sized("mine", f"size={size}", 2, size, seed) for size in (1, 2) for seed in (1, 2)]
    folders.write(tmp_path, *old)
    folders.write(tmp_path, sized("mine", "size=1", 2, 1, source="b"), sized("other", "", 3, 5))
    with pytest.warns(UserWarning, match=r"mine.size=1. on seed 2, mine.size=2. .*--seeds 1,2"):
        open_results(tmp_path).figure("factor-bytes")


def test_older_results_take_their_bytes_from_cost_and_the_legend_owns_up_to_the_rest(tmp_path):
    pieces = [
        folders.fidelity(label, factor) for label, factor in zip("abc", (2, 3, 4), strict=True)
    ]
    folders.write(tmp_path, *pieces, folders.cost("a", 5000), folders.cost("b", 1000))
    figure = open_results(tmp_path).figure("factor-bytes")
    points = np.concatenate([line.get_xydata() for line in figure.axes[0].lines[:3]])
    assert dict(points) == pytest.approx({4000: 2, 0: 3})
    assert figure.legends[0].texts[2].get_text() == "c, 1 not shown"


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"k=a,n=1": 10, "k=b,n=1": 11, "k=a,n=9": 90, "k=b,n=9": 99}, ["m[k=a]", "m[k=b]"] * 2),
        ({"k=a,n=1": 10, "k=b,n=1": 10}, ["k=a,n=1", "k=b,n=1"]),
    ],
)
def test_only_sizes_are_joined(sizes, expected):
    columns = {"options": list(sizes), "name": list(sizes), "state_nbytes": list(sizes.values())}
    assert list(line_names(pd.DataFrame(columns).assign(estimator="m", label="m"))) == expected
