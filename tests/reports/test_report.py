import json

import folders
import pandas as pd
import pytest
from folders import Page, cost, fidelity, minimization

from fsdbench.reports import ReportError
from fsdbench.reports.advice import advise
from fsdbench.reports.build import build_report
from fsdbench.reports.figures import figure_3a
from fsdbench.reports.folder.reading import read_manifest, read_rows
from fsdbench.reports.folder.schema import MEASURED
from fsdbench.reports.leaderboard import leaderboard
from fsdbench.reports.notes import notes_for
from fsdbench.reports.render import text
from fsdbench.reports.render.terminal import print_report
from fsdbench.reports.studies import read_studies

CURVE = [(1, 95, 9), (10, 91, 2), (100, 80, 1)]
ANCHOR = {"seed": 1, "split": "test", "score": 62.5, "constant_score": 60}


def study_of(folder):
    (study,) = read_studies(folder, read_manifest(folder))
    return study


def notes_of(folder):
    return [note.text for note in notes_for(study_of(folder), read_manifest(folder)["runs"])]


def test_the_advice_follows_the_tables_and_never_names_a_reference(tmp_path):
    folders.write(
        tmp_path,
        fidelity("exact", 1, keeps=True),
        fidelity("stored", 1.1, keeps=True),
        fidelity("silent", 1.2, keeps=None),
        fidelity("moments", 1 / 2),
        fidelity("crude", 3),
        minimization("none", [(0, 92, 0.01)]),
        minimization("crude", CURVE),
        cost("stored", 251_000, keeps=True),
    )
    advice = advise(leaderboard(study_of(tmp_path)))
    assert [(one.question, one.name) for one in advice] == [
        ("To measure FSD", "stored"),
        ("To measure FSD, keeping no examples", "moments"),
        ("As a penalty", "crude"),
    ]
    assert "1.100" in advice[0].reason
    assert advice[0].price.startswith("250 kB beside the anchor, 2.0 ms a gradient")


def test_a_lead_within_the_intervals_is_called_unclear(tmp_path):
    factors = {"a": (1.1, 1.5), "b": (1.3, 1.4), "c": (2, 3)}
    folders.write(
        tmp_path, *(fidelity(n, f[s], seed=s) for n, f in factors.items() for s in (0, 1))
    )
    assert [(one.name, one.close) for one in advise(leaderboard(study_of(tmp_path)))] == [
        ("a", ["b"])
    ]


def test_users_text_stays_text_and_the_page_stands_alone(tmp_path, capsys):
    name, message = r"_<script>$\bad{$ 'x' &amp; :smile:", "</li><iframe> [/bold] {{ 1 }} \x1b[2J"
    pieces = [fidelity(name, 2), minimization(name, CURVE), cost(name, 5000, processor="<i>CPU")]
    folders.write(tmp_path, *pieces, fidelity("NA", 3), folders.failed(fidelity("1e3", 1), message))
    print_report(build_report(tmp_path))
    page, printed = Page(tmp_path / "index.html"), capsys.readouterr().out
    assert page.tags.isdisjoint({"script", "iframe", "i", "link"})
    assert [link[:21] for link in page.links] == ["data:image/png;base64"] * 3
    assert name in page.text
    assert message in page.text
    assert name in printed
    assert message.replace("\x1b", r"\x1b") in printed
    scores = pd.read_csv(tmp_path / "tables/fidelity_scores.csv", keep_default_na=False)
    assert set(scores["estimator"]) == {name, "NA"}


def test_the_page_says_how_the_data_was_read_and_how_good_the_anchor_is(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), anchors=[ANCHOR], score="R²", notes=["<b>x.csv"])
    page = Page(build_report(tmp_path).page)
    assert "<b>x.csv The anchor's R² on task 1 is 62.5% (test set)." in page.text


def test_figure_3a_shows_the_tables_pairs_and_says_what_it_cannot(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), fidelity("zero", 0))
    figure = figure_3a(study_of(tmp_path))
    first, second = figure.axes
    points = first.collections[0].get_offsets()
    assert list(points[:, 1] / points[:, 0]) == pytest.approx([2] * 12)
    assert (first.get_xscale(), first.get_yscale()) == ("log", "log")
    assert list(first.lines[0].get_xdata()) == list(first.lines[0].get_ydata())
    assert "12 not positive" in second.texts[0].get_text()
    assert figure.get_suptitle() == "digits, quick profile, euclidean distance, seed 1"


def test_the_fullest_profile_leads_and_a_redraw_changes_nothing(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), fidelity("a", 3, profile="standard"))
    assert [c.study.profile for c in build_report(tmp_path).chapters] == ["standard", "quick"]
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    assert tmp_path / "figures/figure-3a--digits-quick-euclidean.pdf" in before
    (tmp_path / "figures/figure-3b.png").write_text("stale")
    (tmp_path / "figures/mine.png").write_text("mine")
    build_report(tmp_path)
    after = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    assert after == before | {tmp_path / "figures/mine.png": b"mine"}


def test_a_folder_of_failures_still_gets_its_page(tmp_path):
    folders.write(tmp_path, folders.failed(fidelity("a", 1), "It broke."))
    assert "a (fidelity, seed 1): It broke." in Page(build_report(tmp_path).page).text


