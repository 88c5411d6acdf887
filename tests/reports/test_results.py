"""`open_results`, and the choices that an author has for a figure."""

import folders
import pytest
from disks import files_in
from folders import CURVE, cost, fidelity, minimization
from matplotlib.text import Text

from fsdbench.estimators import FsdError
from fsdbench.harness.cli import main
from fsdbench.reports import open_results
from fsdbench.reports.build import build_report
from fsdbench.reports.render.methods import look
from fsdbench.reports.render.theme import FigureStyle
from fsdbench.reports.sections.fidelity import Fidelity

FACTORS = {"ntk": 2, "bgln-s": 1 / 3, "bgln-d": 5, "a[k=1]": 1.01}


@pytest.fixture
def folder(tmp_path):
    pieces = [fidelity(label, factor) for label, factor in FACTORS.items()]
    pieces += [piece for n in FACTORS for piece in (minimization(n, CURVE), cost(n, 5000))]
    return folders.write(tmp_path / "results", *pieces, fidelity("other", 7, dataset="words"))


def words_of(figure):
    return " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n[", "[")


def test_tables_need_no_report_and_nothing_is_written(folder):
    before, results = files_in(folder), open_results(str(folder))
    ratios = results.table("fidelity_scores").set_index("label")["ratio"].to_dict()
    assert ratios == pytest.approx(FACTORS | {"other": 7})
    assert len(results.table("fidelity")) == 60
    assert all(len(results.table(name)) for name in results.tables)
    assert "a[k=1]" in results._repr_html_()
    assert files_in(folder) == before


def test_a_figure_or_a_table_scores_only_what_it_shows(folder, monkeypatch):
    scored, score = [], Fidelity.score
    monkeypatch.setattr(
        Fidelity, "score", lambda self, study: scored.append(study.dataset) or score(self, study)
    )
    results = open_results(folder)
    for name in ("fidelity", "cost_scores"):
        results.table(name)
    for name in ("figure-3a", "figure-3a-ratio", "figure-3a-paper"):
        results.figure(name)
    assert scored == []
    for name in ("fidelity", "leaderboard"):
        results.export(name, dataset="words", estimators=["other"])
    assert scored == ["words"]


def test_a_name_may_be_given_to_a_method_of_another_chapter(folder):
    folders.write(folder, *folders.continual("si", [[90], [80, 100]]))
    figure = open_results(folder).figure("cost", names={"si": "SI", "ntk": "Tangent"})
    assert "Tangent" in words_of(figure)


@pytest.mark.parametrize(
    "name",
    ["figure-3a", "figure-3a-ratio", "figure-3a-paper", "figure-3b", "figure-3b-paper", "cost"],
)
def test_an_authors_choices(folder, name):
    choices = {"estimators": ["ntk", "a[k=1]"], "names": {"ntk": "Tangent $5"}}
    figure = open_results(folder).figure(name, columns=1, stamp=False, **choices)
    words = words_of(figure)
    assert r"Tangent \$5" in words
    assert "a[k=1]" in words
    assert not [word for word in ("ntk", "bgln", "profile") if word in words]
    assert figure.get_figwidth() == 3.4


def test_the_ratios_and_the_papers_panel(folder):
    results = open_results(folder)
    axes = results.figure("figure-3a-ratio").axes[0]
    for label, dots in zip(axes.get_yticklabels(), axes.collections, strict=True):
        assert list(dots.get_offsets()[:, 0]) == pytest.approx([FACTORS[label.get_text()]] * 12)
    (axes,) = results.figure("figure-3a-paper").axes
    assert [text.get_text() for text in axes.get_legend().texts[1:]] == ["ntk", "bgln-s", "bgln-d"]


def test_a_figure_is_of_the_data_that_has_the_methods(folder):
    results = open_results(folder)
    assert "digits, quick" in words_of(results.figure("figure-3a"))
    assert "words, quick" in words_of(results.figure("figure-3a", dataset="words"))
    assert "words, quick" in words_of(results.figure("figure-3a", estimators=["other"]))


@pytest.mark.parametrize(
    ("name", "choices", "message"),
    [
        ("figure-7", {}, "Choose from: cost"),
        ("figure-5", {}, "no results for figure-5. Run `fsdbench run continual"),
        ("figure-3a", {"estimators": ["ntk", "other"]}, "of other for figure-3a on digits"),
        ("figure-3a", {"estimators": ["nkt"]}, "no results of nkt .* mean 'ntk'"),
        ("figure-3a", {"estimators": ["a[k=1|2]"]}, r"no results of a\[k=2\] for"),
        ("figure-3a", {"dataset": "digit"}, "no results on digit, only: digits"),
        ("figure-3a", {"colors": {"nkt": "red"}}, "no results of 'nkt'"),
        ("figure-3a", {"colors": {"ntk": "reed"}}, "colour of ntk"),
        ("figure-3b-paper", {}, "Choose its methods with --estimators"),
        ("figure-3a", {"panel": "ntk"}, "Only frontier has panels"),
        ("figure-3a", {"names": {"nkt": "N"}}, "no results of 'nkt'"),
        ("figure-3a", {"estimators": "ntk"}, "a list of labels"),
        ("figure-3a", {"columns": 3}, "1 or 2 columns"),
    ],
)
def test_a_wrong_choice_is_named(folder, name, choices, message):
    with pytest.raises(FsdError, match=message):
        open_results(folder).figure(name, **choices)


