"""Scores against values worked by hand, and the text of the tables. Nothing is drawn."""

import math

import folders
import pytest
from folders import continual, toy, tuning

from fsdbench.estimators import FsdError, available
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.folder.reading import read_rows
from fsdbench.reports.papers import published
from fsdbench.reports.sections.continual.figures import whole_runs
from fsdbench.reports.sections.continual.runs import (
    Accuracy,
    Matrix,
    accuracy_table,
    memory_table,
    poster_table,
    settings_table,
    transfer_table,
)


def steady(accuracy, tasks=5):
    return [[accuracy] * learned for learned in range(1, tasks + 1)]


def compared(folder, *pieces, **run):
    (chapter,) = read_chapters(folders.write(folder, *pieces, **run))
    return chapter


def score_rows(chapter, table="continual"):
    (study,) = chapter.studies
    return study.scores[table].to_dict("records")


def cells(table):
    return [[line.name, *line.cells] for line in table.lines]


def table_1(folder, *pieces):
    return accuracy_table(compared(folder, *pieces))


def test_the_mean_and_the_sample_deviation_are_over_seeds(tmp_path):
    chapter = compared(
        tmp_path,
        *continual("a", [[90], [80, 100]], seed=1, nbytes=1000),
        *continual("a", [[90], [84, 100]], seed=2, nbytes=1000),
        *continual("a", [[92], [94, 100]], seed=3, nbytes=4000),
    )
    (row,) = score_rows(chapter)
    assert (row["seeds"], row["accuracy"], row["backward_transfer"]) == (
        3,
        93,
        pytest.approx(-14 / 3),
    )
    assert row["accuracy_std"] == pytest.approx(math.sqrt((9 + 1 + 16) / 2))
    assert cells(accuracy_table(chapter)) == [["a", "93.00 ± 3.61 (3)"]]
    assert cells(transfer_table(chapter)) == [["a", "-4.67 ± 6.11 (3)"]]
    assert cells(memory_table(chapter)) == [["a", "4.00 kB", ""]]


@pytest.mark.parametrize("is_published", [False, True])
def test_published_rows_of_earlier_code_give_way_only_on_their_own_data(tmp_path, is_published):
    old = [
        *continual("a", steady(70), source="v1", seed=1),
        *continual("a", steady(70), source="v1", dataset="split-fashion"),
    ]
    for piece in old:
        piece.origin["published"] = is_published
    folders.write(tmp_path, *old)
    chapter = compared(tmp_path, *continual("a", steady(90), source="v2", seed=2))
    shown = {
        study.dataset: list(study.tables["continual"]["accuracy"])
        for study in chapter.studies
        if study.tables
    }
    assert shown == {"split-mnist": [90]} | ({"split-fashion": [70]} if is_published else {})
    assert any("These rows are from an earlier" in n.text for n in chapter.notes) == is_published


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"options": "size=2"}, ["a", "a (size=2)"]),
        ({"run": {"strength": 1.00001}}, ["a (strength=1)", "a (strength=1.00001)"]),
        ({"run": {"temperature": 2}}, ["a (temperature=none)", "a (temperature=2)"]),
        ({"run": {"epochs": 3}}, ["a (epochs=15)", "a (epochs=3)"]),
        ({"options": "strength=7"}, ["a", "a (strength=7)"]),
        (
            {"run": {"penalty_distance": None}},
            ["a (penalty_distance=kl)", "a (penalty_distance=none)"],
        ),
    ],
)
def test_unlike_runs_are_never_averaged(tmp_path, other, names):
    pieces = [*continual("a", steady(90)), *continual("a", steady(70), seed=2, **other)]
    chapter = compared(tmp_path, *pieces)
    expected = dict(zip(names, [90, 70], strict=True))
    assert {row["name"]: row["accuracy"] for row in score_rows(chapter)} == expected
    matrix = chapter.studies[0].tables["continual_matrix"]
    assert matrix.groupby("name")["accuracy"].mean().to_dict() == expected
    shown = cells(accuracy_table(chapter))
    assert sorted(cell[:9] for _, cell in shown) == ["70.00 (1)", "90.00 (1)"]
    (note,) = chapter.notes
    assert "shown apart: a (split-mnist)" in note.text


def test_a_label_is_one_row_across_data_sets_and_profiles_stay_apart(tmp_path):
    wide = continual("a", steady(80), dataset="mine", options="size=9", run={"network": "wide"})
    table = table_1(tmp_path, *continual("a", steady(90), options="size=2"), *wide)
    assert cells(table) == [["a", "90.00 (1)", "80.00 (1)"]]
    assert table.headings[1] == "mine\nmulti-head, 5 tasks\nwide"
    others = [{"profile": "standard"}, {"distance": "kl"}]
    folders.write(tmp_path, *(continual("a", steady(10), **other)[0] for other in others))
    found = [chapter.slug for chapter in read_chapters(tmp_path)]
    assert found == ["standard-tuned", "quick-tuned", "quick-kl"]