def test_one_label_with_two_sets_of_options_gets_two_names(tmp_path):
    folders.write(
        tmp_path,
        fidelity("a", 2, options="rows=1,samples=4000"),
        cost("a", 2000, options="rows=1,samples=128"),
        fidelity("a", 3, options="rows=2,samples=4000"),
    )
    board = leaderboard(study_of(tmp_path)).fillna({"nbytes": 0})
    assert board[["name", "nbytes"]].values.tolist() == [["a (rows=1)", 2000], ["a (rows=2)", 0]]


@pytest.mark.parametrize(
    ("later", "run", "caution"),
    [
        ([fidelity("b", 2)], {}, None),
        ([fidelity("b", 2)], {"settings": {"anchor": 2}}, "different settings"),
        ([fidelity("a", 2, seed=2, source="b")], {}, "different versions of its code"),
        ([fidelity("b", 2), fidelity("b", 2, seed=2)], {}, "a lack seeds"),
        ([cost("b", 2000, processor="other")], {}, "different processors"),
        ([cost("b", 2000, reference=0.002)], {}, "from 1.0 ms to 2.0 ms"),
        ([folders.failed(fidelity("a", 2), "Broke.")], {}, "from an earlier run"),
        ([fidelity("a", 2)], {"anchors": [ANCHOR | {"score": 95}]}, None),
        ([fidelity("a", 2)], {"anchors": [ANCHOR]}, "hardly learned task 1"),
        ([minimization("a", CURVE[:2])], {}, "edge"),
        ([minimization("a", CURVE[2:])], {}, "No strength reached"),
        ([minimization("a", [*CURVE, (1e3, None, None)])], {}, "diverged"),
    ],
)
def test_what_would_mislead_is_noted(tmp_path, later, run, caution):
    folders.write(tmp_path, fidelity("a", 2), cost("a", 2000))
    folders.write(tmp_path, *later, **run)
    assert [caution in note for note in notes_of(tmp_path)] == ([True] if caution else [])


@pytest.mark.parametrize(
    ("processor", "cautions"),
    [
        ("some CPU", ["cost and frontier timings: the same reference pass took from 1.0 ms to 4"]),
        (
            "other",
            ["only within one", "frontier timings: the same reference pass took from 2.0 ms"],
        ),
    ],
)
def test_tables_timed_on_two_processors_are_judged_apart(tmp_path, processor, cautions):
    row = {name: kind(1) for name, kind in MEASURED["frontier"].items()} | {"at_edge": False}
    frontier = [
        folders.piece("frontier", label, [row | {"processor": processor, "reference_seconds": t}])
        for label, t in (("a", 0.002), ("b", 0.004))
    ]
    folders.write(tmp_path, cost("a", 2000), cost("b", 2000), *frontier)
    for caution, note in zip(cautions, notes_of(tmp_path), strict=True):
        assert caution in note


class TestReading:
    @pytest.fixture
    def table(self, tmp_path):
        return folders.write(tmp_path, fidelity("a", 2)) / "tables/fidelity.csv"

    def test_windows_line_ends_a_byte_order_mark_and_empty_rows(self, table, tmp_path):
        expected = read_rows(tmp_path, "fidelity")
        table.write_text(
            table.read_text().replace("True", "TRUE") + ",,\n", "utf-8-sig", newline="\r\n"
        )
        assert read_rows(tmp_path, "fidelity") == expected

    def test_spaces_and_capitals_in_the_header(self, table, tmp_path):
        expected = read_rows(tmp_path, "fidelity")
        table.write_text(table.read_text().replace(",", ", ").replace("seed", "Seed"))
        assert read_rows(tmp_path, "fidelity") == expected

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda content: content.replace(",", ";"), "between commas"),
            (lambda content: "", "between commas"),
            (lambda content: content.replace(",0.2\n", ",0,2\n"), "line 2 has 14 cells"),
            (lambda content: content.replace(",0.2\n", ",\n"), "line 2: estimate must be a finite"),
            (lambda content: content.replace(",0.2\n", ",nan\n"), "not 'nan'"),
            (lambda content: content[:-2], "cut short"),
            (lambda content: content + content.splitlines(True)[1], "twice"),
        ],
    )
    def test_a_damaged_table_is_refused(self, table, tmp_path, edit, message):
        table.write_text(edit(table.read_text()))
        with pytest.raises(ReportError, match=message):
            build_report(tmp_path)

    def test_lost_rows_are_noted(self, table, tmp_path):
        table.write_text("".join(table.read_text().splitlines(True)[:-1]))
        assert "does not have the rows that run.json lists for a" in notes_of(tmp_path)[0]

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda manifest: manifest | {"format_version": 2}, "version 2.*Upgrade"),
            (lambda manifest: manifest | {"runs": {}}, "lacks the run"),
            (lambda manifest: manifest | {"pieces": [{}]}, "damaged"),
            (lambda manifest: [], "damaged"),
        ],
    )
    def test_a_damaged_or_newer_manifest_is_refused(self, table, tmp_path, edit, message):
        (tmp_path / "run.json").write_text(json.dumps(edit(read_manifest(tmp_path))))
        with pytest.raises(ReportError, match=message):
            build_report(tmp_path)


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (text.significant, 0.09996, "0.100"),
        (text.significant, 12345, "12300"),
        (text.significant, 2e-7, "2.00e-07"),
        (text.nbytes, 0, "0 B"),
        (text.nbytes, 999_600, "1.00 MB"),
        (text.seconds, 0.9996, "1.0 s"),
        (text.seconds, 0.00123, "1.2 ms"),
        (text.factor, 1.0152, "1.015"),
        (text.factor, float("nan"), "–"),
    ],
)
def test_numbers(show, value, expected):
    assert show(value) == expected
