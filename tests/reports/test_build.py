import re
from base64 import b64encode
from hashlib import sha256

import folders
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from disks import files_in, size_limit
from folders import ANCHOR, CURVE, Page, continual, cost, fidelity, minimization

from fsdbench.estimators import FsdError
from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.render.terminal import print_report


def test_users_text_stays_text_and_the_page_stands_alone(tmp_path, capsys):
    name, message = r"_<script>$\bad{$ 'x' &amp; :smile:", "</li><iframe> [/bold] {{ 1 }} \x1b[2J"
    pieces = [fidelity(name, 2), minimization(name, CURVE), cost(name, 5000, processor="<i>CPU")]
    folders.write(tmp_path, *pieces, fidelity("NA", 3), folders.failed(fidelity("1e3", 1), message))
    print_report(build_report(tmp_path))
    page, printed = Page(tmp_path / "index.html"), capsys.readouterr().out
    html = (tmp_path / "index.html").read_text("utf-8")
    assert page.tags.isdisjoint({"iframe", "i", "link"})
    (script,) = re.findall(r"<script>(.*?)</script>", html, re.DOTALL)
    assert f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'" in html
    assert html.count("<script") == 1
    assert [link[:21] for link in page.links if link[0] != "#"] == ["data:image/png;base64"] * 4
    assert all(f'id="{link[1:]}"' in html for link in page.links if link[0] == "#")
    assert name in page.text
    assert message in page.text
    assert name in printed
    assert message.replace("\x1b", r"\x1b") in printed
    scores = pd.read_csv(tmp_path / "tables/fidelity_scores.csv", keep_default_na=False)
    assert set(scores["estimator"]) == {name, "NA"}


@pytest.mark.usefixtures("undrawn")
def test_the_page_says_how_the_data_was_read_and_how_good_the_anchor_is(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), anchors=[ANCHOR], score="R²", notes=["<b>x.csv"])
    page = Page(build_report(tmp_path).page)
    assert "<b>x.csv The anchor's R² on task 1 is 62.5% (test set)." in page.text


def test_a_chapter_has_a_heading_in_words_and_its_main_figure_unfolded(tmp_path):
    where = {"dataset": "resnet-cifar-subset-11f4de4b"}
    folders.write(tmp_path, fidelity("a", 2, **where), cost("a", 5000, **where))
    page = BeautifulSoup(build_report(tmp_path).page.read_text("utf-8"), "html.parser")
    words, _, small_print = page.select_one("#study-1 h2").stripped_strings
    assert words == "ResNet-18 on CIFAR, a subset"
    assert small_print == "resnet-cifar-subset-11f4de4b, quick profile, euclidean distance"
    shown = [name.text for name in page.select("details[open] figure .file")]
    assert "figures/figure-3a.pdf" in shown
    assert "figures/cost.pdf" not in shown


def test_the_fullest_profile_leads_and_a_redraw_changes_nothing(tmp_path):
    folders.write(tmp_path, fidelity("a", 2), fidelity("a", 3, profile="standard"))
    assert [c.studies[0].profile for c in read_chapters(tmp_path)] == ["standard", "quick"]
    build_report(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    assert tmp_path / "figures/figure-3a--digits-quick-euclidean.pdf" in before
    build_report(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()} == before


def test_only_the_figures_of_a_changed_table_are_drawn_again(tmp_path, monkeypatch):
    build_report(folders.write(tmp_path, fidelity("a", 2), folders.cost("a", 2000)))
    drawn = []
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda _, out, __: drawn.append(out.name))
    build_report(folders.write(tmp_path, fidelity("a", 3)))
    assert "figure-3a" in drawn
    assert "cost" not in drawn


def test_a_users_files_stay_and_a_full_disk_keeps_the_earlier_report(tmp_path):
    build_report(folders.write(tmp_path, fidelity("a", 2)))
    names = ["figures/figure-3a--edited.pdf", "figures/figure-3b.png", "exports/table-1.tex"]
    names += ["index.html", "tables/fidelity_scores.csv", "tables/cost_scores.csv"]
    for name in names:
        (tmp_path / name).write_text("mine")
    report = build_report(folders.write(tmp_path, fidelity("a", 3)))
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}
    assert report.page == tmp_path / "index.new.html"
    assert "fidelity_scores.new.csv" in str(report.summary)
    scores = pd.read_csv(tmp_path / "tables/fidelity_scores.new.csv")
    assert list(scores["factor"]) == pytest.approx([3])

    before = files_in(folders.write(tmp_path, fidelity("a", 4)))
    with pytest.raises(FsdError, match=r"figure-3a\.p..: File too large"), size_limit(15000):
        build_report(tmp_path)
    assert files_in(tmp_path) == before


def test_a_folder_of_failures_still_gets_its_page(tmp_path):
    folders.write(tmp_path, folders.failed(fidelity("a", 1), "It broke."))
    assert "a (fidelity, seed 1): It broke." in Page(build_report(tmp_path).page).text


def test_any_distance_and_any_learner_get_a_report(tmp_path):
    """The learner takes all tasks at once, so it has no accuracy before the last."""
    distance = "My_L1.v2"
    learned = continual(
        "my-joint", [[None], [97, 99]], distance=distance, run={"penalty_distance": distance}
    )
    pieces = [fidelity("a", 2), fidelity("a", 3, distance=distance), *learned]
    page = Page(build_report(folders.write(tmp_path, *pieces)).page)
    assert f"digits, quick profile, {distance} distance" in page.text
    assert f"Continual learning, quick profile, {distance} distance" in page.text
    assert "my-joint" in page.text
    assert "98.00 (1)" in page.text
    assert len(list(tmp_path.glob("figures/figure-3a*.png"))) == 4
    scores = pd.read_csv(tmp_path / "tables/fidelity_scores.csv").set_index("distance")
    assert scores["factor"].to_dict() == pytest.approx({"euclidean": 2, distance: 3})