def test_a_diverged_seed_is_not_averaged_away(tmp_path):
    chapter = compared(
        tmp_path,
        *continual("a", steady(90)),
        continual("a", steady(90), seed=2, diverged=True)[0],
        *continual("b", steady(90), diverged=True),
        *continual("c", steady(90)),
    )
    row = score_rows(chapter)[0]
    assert all(math.isnan(row[score]) for score in ("accuracy", "backward_transfer", "nbytes"))
    assert (row["seeds"], row["seeds_diverged"], row["finished_accuracy"]) == (2, 1, 90)
    assert cells(accuracy_table(chapter))[:2] == [
        ["a", "1 of 2 diverged\nthe rest: 90.00"],
        ["b", "diverged (1)"],
    ]
    assert set(whole_runs(chapter.studies[0].tables["continual_matrix"])["name"]) == {"c"}


def test_a_cell_says_why_it_is_empty_or_short_of_seeds(tmp_path):
    def run(label, **keywords):
        return continual(label, steady(90), **keywords)[0]

    folders.write(tmp_path, run("e"))
    table = table_1(
        tmp_path,
        run("a", dataset="split-fashion"),
        folders.skipped(run("b"), "Cannot."),
        folders.failed(run("c"), "Broke."),
        run("d"),
        folders.failed(run("d", seed=2), "Broke."),
        folders.failed(run("e"), "Broke."),
    )
    assert [cell for _, cell, _ in cells(table)] == [
        "not run",
        "skipped",
        "failed",
        "90.00 (1)\n1 more failed",
        "90.00 (1)\na later run failed",
    ]


def test_methods_are_grouped_and_a_variant_names_its_network(tmp_path):
    labels = ["joint", "ewc", "fromp", "bgln-s", "bgln-s-var", "mixture", "a"]
    pieces = [continual(label, steady(90))[0] for label in labels]
    variant = continual("ewc[x=1]", steady(90), run={"network": "wider"})
    table = table_1(tmp_path, *pieces, *variant)
    assert [line.name for line in table.lines] == [*labels, "ewc[x=1]"]
    assert len({line.group for line in table.lines}) == 8
    assert table.lines[-1].cells == ["90.00 (1)\nwider"]


@pytest.mark.parametrize(
    ("label", "dataset", "tasks", "quoted", "caveat"),
    [
        ("ewc", "split-mnist", 5, "paper 63.10ᵃ", "untuned"),
        ("var-gp", "split-mnist-single-head", 5, "paper 90.57 ± 1.06ᵇ", "single-head"),
        ("bgln-s", "permuted-mnist", 10, "paper 96.36 ± 0.12ᶜ", "512"),
        ("bgln-s", "permuted-mnist-wide", 10, "paper 96.36 ± 0.12ᶜ", "512"),
        ("s-fsvi[variant=wider]", "permuted-mnist", 10, "poster 97.50 ± 0.01", ""),
        ("fromp", "split-cifar", 6, "paper 76.20 ± 0.20", ""),
        ("fromp", "split-cifar-unofficial-0123abcd", 6, "paper 76.20 ± 0.20", ""),
        ("var-gp", "split-mnist", 5, "", ""),
        ("si", "split-mnist", 5, "", ""),
        ("s-fsvi", "permuted-mnist-wide", 10, "", ""),
        ("bgln-s", "permuted-mnist", 3, "", ""),
        ("bgln-s[samples=2]", "split-mnist", 5, "", ""),
        ("bgln-s", "split-mnist-5k", 5, "", ""),
        ("bgln-s", "split-mnist-unofficial-0123abcd", 5, "", ""),
        ("bgln-s", "split-cifar-subset-0123abcd", 6, "", "cannot be compared"),
    ],
)
def test_a_published_value_stands_only_beside_its_like(
    tmp_path, label, dataset, tasks, quoted, caveat
):
    run = continual(label, steady(90, tasks), dataset=dataset, run={"epochs": 1000})
    table = table_1(tmp_path, run[0])
    assert table.lines[0].cells[0] == f"90.00 (1)\n{quoted}".strip()
    assert [caveat in footnote for footnote in table.footnotes] == [True] * bool(caveat)


