import pandas as pd
import pytest
from matplotlib.text import Text
from plugins import write_plugin

from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.render.theme import FigureStyle, themed
from fsdbench.reports.sections.frontier import pareto_front


def test_points_and_ablation_agree_with_the_experiments(run, tiny, tmp_path):
    tiny["frontier"]["budgets"] = [10, 50]
    tiny["minimization"] |= {"refinements": 0, "margin": 50}
    tiny["fidelity"]["samples"] = 300  # Every row of the data.
    chosen = "coreset[reuse=1],mixture[reuse=1],bgln-s-var[reuse=1],laftr[reuse=1,size=300]"
    assert run("fidelity", "minimization", "cost", "frontier", "--estimators", chosen).status == 0
    build_report(tmp_path / "out", FigureStyle(["coreset"]))

    def table(name):
        return pd.read_csv(tmp_path / f"out/tables/{name}.csv").set_index("label")

    points, board = table("frontier_scores"), table("leaderboard").drop(["exact", "none"])
    swept = {"coreset[reuse=1,size=40]", *(f"mixture[budget={b},reuse=1]" for b in (31360, 156800))}
    assert set(points.index) == set(board.index) | swept
    for column in ("factor", "kendall", "penalty_fsd", "gradient_seconds"):
        assert list(points[column][board.index]) == pytest.approx(list(board[column]))
    assert points["state_nbytes"]["coreset[reuse=1,size=40]"] == 31360 + 4 * 256
    assert 25_000 < points["state_nbytes"]["mixture[budget=31360,reuse=1]"] <= 31360

    cells, pairs = table("ablation").set_index(["inputs", "gates"]).sort_index(), table("fidelity")
    pairs = pairs[pairs["fit"] == 0]
    assert len(cells) == 4 * 3 * 4

    def estimates(*cell):
        return pytest.approx(list(cells["estimate"][cell]), rel=1e-4)

    assert list(pairs["true_fsd"]["mixture[reuse=1]"]) == estimates("real", "real")
    assert list(pairs["estimate"]["laftr[reuse=1,size=300]"]) == estimates("real", "anchor")
    assert list(pairs["estimate"]["mixture[reuse=1]"]) == estimates("mixture", "real")
    assert cells["estimate"].is_unique
    assert {"frontier.pdf", "ablation.png"} <= {p.name for p in tmp_path.glob("out/figures/*")}


def test_the_front_keeps_ties_and_drops_what_is_beaten_or_blank():
    points = pd.DataFrame(
        [(1, 9), (2, 5), (2, 5), (2, 6), (3, 5), (4, 1), (0, None)], columns=["cost", "score"]
    )
    assert list(pareto_front(points).index) == [0, 1, 2, 5]


def test_a_plugin_joins_every_comparison_from_worker_processes(run, tiny, tmp_path):
    tiny["minimization"] |= {"refinements": 0, "margin": 50}
    plugin = write_plugin(tmp_path / "plugin.py", name="_mine $x$")
    experiments = ["fidelity", "minimization", "cost", "frontier"]
    assert run(*experiments, "--plugin", plugin, "--estimators", "_mine $x$", jobs=2).status == 0
    (chapter,) = read_chapters(tmp_path / "out")
    (study,), sections = chapter.studies, {section.name: section for section in chapter.sections}
    for section in (sections[name] for name in experiments):
        assert "_mine $x$" in [line.name for line in section.tables[0].make(study).lines]
        with themed():
            words = [text.get_text() for text in section.figures[0].make(study).findobj(Text)]
        assert r"_mine \$x\$" in words
