"""From a result folder's raw tables to its scores, figures, exports and page."""

import hashlib
import inspect
import json
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fsdbench.reports.claims.rules import HOW_JUDGED, claims_table, verdict_counts
from fsdbench.reports.claims.statements import check_claims
from fsdbench.reports.core.captions import captioned
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.core.section import (
    Output,
    Section,
    Subject,
    all_sections,
    draw,
    require_methods,
    studies_of,
)
from fsdbench.reports.core.selection import style_for
from fsdbench.reports.core.terminal_summary import (
    TableKey,
    TerminalChapter,
    every_chapter,
    one_screen,
)
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.folder.reading import read_manifest
from fsdbench.reports.render import markup
from fsdbench.reports.render.page import (
    Subsection,
    render_beside,
    render_page,
    split_at_headings,
    with_first_figure_open,
)
from fsdbench.reports.render.tables import Printed, Styled, TextTable
from fsdbench.reports.render.terminal import Report
from fsdbench.reports.render.theme import FigureStyle, png_and_pdf, svg, themed
from fsdbench.reports.sections.leaderboard import overview_table

_FIGURE_HASHES = ".fsdbench-figures"
"""The report's cache: for each figure, a hash of its files and of all that it was drawn from."""

_OVERVIEW = (
    "The best estimator on each data set. To measure, it has the lowest factor: the typical ratio "
    "between estimate and truth. To penalize, it holds the true FSD lowest while a second task is "
    "learned. A lead may be small; each leaderboard says how clear it is."
)


def build_report(
    folder: Path, style: FigureStyle | None = None, latest: Collection[TableKey] = ()
) -> Report:
    """Write everything that follows from the raw tables. Those and `run.json` are only read.

    No file of the user's is replaced or removed, and a full disk leaves the earlier report whole.
    A figure is drawn again only if something that it shows has changed.

    Args:
        folder: A result folder.
        style: Choices for the figures.
        latest: The tables that a run has just added to. The terminal's summary is about these.
    """
    style = style or FigureStyle()
    chapters, files = read_chapters(folder), _ReportFiles(folder, style)
    studies = [study for chapter in chapters for study in chapter.studies]
    require_methods(replace(style, names={**style.colors, **style.names}), studies)
    for section in all_sections():
        files.add_scores(section.scores_name, section.scores_in(studies))

    on_page, in_terminal = {}, []
    for index, chapter in enumerate(chapters):
        number = sum(other.kind == chapter.kind for other in chapters[: index + 1])
        html, parts, shown = _show_chapter(chapter, id_ := f"{chapter.kind}-{number}", files)
        on_page[id_] = chapter, html, parts
        in_terminal.append(shown)

    claims = check_claims(studies)
    table, counts = claims_table(claims), verdict_counts(claims)
    files.add_scores("claims", [claims])
    files.add_table(
        "claims", "", table, f"The papers' claims beside our measurements. {HOW_JUDGED}"
    )
    if (overview := overview_table(studies)) is not None:
        files.add_table("overview", "", overview, _OVERVIEW)
    page = render_page(
        read_manifest(folder),
        chapters=on_page,
        overview=overview,
        overview_caption=_OVERVIEW,
        claims=claims,
        claims_table=table,
        verdict_counts=counts,
        how_judged=HOW_JUDGED,
    )
    contents = files.contents | {"index.html": page}
    written = OwnedFiles(folder, REPORT_RECORD, unrecorded=contents).replace_all(contents)

    last_lines = list[Printed]()
    if claims["measured"].any():
        last_lines.append(f"Checks of the papers' claims: {counts}.")
    last_lines += [Styled(note, "yellow") for note in written.notes]
    return Report(
        written.paths["index.html"],
        summary=["", *one_screen(in_terminal, latest), *last_lines],
        details=["", *every_chapter(in_terminal), *last_lines],
    )


def _show_chapter(
    chapter: Chapter, id_: str, files: "_ReportFiles"
) -> tuple[str, list[Subsection], TerminalChapter]:
    """Add its files. Returns its HTML, the subsections of that, and what the terminal shows."""
    above, below = list[Subsection](), list[Subsection]()
    printed, all_tables = dict[str, list[Printed]](), list[Printed]()
    for section in chapter.sections:
        for index, subject in enumerate(section.subjects(chapter)):
            tables = _make_tables(chapter, section, subject, files)
            figures = files.add_figures(section, subject)
            values = {"chapter": chapter, "subject": subject, "tables": tables, "figures": figures}
            html = render_beside(type(section), section.name, section=section, **values)
            name = f"{id_}-{section.name}{index or ''}"
            (above if section.position < 0 else below).extend(
                split_at_headings(html, name, section.unfolded)
            )
            if lines := list(section.for_terminal(subject)):
                printed.setdefault(section.name, []).extend(lines)
            all_tables += tables.values()
    below = with_first_figure_open(below)
    html = render_beside(type(chapter), "chapter", chapter=chapter, above=above, below=below)
    return html, above + below, TerminalChapter(chapter, printed or {"": all_tables})


