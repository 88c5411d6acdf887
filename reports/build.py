"""From a result folder's raw tables to its scores, figures, exports and page."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from fsdbench.reports.claims.checks import HOW_JUDGED, check_claims, claims_table, tally
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.closing import Brief, Place, everything, one_screen
from fsdbench.reports.core.notes import Note
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.core.section import Section, all_sections
from fsdbench.reports.core.subjects import Subject, draw, fingerprint, require_methods, studies_of
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.folder.reading import read_manifest
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.captions import origin
from fsdbench.reports.render.files import Drawn, OutputFiles
from fsdbench.reports.render.page import Part, render_beside, render_page, split_at_headings
from fsdbench.reports.render.style import FigureStyle
from fsdbench.reports.render.tables import Printed, Styled, TextTable
from fsdbench.reports.render.terminal import Report
from fsdbench.reports.sections.leaderboard import overview_table

_OVERVIEW = (
    "The best estimator on each data set. To measure, it has the lowest factor: the typical ratio "
    "between estimate and truth. To penalize, it holds the true FSD lowest while a second task is "
    "learned. A lead may be small; each leaderboard says how clear it is."
)


def build_report(
    folder: Path, style: FigureStyle | None = None, latest: Collection[Place] = ()
) -> Report:
    """Write everything that follows from the raw tables. Those and `run.json` are only read.

    No file of the user's is replaced or removed, and a full disk leaves the earlier report whole.
    A figure is drawn again only if something that it shows has changed.

    Args:
        folder: A result folder.
        style: Choices for the figures.
        latest: Where a run has just added results. The terminal's summary is about these.
    """
    style = style or FigureStyle()
    chapters, sections, files = read_chapters(folder), all_sections(), OutputFiles(folder, style)
    studies = [study for chapter in chapters for study in chapter.studies]
    require_methods(style, studies)
    for section in sections:
        scores = [study.scores[section.name] for study in studies if section.name in study.scores]
        files.add_scores(section.scores_name, scores)

    shown, briefs = {}, []
    for index, chapter in enumerate(chapters):
        number = sum(other.kind == chapter.kind for other in chapters[: index + 1])
        html, parts, brief = _show_chapter(chapter, id_ := f"{chapter.kind}-{number}", files)
        shown[id_] = chapter, html, parts
        briefs.append(brief)

    closing = list[Printed]()
    claims = check_claims(studies)
    table = claims_table(claims)
    files.add_scores("claims", [claims])
    files.add_table(
        "claims", "", table, f"The papers' claims beside our measurements. {HOW_JUDGED}"
    )
    if claims["measured"].any():
        closing.append(f"Checks of the papers' claims: {tally(claims)}.")

    if (overview := overview_table(studies)) is not None:
        files.add_table("overview", "", overview, _OVERVIEW)
    values: dict[str, object] = {"overview": overview, "overview_caption": _OVERVIEW}
    values |= {"claims_table": table, "tally": tally(claims), "how_judged": HOW_JUDGED}
    page = render_page(read_manifest(folder), chapters=shown, claims=claims, **values)
    contents = files.contents | {"index.html": page}
    written = OwnedFiles(folder, REPORT_RECORD, unrecorded=contents).replace_all(contents)
    closing += [Styled(note, "yellow") for note in written.notes]
    summary, details = (
        ["", *part, *closing] for part in (one_screen(briefs, latest), everything(briefs))
    )
    return Report(written.paths["index.html"], summary, details)


def _show_chapter(chapter: Chapter, id_: str, files: OutputFiles) -> tuple[str, list[Part], Brief]:
    """Add its files. Returns its HTML, the parts of that, and what the terminal shows of it."""
    above, below = list[Part](), list[Part]()
    briefs, all_tables = list[list[Printed]](), list[Printed]()
    for section in chapter.sections:
        for index, subject in enumerate(section.subjects(chapter)):
            tables = _make_tables(chapter, section, subject, files)
            figures = _make_figures(section, subject, files)
            values = {"chapter": chapter, "subject": subject, "tables": tables, "figures": figures}
            html = render_beside(type(section), section.name, section=section, **values)
            name = f"{id_}-{section.name}{index or ''}"
            (above if section.position < 0 else below).extend(
                split_at_headings(html, name, section.unfolded)
            )
            briefs.append(list(section.brief(subject)))
            all_tables += tables.values()
    html = render_beside(type(chapter), "chapter", chapter=chapter, above=above, below=below)
    return html, above + below, Brief(chapter, list(filter(None, briefs)) or [all_tables])


def _make_figures(section: Section, subject: Subject, files: OutputFiles) -> dict[str, Drawn]:
    inputs, figures = fingerprint(section, subject) if section.figures else "", {}
    for output in section.figures:
        make = partial(draw, section, output, subject)
        if drawn := files.add_figure(output.name, subject.slug, inputs, make):
            figures[output.name] = drawn
    return figures


def _make_tables(
    chapter: Chapter, section: Section, subject: Subject, files: OutputFiles
) -> dict[str, TextTable]:
    """Those that have a caption are exported, with all that it takes for them to stand alone."""
    tables = {}
    for name, make, caption in section.tables:
        if (table := make(subject)) is None:
            continue
        tables[name] = table
        studies = [
            s for s in studies_of(subject) if s.dataset in table.datasets or not table.datasets
        ]
        if caption and (measured := [study for study in studies if section.rows(study)]):
            rows = [frame for study in measured for frame in section.rows(study)]
            sentences = [f"{caption}.", origin(measured, rows), *chapter.facts(section.source)]
            noted = _with_notes(table, chapter.notes, studies)
            files.add_table(name, subject.slug, noted, " ".join(sentences))
    return tables


def _with_notes(table: TextTable, notes: list[Note], studies: list[Study]) -> TextTable:
    """With the page's cautions and failures that are about its data sets and methods."""
    datasets = [study.dataset for study in studies]
    # A name may go on with what differs between the runs of its label.
    labels = [label for line in table.lines for label in (line.name, line.name.partition(" (")[0])]
    footnotes = [
        f"Of this run: {note.text}"
        for note in notes
        if note.kind in ("failed", "caution") and note.concerns(datasets, labels)
    ]
    return replace(table, footnotes=[*table.footnotes, *footnotes])