@pytest.mark.parametrize(
    ("epochs", "mark", "schedule"), [(499, "†", "499 of 500"), (500, "", "500")]
)
def test_a_shortened_schedule_is_marked(tmp_path, epochs, mark, schedule):
    run = continual("var-gp", steady(90), dataset="split-mnist-single-head", run={"epochs": epochs})
    chapter = compared(tmp_path, *run)
    table = list(Accuracy().for_terminal(chapter))[-1]
    assert cells(table) == [["var-gp", f"90.00 (1){mark}"]]
    assert ["Shortened" in footnote for footnote in table.footnotes] == [True] * len(mark)
    settings = cells(settings_table(chapter))
    assert settings == [["var-gp", f"{schedule} epochs\nstrength 1\nkl\nshipped"]]


def test_the_posters_table_has_its_values_and_its_variants(tmp_path):
    run = continual("s-fsvi", steady(90, 10), dataset="permuted-mnist")
    others = continual("s-fsvi", steady(90), dataset="mine")
    shown = dict(cells(poster_table(compared(tmp_path, *run, *others))))
    assert shown["s-fsvi"] == "90.00 (1)\nposter 95.76 ± 0.02"
    assert shown["vcl-coreset"] == "not run\nposter 93.00ᵈ"
    assert shown["s-fsvi[variant=minimal-coreset]"] == "not run\nposter 89.59 ± 0.30"


def test_a_new_built_in_method_is_grouped_by_what_it_keeps(tmp_path):
    pieces = [
        *continual("a-plugin", steady(90), source="0123456789ab"),
        *continual("new-coreset", steady(90), source="v1", keeps=True),
        *continual("new-learner", steady(90), source="v1", keeps=None),
        *continual("new-moments", steady(90), source="v2", keeps=False),
        *(piece for label in ("ewc", "fromp", "mixture") for piece in continual(label, steady(90))),
    ]
    assert [(line.group, line.name) for line in table_1(tmp_path, *pieces).lines] == [
        ("Parametric", "ewc"),
        ("Parametric", "new-moments"),
        ("Stored examples", "fromp"),
        ("Stored examples", "new-coreset"),
        ("Ours", "mixture"),
        ("Others", "new-learner"),
        ("Plugins", "a-plugin"),
    ]


def test_the_estimators_and_the_report_quote_the_same_formulas():
    formulas = {name: kind.paper_memory for name, kind in available().items()}
    shared = {name for name in published.MEMORY if formulas.get(name)}
    assert shared
    assert {name: formulas[name] for name in shared}.items() <= published.MEMORY.items()


def test_figures_2_and_5_prefer_cifar_and_then_the_most_methods(tmp_path):
    def run(label, dataset, **keywords):
        return continual(label, steady(90), dataset=dataset, **keywords)

    subset, whole = "split-cifar-subset-0123abcd", "split-cifar-unofficial-0123abcd"
    pieces = [*run("a", "split-mnist"), *run("a", "mine"), *run("b", "mine")]
    for added, shown in (
        ([*pieces, *run("a", subset, diverged=True)], ["mine"]),
        (run("a", subset), [subset]),
        ([*run("b", subset), *run("a", whole)], [whole, subset]),
    ):
        assert [study.dataset for study in Matrix().subjects(compared(tmp_path, *added))] == shown


@pytest.mark.parametrize(
    ("trials", "best", "at_edge"),
    [
        ([(1, "kl", 1, 80), (10, "kl", 1, 90), (100, "kl", 1, 85)], 2, False),
        ([(1, "kl", 1, 90), (10, "kl", 1, 90), (100, "kl", 1, 85)], 1, True),
        ([(1, "", None, 80), (10, "", None, 90), (100, "", None, None)], 2, False),
        ([(1, "kl", 1, 80), (10, "kl", 1, 90), (100, "kl", 2, 85)], 2, True),
        ([(1, "euclidean", 1, 80), (10, "kl", 1, 90), (100, "kl", 1, 85)], 2, True),
        ([(None, "", None, 80)], 1, False),
    ],
)
def test_a_search_is_won_by_its_earliest_best_trial(tmp_path, trials, best, at_edge):
    search = tuning("a", trials)
    search.rows.reverse()
    (row,) = score_rows(compared(tmp_path, search), "tuning")
    assert (row["trials"], row["trial"], row["at_edge"]) == (len(trials), best, at_edge)
    assert row["accuracy"] == trials[best - 1][-1]


