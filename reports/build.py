"""From a result folder's raw tables to its scores, figures, exports and page."""

from dataclasses import replace
from pathlib import Path

from fsdbench.reports.claims.checks import HOW_JUDGED, check_claims, claims_table, tally
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.notes import Note
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.core.section import Section, all_sections
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.folder.reading import read_manifest
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.captions import origin
from fsdbench.reports.render.files import OutputFiles
from fsdbench.reports.render.page import render_beside, render_page
from fsdbench.reports.render.tables import Printed, Styled, TextTable
from fsdbench.reports.render.terminal import Report
from fsdbench.reports.render.theme import themed
from fsdbench.reports.sections.leaderboard import overview_table

_OVERVIEW = (
    "The best estimator on each data set. To measure, it has the lowest factor: the typical ratio "
    "between estimate and truth. To penalize, it holds the true FSD lowest while a second task is "
    "learned. A lead may be small; each leaderboard says how clear it is."
)


def build_report(folder: Path) -> Report:
    """Write everything that follows from the raw tables. Those and `run.json` are only read.

    No file of the user's is replaced or removed, and a full disk leaves the earlier report whole.

    Args:
        folder: A result folder.
    """
    chapters, sections, files = read_chapters(folder), all_sections(), OutputFiles()
    studies = [study for chapter in chapters for study in chapter.studies]
    for section in sections:
        scores = [study.scores[section.name] for study in studies if section.name in study.scores]
        files.add_scores(section.scores_name, scores)

    shown, summary = {}, list[Printed]([""])
    for index, chapter in enumerate(chapters):
        html, brief = _show_chapter(chapter, files)
        number = sum(other.kind == chapter.kind for other in chapters[: index + 1])
        shown[f"{chapter.kind}-{number}"] = chapter, html
        summary[:0] = brief  # The first chapter comes last, where the terminal leaves it in view.

    claims = check_claims(studies)
    table = claims_table(claims)
    files.add_scores("claims", [claims])
    files.add_table(
        "claims", "", table, f"The papers' claims beside our measurements. {HOW_JUDGED}"
    )
    if claims["measured"].any():
        summary.append(f"Checks of the papers' claims: {tally(claims)}.")

    if (overview := overview_table(studies)) is not None:
        files.add_table("overview", "", overview, _OVERVIEW)
    values: dict[str, object] = {"overview": overview, "overview_caption": _OVERVIEW}
    values |= {"claims_table": table, "tally": tally(claims), "how_judged": HOW_JUDGED}
    page = render_page(read_manifest(folder), chapters=shown, claims=claims, **values)
    contents = files.contents | {"index.html": page}
    written = OwnedFiles(folder, REPORT_RECORD, unrecorded=contents).replace_all(contents)
    summary += [Styled(note, "yellow") for note in written.notes]
    return Report(written.paths["index.html"], summary)


def _show_chapter(chapter: Chapter, files: OutputFiles) -> tuple[str, list[Printed]]:
    """Add its files. Returns its HTML, and what the terminal shows of it."""
    above, below = list[str](), list[str]()
    briefs, all_tables = list[Printed](), list[Printed]()
    for section in chapter.sections:
        for subject in section.subjects(chapter):
            tables = _make_tables(chapter, section, subject, files)
            with themed():
                figures = {
                    output.name: files.add_figure(output.name, subject.slug, figure)
                    for output in section.figures
                    if (figure := output.make(subject)) is not None
                }
            values = {"chapter": chapter, "subject": subject, "tables": tables, "figures": figures}
            html = render_beside(type(section), section.name, section=section, **values)
            (above if section.position < 0 else below).append(html)
            briefs[:0] = section.brief(subject)
            all_tables += tables.values()
    notes = [
        Styled(f"{note.kind.capitalize()}: {note.text}", "red" if note.kind == "failed" else None)
        for note in chapter.notes
    ]
    title = Styled(chapter.terminal_title, "bold")
    html = render_beside(type(chapter), "chapter", chapter=chapter, above=above, below=below)
    return html, ["", title, *(briefs or all_tables), *notes]


def _make_tables(
    chapter: Chapter, section: Section, subject: Study | Chapter, files: OutputFiles
) -> dict[str, TextTable]:
    """Those that have a caption are exported, with all that it takes for them to stand alone."""
    tables = {}
    for name, make, caption in section.tables:
        if (table := make(subject)) is None:
            continue
        tables[name] = table
        studies = [subject] if isinstance(subject, Study) else subject.studies
        studies = [s for s in studies if s.dataset in table.datasets or not table.datasets]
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
