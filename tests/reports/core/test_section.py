"""Adding a section with one file, and tables that have none."""

import sys

import folders
import pandas as pd
import pytest
from folders import Page, fidelity, piece

from fsdbench.estimators import FsdError
from fsdbench.harness.runs.results import held_pieces
from fsdbench.reports import open_results, sections
from fsdbench.reports.build import build_report
from fsdbench.reports.folder.reading import read_rows
from fsdbench.reports.folder.schema import SECTIONS
from fsdbench.reports.render.terminal import print_report

SPREAD = '''
"""How far each estimator's values spread."""

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.tables import TextTable, method_table, plain


def spread_table(study: Study) -> TextTable:
    return method_table(study.scores["spread"], {"Mean": plain("value")}, by="value")


def spread_figure(study: Study) -> Figure:
    figure, scores = Figure(), study.scores["spread"]
    figure.subplots().barh(scores["name"], scores["value"])
    return figure


class Spread(Section):
    name = "spread"
    title = "How far do the values spread?"
    raw_tables = (RawTable("spread", {"value": float}),)
    tables = (Output("spread", spread_table, "The mean value"),)
    figures = (Output("spread", spread_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        return study.tables["spread"].groupby(GROUP, as_index=False)["value"].mean()
'''


@pytest.fixture
def add_section(tmp_path_factory, monkeypatch):
    """Puts a module into `reports.sections` for the next look-up to find, and gives its folder."""
    folder = tmp_path_factory.mktemp("sections")
    monkeypatch.setattr(sections, "__path__", [*sections.__path__, str(folder)])

    def add(source):
        (folder / "spread.py").write_text(source, encoding="utf-8")
        monkeypatch.setattr(SECTIONS, "_package", sections.__name__)
        monkeypatch.setattr(SECTIONS, "_failures", [])
        return folder

    yield add
    sys.modules.pop("fsdbench.reports.sections.spread", None)


def spread(label, *values, **keywords):
    return piece("spread", label, [{"value": value} for value in values], **keywords)


def test_one_file_gives_scores_a_table_a_figure_and_exports(add_section, tmp_path, capsys):
    add_section(SPREAD)
    folders.write(tmp_path, spread("a", 1, 3), spread("a", 8, seed=2), spread("b", 0.5))
    print_report(build_report(tmp_path))
    scores = pd.read_csv(tmp_path / "tables/spread_scores.csv")
    assert scores[["name", "value"]].values.tolist() == [["a", 4], ["b", 0.5]]
    page = Page(tmp_path / "index.html")
    assert "How far do the values spread?" in page.text
    assert "figures/spread.pdf" in page.text
    assert "b lack seeds that other methods have" in page.text
    exported = (tmp_path / "exports/spread.md").read_text("utf-8")
    assert exported.startswith("The mean value. On digits; quick profile")
    assert "| b | 0.500 |\n| a | 4.00 |" in exported
    assert "4.00" in capsys.readouterr().out


@pytest.mark.usefixtures("undrawn")
def test_a_template_beside_the_module_lays_the_section_out(add_section, tmp_path):
    template = "<h3>{{ subject.dataset }} at a glance</h3>{{ table(tables.spread) }}"
    (add_section(SPREAD) / "spread.jinja").write_text(template)
    page = Page(build_report(folders.write(tmp_path, spread("a", 7, dataset="<i>"))).page)
    assert "<i> at a glance" in page.text
    assert "7.00" in page.text


def test_a_sections_columns_are_checked(add_section, tmp_path):
    folders.write(tmp_path, spread("a", "wide"))
    add_section(SPREAD)
    with pytest.raises(FsdError, match=r"spread\.csv, line 2: value must be a finite number"):
        build_report(tmp_path)


def test_a_key_error_in_a_score_is_not_taken_for_no_score(add_section, tmp_path):
    add_section(SPREAD.replace('["value"].mean()', '["absent"].mean()'))
    with pytest.raises(KeyError, match="absent"):
        open_results(folders.write(tmp_path, spread("a", 1))).table("spread_scores")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "spread"', 'name = "cost"', "The section name 'cost' is taken"),
        ('RawTable("spread"', 'RawTable("cost"', "More than one raw table is named 'cost'"),
        ("import pandas", "import no_pandas", r"sections\.spread failed to import.*no_pandas"),
    ],
)
def test_a_taken_name_or_a_broken_module_stops_the_report(add_section, tmp_path, old, new, message):
    folders.write(tmp_path)
    add_section(SPREAD.replace(old, new))
    with pytest.raises(FsdError, match=message):
        build_report(tmp_path)


@pytest.mark.usefixtures("undrawn")
def test_a_table_with_no_section_is_kept_and_mentioned(tmp_path, capsys):
    folders.write(tmp_path, spread("a", 1, 3), fidelity("a", 2))
    folders.write(tmp_path, spread("b", 5), folders.failed(spread("c", 1), "It broke."))
    assert [row["value"] for row in read_rows(tmp_path, "spread")] == ["1", "3", "5"]
    assert sorted(name for name, _ in held_pieces(tmp_path)) == ["fidelity", "spread", "spread"]
    print_report(build_report(tmp_path))
    for shown in (Page(tmp_path / "index.html").text, capsys.readouterr().out):
        assert "tables/spread.csv has 3 of this study's rows, but no section" in shown
        assert "c (spread, seed 1): It broke." in shown
