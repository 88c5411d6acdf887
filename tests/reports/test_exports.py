"""The exported tables: their captions, footnotes and files."""

import folders
import pytest
from folders import continual, fidelity

from fsdbench.reports.build import build_report

pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_table_has_its_numbers_and_says_what_they_are_of(tmp_path):
    where = {"profile": "standard", "dataset": "permuted-mnist"}
    pieces = [fidelity("ntk", 1.5, seed=seed, **where) for seed in (20, 21)]
    build_report(folders.write(tmp_path, *pieces, settings={"anchor": {"epochs": 5}}))
    caption, table = (tmp_path / "exports/fidelity.md").read_text("utf-8").split("\n\n")
    assert caption.endswith(
        "On permuted-mnist; standard profile, euclidean distance, seeds 20, 21. "
        "Reduced from the papers: 5 of 15 epochs for the anchor."
    )
    assert "| ntk | 1.500" in table


def test_the_papers_schedule_is_no_reduction(tmp_path):
    piece = fidelity("ntk", 1.5, dataset="permuted-mnist")
    build_report(folders.write(tmp_path, piece, settings={"anchor": {"epochs": 15}}))
    assert "Reduced" not in (tmp_path / "exports/fidelity.md").read_text("utf-8")


def test_table_8_has_the_ablations_and_stale_tables_go(tmp_path):
    pieces = [*continual("bgln-s-var", [[90], [83, 100]]), *continual("ewc", [[90], [50, 100]])]
    exports = tmp_path / "exports"
    build_report(folders.write(tmp_path, *pieces))
    table = (exports / "table-8.md").read_text("utf-8")
    assert "| bgln-s-var | -7.00" in table
    assert "ewc" not in table
    build_report(folders.write(tmp_path, *(folders.skipped(piece, "No.") for piece in pieces)))
    assert [(exports / name).exists() for name in ("table-8.tex", "claims.tex")] == [False, True]


def test_a_table_keeps_the_pages_cautions(tmp_path):
    build_report(folders.write(tmp_path, folders.cost("a", 9), folders.cost("b", 9, "another CPU")))
    assert "different processors" in (tmp_path / "exports/cost.tex").read_text("utf-8")


def test_a_caption_tells_of_fewer_seeds_and_a_footnote_of_a_task_hardly_learned(tmp_path):
    good, poor = [[90], [80, 90]], [[60], [59, 90]]
    pieces = [*continual("a", good), *continual("b", good), *continual("c", poor)]
    build_report(folders.write(tmp_path, *pieces))
    table = (tmp_path / "exports/table-2.md").read_text("utf-8")
    assert table.count("behind the median") == 1
    assert "c was over 20 points behind the median method right after learning task 1. " in table
    assert "or fewer" not in table
    build_report(folders.write(tmp_path / "more", *pieces, *continual("a", good, seed=2)))
    assert "seeds 1, 2, or fewer" in (tmp_path / "more/exports/table-2.md").read_text("utf-8")


def test_a_table_repeats_only_the_cautions_about_its_cells(tmp_path):
    good, poor, edge = [[90], [80, 90]], [[60], [59, 90]], {"at_edge": True}
    pieces = [
        *continual("bgln-s-var", good, run=edge),
        folders.tuning("bgln-s-var", [(1, "", None, 90)]),
        *continual("s-fsvi", good),
        *(piece for label in "ab" for piece in continual(label, good, dataset="split-cifar")),
        *continual("s-fsvi", poor, dataset="split-cifar"),
    ]
    build_report(folders.write(tmp_path, *pieces))
    for name, counts in {"table-1": (1, 1), "table-8": (1, 0), "s-fsvi-table": (0, 0)}.items():
        table = (tmp_path / f"exports/{name}.md").read_text("utf-8")
        assert (table.count(" edge"), table.count("behind the median")) == counts, name