def test_an_error_says_why_a_method_was_skipped(folder):
    folders.write(folder, folders.skipped(fidelity("picky", 1), "It needs ReLUs."))
    with pytest.raises(FsdError, match=r"picky was skipped: It needs ReLUs\."):
        open_results(folder).figure("figure-3a", estimators=["picky"])


def test_a_stamp_tells_of_published_rows_from_other_networks(tmp_path):
    published = fidelity("ntk", 2)
    published.origin["published"] = True
    for row in published.rows:
        row["true_fsd"] *= 1.1
    results = open_results(folders.write(tmp_path, published, fidelity("mine", 3)))
    assert "On other networks: ntk." in words_of(results.figure("figure-3a"))
    assert "other networks" not in words_of(results.figure("figure-3a", estimators=["mine"]))


def test_a_panels_factor_is_that_of_the_scores(tmp_path):
    pieces = [fidelity("a", factor, seed=seed) for seed, factor in enumerate([1.5, 1 / 4, 8])]
    pieces[0].rows[0]["estimate"] = 0.0
    for piece, fits in zip(pieces, (1, 3, 2), strict=True):
        piece.rows[:] = [
            row | {"fit": fit, "estimate": row["estimate"] * 3**fit}
            for fit in range(fits)
            for row in piece.rows
        ]
    results = open_results(folders.write(tmp_path, *pieces))
    (factor,) = results.table("fidelity_scores")["factor"]
    assert f"factor {factor:.3g}" in words_of(results.figure("figure-3a"))


def test_colours_are_the_users_or_else_differ_between_plugins(tmp_path):
    plugins = [f"plugin-{letter}" for letter in "abhk"]
    assert len({look(name).color for name in plugins}) < 4
    folder = folders.write(tmp_path, *(fidelity(name, 2) for name in [*plugins, "ntk", "ewc"]))
    figure = open_results(folder).figure(
        "figure-3a-paper", estimators=[*plugins, "ntk", "ewc"], colors={"ntk": "crimson"}
    )
    legend = figure.axes[0].get_legend()
    colors = {
        t.get_text(): x.get_color() for t, x in zip(legend.texts, legend.get_lines(), strict=True)
    }
    assert (colors["ntk"], colors["ewc"]) == ("crimson", look("ewc").color)
    assert len(set(colors.values())) == len(colors)


def test_an_estimators_variants_differ_in_one_panel(tmp_path):
    pieces = [fidelity(f"mine[size={size}]", size, estimator="mine") for size in (1, 2, 3)]
    results = open_results(folders.write(tmp_path, *pieces))
    _, *lines = results.figure("figure-3a-paper", estimators=["mine"]).axes[0].lines
    assert len({x.get_color() for x in lines}) == len({x.get_marker() for x in lines}) == 3


def test_the_commands(tmp_path):
    folder = folders.write(tmp_path / "results", *(fidelity(*item) for item in FACTORS.items()))

    def status(*words):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, words)))
        return caught.value.code

    choices = ["--estimators", "ntk,a[k=1]", "--name", "a[k=1]=Ours, k=1", "--no-stamp"]
    choices += ["--color", "a[k=1]=#123456"]
    drawing = ["figure", "figure-3a", folder, *choices, "--out", out := tmp_path / "mine.svg"]
    assert status(*drawing) == status("report", folder, *choices, "--svg") == 0
    for text in (path.read_text("utf-8") for path in (out, folder / "figures/figure-3a.svg")):
        assert "Ours, k=1" in text
        assert "#123456" in text
        assert "bgln" not in text
    assert "bgln-s" in (folder / "exports/leaderboard.md").read_text("utf-8")
    out.write_text("edited")
    assert (status(*drawing), out.read_text()) == (2, "edited")


def test_only_what_changed_is_drawn_again(folder, monkeypatch):
    drawn = []

    def save(figure):
        drawn.append(words_of(figure))
        return (drawn[-1].encode(),) * 2

    def count(*style):
        drawn.clear()
        build_report(folder, *style)
        return len(drawn)

    monkeypatch.setattr("fsdbench.reports.build.png_and_pdf", save)
    assert [count(), count()] == [8, 0]
    folders.write(folder, fidelity("other", 8, dataset="words"))
    assert count() == 2
    assert "factor 8.00" in drawn[0]
    (folder / "figures/cost.pdf").unlink()
    assert [count(), count(FigureStyle(stamp=False))] == [1, 8]


def test_the_terminals_summary_is_of_the_latest_run_and_hides_no_failure(folder, undrawn):
    folders.write(folder, folders.failed(fidelity("bad", 1), "It broke."))
    report = build_report(folder, latest=[("fidelity", "quick", "words", "euclidean")])
    assert "Leaderboard: digits" not in str(report.summary)
    assert "It broke." in str(report.summary)
    assert "Leaderboard: digits" in str(report.details)
