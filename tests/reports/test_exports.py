"""The exported tables: their captions, footnotes and files."""

import re

import folders
import pytest
from folders import continual, fidelity

from fsdbench.estimators import FsdError
from fsdbench.reports import open_results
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


def test_a_table_keeps_the_pages_cautions_on_its_experiments(tmp_path):
    edge = folders.minimization("a", [(1, 95, 9), (10, 91, 8)])
    build_report(folders.write(tmp_path, fidelity("a", 2), edge))
    for name, is_told in {"minimization": True, "leaderboard": True, "fidelity": False}.items():
        assert ("at the edge" in (tmp_path / f"exports/{name}.tex").read_text("utf-8")) == is_told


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


def bold_in(markdown):
    """By row, its bold values."""
    rows = (re.fullmatch(r"\| (.*?) \|(.*)", line) for line in markdown.splitlines())
    return {row[1]: bold for row in rows if row and (bold := re.findall(r"\*\*(.*?)\*\*", row[2]))}


@pytest.fixture
def results(tmp_path):
    factors = {"ntk": 0.5, "mine[size=10]": 3, "mine[size=40]": 1.5, "exact": 1}
    pieces = [
        fidelity(label, factor, estimator=label.partition("[")[0])
        for label, factor in factors.items()
    ]
    pieces += [fidelity("ntk", 0.5, seed=2), folders.cost("ntk", 900_000), folders.cost("a", 10**6)]
    pieces += [*continual("si", [[90], [70, 100]]), *continual("ewc", [[80], [78, 80]])]
    pieces += [*continual("joint", [[99], [99, 99]]), *continual("a", [[9], [9, 9]], diverged=True)]
    return open_results(folders.write(tmp_path, *pieces))


def test_without_choices_a_table_is_the_reports(results):
    build_report(results.folder)
    for name, format, suffix in [("fidelity", "latex", "tex"), ("table-1", "markdown", "md")]:
        exported = (results.folder / f"exports/{name}.{suffix}").read_text("utf-8")
        assert results.export(name, format) == exported


def test_an_authors_methods_names_and_columns(results):
    choices = {"names": {"mine": "Ours", "exact": "A|B"}, "columns": ["seeds", "Factor"]}
    text = results.export("fidelity", "markdown", estimators=["mine", "exact"], **choices)
    caption, table = text.split("\n\n")[:2]
    assert caption.endswith("seed 1.")
    assert table.splitlines() == [
        "| Estimator | Seeds | Factor |",
        "| --- | --: | --: |",
        "| Ours (size=40) | 1 | 1.500 |",
        "| Ours (size=10) | 1 | 3.00 |",
        r"| A\|B | 1 | 1.000 |",
    ]
    lines = results.export("fidelity", bare=True).splitlines()
    body = [line for line in lines if not line.startswith("%")]
    assert (body[0][:15], body[-1]) == (r"\begin{tabular}", r"\end{tabular}")


@pytest.mark.parametrize(
    ("name", "choices", "expected"),
    [
        ("fidelity", {}, {r"mine\[size=40\]": ["1.500", "1.500"]}),
        ("fidelity", {"estimators": ["ntk", "mine[size=10]"]}, {"ntk": ["2.00", "0.500"]}),
        ("cost", {}, {"ntk": ["900 kB"]}),
        ("table-1", {}, {"si": ["85.00"]}),
        ("table-2", {}, {"ewc": ["-2.00"]}),
    ],
)
def test_the_best_rival_is_bold_in_each_scores_direction(results, name, choices, expected):
    assert bold_in(results.export(name, "markdown", bold=True, **choices)) == expected


def test_rivals_at_equal_bytes_are_chosen_by_estimator(tmp_path):
    factors = {("a", 1): 2, ("a", 9): 1.5, ("b", 1): 3, ("b", 9): 1.25, ("c", 1): 1.125}
    pieces = []
    for (name, size), factor in factors.items():
        pieces.append(fidelity(f"{name}[size={size}]", factor, estimator=name))
        for row in pieces[-1].rows:
            row["nbytes"] = 1000 * size
    results = open_results(folders.write(tmp_path, *pieces))
    text = results.export("equal-bytes", "markdown", estimators=["a[size=1|9]", "b"], bold=True)
    assert bold_in(text) == {"a": ["2.00"], "b": ["1.250"]}


@pytest.mark.parametrize(
    ("name", "choices", "message"),
    [
        ("fidelty", {}, "Did you mean 'fidelity'"),
        ("fidelity", {"columns": ["band"]}, "Unknown column 'band'.*band-spearman"),
        ("fidelity", {"columns": "factor"}, "a list of headings"),
        ("fidelity", {"names": {"nkt": "N"}}, "no results of 'nkt'"),
        ("fidelity", {"format": "html"}, "Unknown format"),
        ("cost", {"estimators": ["mine"]}, "of mine for cost .*run cost --estimators mine"),
        ("table-1", {"estimators": ["ntk"]}, "of ntk for table-1.*run continual --estimators ntk"),
    ],
)
def test_a_wrong_choice_is_named(results, name, choices, message):
    with pytest.raises(FsdError, match=message):
        results.export(name, **choices)
