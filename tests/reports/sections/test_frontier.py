import pandas as pd
from digits import ROOT

from fsdbench.reports.core.chapter import StudyChapter
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.render.theme import themed
from fsdbench.reports.sections.frontier import frontier_figure


def test_every_axis_has_two_ticks_to_read_a_value_by():
    chapters = read_chapters(ROOT / "docs/results", StudyChapter)
    studies = [s for chapter in chapters for s in chapter.studies if "frontier" in s.tables]
    assert len(studies) > 1
    for study in studies:
        with themed():
            panels = frontier_figure(study).axes
        for axis in (axis for axes in panels for axis in (axes.xaxis, axes.yaxis)):
            assert pd.Series(axis.get_ticklocs()).between(*axis.get_view_interval()).sum() >= 2