def _make_tables(
    chapter: Chapter, section: Section, subject: Subject, files: "_ReportFiles"
) -> dict[str, TextTable]:
    """Those that have a caption are exported, with all that it takes for them to stand alone."""
    tables = {}
    for name, make, caption in section.tables:
        if (table := make(subject)) is None:
            continue
        tables[name] = table
        if caption and (whole := captioned(table, caption, chapter, section, studies_of(subject))):
            files.add_table(name, subject.slug, *whole)
    return tables


class _SavedFigure(NamedTuple):
    stem: str
    png: bytes


class _ReportFiles:
    """The names and contents of a report's files, gathered before any is written.

    The first file of a name gets that name. Later ones add their subject's slug to it.
    """

    def __init__(self, folder: Path, style: FigureStyle) -> None:
        self.contents: dict[str, bytes] = {}
        self._folder, self._style = folder, style
        self._earlier_hashes = self._read(_FIGURE_HASHES).split()

    def add_scores(self, name: str, parts: list[pd.DataFrame]) -> None:
        """As one CSV file, if there are any."""
        if parts:
            text = pd.concat(parts).to_csv(index=False, lineterminator="\n", float_format="%.10g")
            self.contents[f"tables/{name}.csv"] = text.encode()

    def add_table(self, name: str, slug: str, table: TextTable, caption: str) -> None:
        """As Markdown and LaTeX."""
        stem = self._stem("exports/{}.md", name, slug)
        self.contents[f"exports/{stem}.md"] = markup.markdown(table, caption).encode()
        self.contents[f"exports/{stem}.tex"] = markup.latex(table, caption, stem).encode()

    def add_figures(self, section: Section, subject: Subject) -> dict[str, _SavedFigure]:
        """Each is drawn only if the folder does not have it, unedited and from the same inputs."""
        if not section.figures:
            return {}
        inputs, saved = _hash_of_inputs(section, subject, self._style), {}
        kinds = ["png", "pdf", "svg"] if self._style.svg else ["png", "pdf"]
        for output in section.figures:
            stem = self._stem("figures/{}.png", output.name, subject.slug)
            paths = [f"figures/{stem}.{kind}" for kind in kinds]
            files = [self._read(path) for path in paths]
            if _hash_of_figure(output, inputs, files) not in self._earlier_hashes:
                files = self._drawn(section, output, subject)
            if files:
                self.contents.update(zip(paths, files, strict=True))
                line = _hash_of_figure(output, inputs, files) + b"\n"
                self.contents[_FIGURE_HASHES] = self.contents.get(_FIGURE_HASHES, b"") + line
                saved[output.name] = _SavedFigure(stem, files[0])
        return saved

    def _drawn(self, section: Section, output: Output, subject: Subject) -> list[bytes]:
        """The figure in each format. Empty if there is nothing to draw."""
        with themed(style_for(self._style, section, subject)):
            if (figure := draw(section, output, subject)) is None:
                return []
            files = list(png_and_pdf(figure))
            if self._style.svg:
                files.append(svg(figure))
            return files

    def _read(self, name: str) -> bytes:
        return path.read_bytes() if (path := self._folder / name).is_file() else b""

    def _stem(self, pattern: str, name: str, slug: str) -> str:
        if pattern.format(name) not in self.contents:
            return name
        is_safe = re.fullmatch(r"[a-z0-9-]{1,100}", slug)
        return f"{name}--{slug if is_safe else hashlib.sha256(slug.encode()).hexdigest()[:12]}"


def _hash_of_figure(output: Output, inputs: bytes, files: list[bytes]) -> bytes:
    digest = hashlib.sha256(b"".join([output.name.encode(), inputs, *files]))
    return digest.hexdigest()[:16].encode()


def _hash_of_inputs(section: Section, subject: Subject, style: FigureStyle) -> bytes:
    """Changes with anything that could change the section's figures."""
    digest = hashlib.sha256(_hash_of_code() + Path(inspect.getfile(type(section))).read_bytes())
    digest.update(ascii(style_for(style, section, subject)).encode())
    for study in studies_of(subject):
        # With published rows, any table may change what the stamp says of other networks.
        is_alone = section.draws_source_only and not any(p.get("published") for p in study.pieces)
        digest.update(json.dumps([study.title, study.score, study.reductions]).encode())
        for name, table in study.tables.items():
            if is_alone and name != section.source:
                continue
            digest.update(json.dumps([name, *table.columns]).encode())
            digest.update(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    return digest.digest()


@cache
def _hash_of_code() -> bytes:
    root = Path(__file__).parent
    files = [path.read_bytes() for kind in ("*.py", "*.toml") for path in sorted(root.rglob(kind))]
    return hashlib.sha256(b"".join([*files, metadata.version("matplotlib").encode()])).digest()
