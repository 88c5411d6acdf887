"""Scores of influence and of mislabels, from made-up measurements."""

import folders
import numpy as np
import pandas as pd
import pytest
from folders import piece
from scipy import stats
from scipy.integrate import trapezoid
from sklearn.metrics import roc_auc_score

from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.sections.influence.mislabels import found_curve, mislabel_table
from fsdbench.reports.sections.influence.self_influence import correlation_table, damping_table

RANDOM = np.random.RandomState(0)
TRUE = np.exp(RANDOM.normal(size=(2, 30)))
NOISY = TRUE * np.exp(RANDOM.normal(0.3, 0.5, TRUE.shape))


def influence(label, true, estimates, damping=0.001, **columns):
    rows = [
        {"method": label, "damping": damping, "point": point, "true_influence": t, "estimate": e}
        | {"diverged": e is None, "residual": None, "seconds": 0.1, "base_lr": 0.1}
        for point, (t, e) in enumerate(zip(true, estimates, strict=True))
    ]
    return piece("influence", label, rows, **columns)


def report(folder, *pieces):
    build_report(folders.write(folder, *pieces))
    (chapter,) = read_chapters(folder)
    return chapter


def test_scores_are_scipys_for_each_seed_without_diverged_solves(tmp_path):
    first = influence("ewc", [None, *TRUE[0, 1:]], [1e9, None, *NOISY[0, 2:]], dataset="wine")
    chapter = report(tmp_path, first, influence("ewc", TRUE[1], NOISY[1], seed=2, dataset="wine"))
    (row,) = pd.read_csv(tmp_path / "tables/influence_scores.csv").to_dict("records")
    pairs = [(TRUE[0, 2:], NOISY[0, 2:]), (TRUE[1], NOISY[1])]
    for name, score in {
        "pearson": lambda x, y: stats.pearsonr(x, y)[0],
        "spearman": lambda x, y: stats.spearmanr(x, y)[0],
        "factor": lambda x, y: np.exp(np.median(np.abs(np.log(y / x)))),
    }.items():
        assert row[name] == pytest.approx(np.mean([score(*pair) for pair in pairs]))
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"]
    (cell,) = correlation_table(chapter).lines[0].cells
    assert cell.endswith("paper 0.97 / 0.70\n1 of 60 diverged")
    assert any("PBRF itself diverged" in note.text for note in chapter.notes)


def test_dampings_are_scored_apart_and_compared_on_the_same_seeds(tmp_path):
    swept = influence("ewc", TRUE[0], TRUE[0])
    reversed_ = influence("ewc", 1 / TRUE[0], NOISY[0], damping=1.0).rows
    swept.rows.extend(row | {"headline": False} for row in reversed_)
    chapter = report(tmp_path, swept, influence("ewc", TRUE[1], 1 / TRUE[1], seed=2))
    (cell,) = correlation_table(chapter).lines[0].cells
    assert "/ 0.000 (2)" in cell.replace("-0.000", "0.000")
    assert "paper" not in cell
    assert [line.cells[0] for line in damping_table(chapter).lines] == ["1.000", "-1.000"]


def test_the_area_is_that_under_the_curve_and_follows_from_the_roc_area(tmp_path):
    corrupted = RANDOM.rand(200) < np.linspace(0.5, 0, 200)
    common = {"method": "x", "examples": 200, "chains": 4, "steps": 9}
    ranks = [{"diverged": False, "point": r, "rank": r + 1} for r in np.flatnonzero(corrupted)]
    lost = common | {"diverged": True, "point": None, "rank": None}
    name = "<b>$x$"
    chapter = report(
        tmp_path,
        piece("mislabels", name, [common | rank for rank in ranks]),
        piece("mislabels", "ewc", [lost]),
    )
    scores = pd.read_csv(tmp_path / "tables/mislabels_scores.csv").set_index("label")
    share, roc = corrupted.mean(), roc_auc_score(corrupted, -np.arange(200))
    assert scores["area"][name] == pytest.approx(share / 2 + (1 - share) * roc)
    assert scores["found_in_10"][name] == pytest.approx(
        100 * corrupted[:20].sum() / corrupted.sum()
    )
    inspected = np.arange(201) / 200
    curve = found_curve(pd.DataFrame(ranks).assign(examples=200), inspected)
    assert scores["area"][name] == pytest.approx(trapezoid(curve, inspected))
    assert mislabel_table(chapter.studies[0]).lines[0].cells[0] == "diverged"
    assert name not in (tmp_path / "index.html").read_text("utf-8")
