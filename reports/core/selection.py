"""Finding the results that an author asks for, or saying how to get them."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.core.chapter import StudyChapter
from fsdbench.reports.core.section import Section, Subject, studies_of
from fsdbench.reports.folder.studies import EXPERIMENT_OF, Study
from fsdbench.reports.render.methods import REFERENCES, plugin_colors
from fsdbench.reports.render.theme import FigureStyle

_SETBACKS = {"failed": "failed:", "skipped": "was skipped:"}


def style_for(style: FigureStyle, section: Section, subject: Subject) -> FigureStyle:
    """With the names of the chosen methods in this subject, and colours for its plugins."""
    tables = (table for study in studies_of(subject) for table in study.tables.values())
    colors = plugin_colors(name for table in tables for name in table["estimator"].unique())
    found = names_in(section, subject, style.estimators or ())
    chosen = [name for names in found.values() for name in names] or style.estimators
    return replace(style, estimators=chosen, colors=colors | dict(style.colors))


def names_in(section: Section, subject: Subject, methods: Sequence[str]) -> dict[str, list[str]]:
    """For each of the methods, the names of its rows. It has none if it was not measured.

    An estimator's name stands for all its variants where the section joins them, or where no
    label is just that name.
    """
    tables = (table for study in studies_of(subject) for table in section.rows(study))
    rows = {row for t in tables for row in zip(t["name"], t["label"], t["estimator"], strict=True)}
    names = {}
    for method in methods:
        exact = [name for name, label, _ in rows if method in (name, label)]
        variants = [name for name, _, estimator in rows if estimator == method]
        is_joined = section.method_column == "estimator"
        names[method] = sorted(variants or exact if is_joined else exact or variants)
    return names


def missing_results(
    folder: Path, section: Section, name: str, studies: list[Study], methods: Sequence[str]
) -> FsdError:
    """The error that names what the nearest results lack, and the command that adds it.

    Args:
        folder: The result folder.
        section: It cannot make its figure or table.
        name: That of the figure or table.
        studies: Those that it could be made from.
        methods: Those that were asked for, if any.
    """

    def lacking(study: Study) -> list[str]:
        return [method for method, names in names_in(section, study, methods).items() if not names]

    def remoteness(study: Study) -> tuple[int, int, bool]:
        return len(lacking(study)), len(set(methods) - _labels([study])), not section.rows(study)

    if (study := min(studies, key=remoteness, default=None)) is None:
        absent, where = list(methods), ""
    else:
        absent = lacking(study)
        where = f" on {study.title}" if _is_about(section, study) else ""
    sentences = [
        f"{folder} has no results{' of ' if absent else ''}{', '.join(absent)} for {name}{where}."
    ]
    if study is not None and section.rows(study) and not absent:
        sentences = [f"{name} needs more than {folder} has{where}."]
        if not methods and section.method_column is not None:
            return FsdError(f"{sentences[0]} Choose its methods with --estimators.")
    known = _labels(studies)
    for method in absent:
        if method not in known and (near := get_close_matches(method, known, n=1, cutoff=0.65)):
            sentences.append(f"Did you mean {near[0]!r}?")
    return FsdError(" ".join([*sentences, *_remedy(folder, section, study, absent or methods)]))


def _labels(studies: list[Study]) -> set[str]:
    return {p[key] for study in studies for p in study.pieces for key in ("label", "estimator")}


def _is_about(section: Section, study: Study) -> bool:
    """Whether a run for the section would be on this study's data alone."""
    return not section.across_datasets and bool(
        section.chapter is StudyChapter or section.rows(study)
    )


def _remedy(
    folder: Path, section: Section, study: Study | None, methods: Sequence[str]
) -> Iterator[str]:
    """Sentences on why the methods have no rows, if they were tried, and on what to run."""
    experiment = EXPERIMENT_OF.get(section.name, section.source)
    if study is not None:
        setbacks = [(piece, _SETBACKS.get(piece["status"])) for piece in study.pieces]
        setbacks += [(piece, "was measured with its earlier code.") for piece in study.outdated]
        yield from dict.fromkeys(
            f"{piece['label']} {setback} {piece['message']}".strip()
            for piece, setback in setbacks
            if setback and piece["experiment"] == section.source
            if {piece["label"], piece["estimator"]} & set(methods)
        )
        if not methods and section.method_column is not None and _is_about(section, study):
            methods = sorted({piece["label"] for piece in study.pieces} - set(REFERENCES))
        if methods:
            yield f"Run {study.command(experiment, methods)}."
            return
    words = ["fsdbench", "run", experiment, "--out", str(folder)]
    words += ["--estimators", ",".join(methods)] if methods else []
    words += ["--profile", study.profile] if study else []
    yield f"Run `{shlex.join(words)}`."
