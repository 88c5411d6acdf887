"""The manual's examples run, its tables are up to date, and its links lead somewhere."""

import re
import runpy
from functools import cache

import pandas as pd
import pytest
from digits import ROOT

from fsdbench.estimators import create, load_plugin, true_fsd
from fsdbench.estimators.checks.conformance import check

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


def test_the_readmes_penalty_holds_the_fsd_down(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reached = []
    for code in (example("README.md"), example("README.md").replace("+ 10 *", "+ 0 *")):
        exec(code, names := {})
        reached.append(true_fsd(names["anchor"], names["model"], names["data"]))
    assert 0 < reached[0] < reached[1] / 3


def test_the_repair_keeps_the_zeros_and_removes_most_of_the_drift(capsys):
    exec(example("docs/repair.md"), names := {})
    pruned, repaired = map(float, re.findall(r"FSD ([\d.]+)", capsys.readouterr().out))
    assert repaired < pruned / 10
    assert names["model"][0].weight.eq(0).float().mean() == pytest.approx(0.8)


def test_running_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example("docs/running.md"), names := {})
    assert set(names["scores"]["label"]) == {"ntk", "ewc"}
    assert b"/Type3" not in (tmp_path / "ntk.pdf").read_bytes()


def test_every_page_is_in_the_index():
    index = (ROOT / "README.md").read_text("utf-8").partition("## The manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_the_tables_of_results_are_up_to_date():
    with_tables = runpy.run_path(ROOT / "docs/tables.py")["with_tables"]
    # The stored scores, since scoring the folder again takes many seconds.
    read = cache(lambda name: pd.read_csv(ROOT / f"docs/results/tables/{name}.csv"))
    for page in PAGES:
        text = page.read_text("utf-8")
        assert text == with_tables(text, read), f"{page.name}: run `python docs/tables.py`"


def test_the_example_plugin_conforms(tmp_path):
    (tmp_path / "first_rows.py").write_text(example("docs/adding-an-estimator.md"))
    load_plugin(tmp_path / "first_rows.py")
    assert {finding.status for finding in check(create("first-rows"))} == {"passed"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
