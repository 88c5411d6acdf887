"""The figures, the page and the terminal, for learning task after task."""

import io

import folders
import pandas as pd
import pytest
from folders import Page, continual, toy, tuning, uncertainty
from rich.console import Console

from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.render import terminal
from fsdbench.reports.render.theme import themed
from fsdbench.reports.sections.continual.figures import accuracy_bytes_figure, figure_2, figure_5
from fsdbench.reports.sections.continual.toy import uncertainty_figure

MATRIX = [[90], [80, 100]]
CURVES = [[(-1, 0)], [(1, 1)]], [[(-2, 0), (2, 0)], [(-2, -2), (2, 2)]]
PLANE = [("data", 1, 0.2, 0.3, 0), ("data", 2, 0.7, 0.8, 1)] + [
    ("prediction", task, x, y, (x + 2 * y) / 4)
    for task in (1, 2)
    for x in (0, 1, 2)
    for y in (0, 1)
]


def chapter_of(folder, *pieces):
    (chapter,) = read_chapters(folders.write(folder, *pieces))
    return chapter


def test_the_figures_show_the_means_over_seeds_and_say_of_what(tmp_path):
    data = {"dataset": "split-mnist-5k"}
    chapter = chapter_of(
        tmp_path,
        *continual("a", MATRIX, **data),
        *continual("a", [[90], [70, 98]], seed=2, nbytes=3000, **data),
        *continual("joint", [[None], [97, 99]], **data),
        *continual("lost", MATRIX, diverged=True, **data),
    )
    storage, tasks = figure_2(chapter.studies[0]), figure_5(chapter.studies[0])
    assert [list(axes.lines[0].get_ydata()) for axes in storage.axes] == [[2, 4], [2000, 4000]]
    assert [label.get_text() for label in tasks.axes[0].get_yticklabels()] == ["joint", "a"]
    assert tasks.axes[0].images[0].get_array().tolist() == [[97, 99], [75, 99]]
    assert {storage.get_suptitle(), tasks.get_suptitle()} == {
        "split-mnist-5k (a stand-in), not Split CIFAR, quick profile, tuned distance, "
        "seeds 1, 2, or fewer"
    }
    (panel,) = accuracy_bytes_figure(chapter).axes
    front, muted, *named = (line.get_xydata().tolist() for line in panel.lines[:4])
    assert (front, muted) == ([[4000, 100 - 87]], [])
    assert named == [[[4000, 100 - 87]], [[2000, 100 - 98]]]
    assert panel.yaxis.get_major_formatter()(13) == "87"
    assert "a stand-in" in panel.get_title("left")


def test_long_names_in_figure_2_do_not_overlap(tmp_path):
    names = [f"method-{index}[epochs=80,first_epochs=80]" for index in range(14)]
    chapter = chapter_of(tmp_path, *(one for name in names for one in continual(name, MATRIX)))
    with themed():
        figure = figure_2(chapter.studies[0])
        figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.texts]
        assert len(boxes) == len(names)
        assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(names)


def test_the_plane_is_upright_and_shows_only_the_data_learned_so_far(tmp_path):
    (study,) = chapter_of(
        tmp_path, uncertainty("a", PLANE), uncertainty("a", PLANE, seed=2)
    ).studies
    figure = uncertainty_figure(study)
    first, second, _ = figure.axes
    assert first.collections[0].get_array().tolist() == [[0, 0.25, 0.5], [0.5, 0.75, 1]]
    assert [sum(len(one.get_xdata()) for one in axes.lines) for axes in (first, second)] == [1, 2]
    assert figure.get_suptitle().endswith("seed 1")


def test_users_text_stays_text_and_a_redraw_changes_nothing(tmp_path, capsys):
    name = r"_<script>$\bad{$ &amp; [/bold] {{ 1 }}"
    hostile = {"network": "<iframe>\x1b[2J", "scenario": "<i>$_$", "penalty_distance": "<link>"}
    folders.write(
        tmp_path,
        *continual(name, MATRIX, dataset="../<i>$^$", run=hostile),
        toy(name, *CURVES),
        uncertainty(name, PLANE),
        tuning(name, [(1, "<link>", None, 90)]),
    )
    terminal.print_report(build_report(tmp_path))
    page, printed = Page(tmp_path / "index.html"), capsys.readouterr().out
    assert page.tags.isdisjoint({"iframe", "i", "link"})
    assert (tmp_path / "index.html").read_text("utf-8").count("<script") == 1  # For sorting.
    assert [link[:21] for link in page.links if link[0] != "#"] == ["data:image/png;base64"] * 5
    assert name in page.text
    assert name in printed
    assert "\x1b" not in printed
    for table in ("continual", "toy", "tuning"):
        assert list(pd.read_csv(tmp_path / f"tables/{table}_scores.csv")["label"]) == [name]

    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    build_report(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("pieces", "figures", "words"),
    [
        (continual("a", MATRIX)[:1], {"accuracy-bytes"}, "90.00 (1)"),
        (continual("a", MATRIX)[1:], {"figure-2", "figure-5"}, "Figure 5."),
        (continual("a", MATRIX, diverged=True), set(), "diverged (1)"),
        ([folders.failed(one, "Broke.") for one in continual("a", MATRIX)], set(), "Broke."),
        ([tuning("a", [(1, "", None, None)])], set(), "1 tried, 1 diverged"),
        ([toy("a", CURVES[0], [])], {"figure-1"}, "No function after task 2"),
        ([uncertainty("a", PLANE[:2])], set(), "Continual learning"),
        (
            [uncertainty("a", PLANE, profile=profile) for profile in ("quick", "paper")],
            {"uncertainty", "uncertainty--toy-plane-quick-tuned"},
            "Continual learning, paper profile",
        ),
    ],
)
def test_any_one_table_makes_a_report(tmp_path, pieces, figures, words):
    report = build_report(folders.write(tmp_path, *pieces))
    terminal.print_report(report)
    assert {path.stem for path in tmp_path.glob("figures/*")} == figures
    assert words in Page(report.page).text
    assert {chapter.kind for chapter in read_chapters(tmp_path)} == {"continual"}


def test_a_narrow_terminal_cuts_no_number_short(tmp_path, monkeypatch):
    runs = [
        continual("a[a-long-option=a-long-value]", MATRIX, dataset=f"data-{n}", diverged=True)[0]
        for n in range(7)
    ]
    console = Console(file=io.StringIO(), width=80, markup=False)
    monkeypatch.setattr(terminal, "plain_console", lambda: console)
    terminal.print_report(build_report(folders.write(tmp_path, *runs)))
    assert console.file.getvalue().count("diverged (1)") == 7
    assert "…" not in console.file.getvalue()