def test_toy_errors_are_interpolated_and_never_extrapolated(tmp_path):
    data = [[(-1.5, 1), (-0.5, -1), (-0.5, -1)], [(1, 2)]]
    flat, rising = [(-2, 0), (2, 0)], [(2, 4), (-2, -4)]
    chapter = compared(
        tmp_path,
        toy("a", data, [flat, rising]),
        toy("a", data, [flat, flat], seed=2),
        toy("b", data, [flat, [(-1, 0), (2, 0)]]),
        toy("c", data, [flat, flat]),
        toy("c", data, [flat], seed=2),
    )
    a, b, c = score_rows(chapter, "toy")
    assert (a["task1_error_before"], a["task2_error"]) == (1, 1)
    assert a["task1_error"] == pytest.approx((math.sqrt(16 / 3) + 1) / 2)
    assert a["task2_error_std"] == pytest.approx(math.sqrt(2))
    assert (math.isnan(b["task1_error"]), b["task2_error"]) == (True, 2)
    assert math.isnan(c["task2_error"])


def broken(label, dataset="split-mnist", seed=1, how=folders.failed):
    return [how(one, "No.") for one in continual(label, steady(9), dataset=dataset, seed=seed)]


@pytest.mark.parametrize(
    ("later", "run", "note"),
    [
        (continual("b", steady(90)), {"settings": {"anchor": 2}}, None),
        (
            continual("b", steady(90), dataset="mine"),
            {"settings": {"continual": {"tasks": 2}}},
            None,
        ),
        (
            continual("b", steady(90)),
            {"settings": {"continual": {"tasks": 2}}},
            "different settings",
        ),
        (continual("a", steady(90), seed=2, source="b"), {}, "from an earlier version"),
        (continual("b", steady(90), run={"at_edge": True}), {}, "edge of those tried: b"),
        (continual("b", steady(90), diverged=True), {}, "one seed: b (split-mnist)."),
        (continual("a", steady(80))[:1], {}, "disagree about a"),
        ([tuning("a", [(1, "", None, 90)])], {}, "at its edge: a"),
        ([tuning("a", [(1, "", None, None)])], {}, "Every trial of the search diverged: a"),
        ([toy("a", [[(0, 0)]], [])], {}, "No function after task 2"),
        (broken("a"), {}, "a (split-mnist, seed 1): No. The rows shown are from an earlier run."),
        ([*broken("b"), *broken("b", seed=2)], {}, "b (split-mnist, seed 1, 2): No."),
        (
            [p for m in "bc" for d in "xy" for p in broken(m, d, how=folders.skipped)],
            {},
            "b, c (x; y): No.",
        ),
    ],
)
def test_what_would_mislead_is_noted_once(tmp_path, later, run, note):
    folders.write(tmp_path, *continual("a", steady(90)))
    notes = compared(tmp_path, *later, **run).notes
    assert [note in one.text for one in notes] == ([True] if note else [])


class TestReading:
    @pytest.fixture
    def folder(self, tmp_path):
        curve = toy("a", [[(0, 0)]], [[(0, 7), (1, 8)]])
        search = tuning("a", [(1, "kl", None, 77)])
        return folders.write(tmp_path, *continual("a", [[91], [81, 95]]), curve, search)

    @pytest.mark.parametrize(
        ("table", "old", "new", "message"),
        [
            ("continual", ",88.0,", ",,", "accuracy must be a finite"),
            ("continual", ",2000", ",", "nbytes must be a whole"),
            ("continual", "epochs", "steps", "'epochs' once"),
            ("continual_matrix", ",2,1,81", ",2,2,81", "twice"),
            ("tuning", ",77", ",", "accuracy must be a finite"),
            ("toy", ",1,8", ",0,8", "twice"),
            ("toy", "function", "curve", "kind must be data or function"),
        ],
    )
    def test_a_damaged_table_is_refused(self, folder, table, old, new, message):
        path = folder / f"tables/{table}.csv"
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(FsdError, match=message):
            compared(folder)

    def test_a_last_accuracy_that_was_blanked_is_noted(self, folder):
        path = folder / "tables/continual_matrix.csv"
        path.write_text(path.read_text().replace(",81,", ",,"))
        assert any("disagree about a" in note.text for note in compared(folder).notes)

    def test_lost_rows_are_noted_and_shown(self, folder):
        (folder / "tables/continual.csv").unlink()
        chapter = compared(folder)
        notes = chapter.notes
        assert "continual.csv does not have the rows that run.json lists for a" in notes[0].text
        assert cells(accuracy_table(chapter)) == [["a", "rows missing"]]

    def test_a_column_that_may_be_blank_here_may_not_in_another_table(self, tmp_path):
        folders.write(tmp_path, folders.minimization("a", [(None, 95, 9)]))
        with pytest.raises(FsdError, match="strength must be a finite"):
            read_rows(tmp_path, "minimization")
