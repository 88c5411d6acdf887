"""What a figure is drawn from: a study, or a chapter of several."""

import hashlib
import inspect
import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from matplotlib.figure import Figure

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.core.chapter import Chapter
from fsdbench.reports.core.section import Output, Section
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render.style import FigureStyle, current_style

Subject: TypeAlias = Study | Chapter


def studies_of(subject: Subject) -> list[Study]:
    return [subject] if isinstance(subject, Study) else subject.studies


def draw(section: Section, output: Output, subject: Subject) -> Figure | None:
    """With the methods of the current style. None if the figure has none of them."""
    chosen = current_style().estimators
    if chosen is not None and section.method_column is not None:
        studies = [_only(study, section.method_column, chosen) for study in studies_of(subject)]
        if not any(section.rows(study) for study in studies):
            return None
        subject = studies[0] if isinstance(subject, Study) else replace(subject, studies=studies)
    figure: Figure | None = output.make(subject)
    return figure


def require_methods(style: FigureStyle, studies: Iterable[Study]) -> None:
    """A misspelt label would otherwise leave its method out, or under its old name."""
    tables = [table for study in studies for table in study.tables.values()]
    known = {name for table in tables for key in ("label", "estimator") for name in table[key]}
    for name in (*(style.estimators or ()), *style.names):
        if name not in known and not any(table["name"].eq(name).any() for table in tables):
            raise FsdError(f"There are no results of {name!r}, only of {', '.join(sorted(known))}.")


def fingerprint(section: Section, subject: Subject) -> str:
    """Changes with anything that could change the section's figures."""
    digest = hashlib.sha256(_code() + Path(inspect.getfile(type(section))).read_bytes())
    for study in studies_of(subject):
        digest.update(json.dumps([study.title, study.score, study.reductions]).encode())
        for name, table in study.tables.items():
            digest.update(json.dumps([name, *table.columns]).encode())
            digest.update(pd.util.hash_pandas_object(table).to_numpy().tobytes())
    return digest.hexdigest()


@cache
def _code() -> bytes:
    root = Path(__file__).parents[1]
    files = [path.read_bytes() for kind in ("*.py", "*.toml") for path in sorted(root.rglob(kind))]
    return hashlib.sha256(b"".join([*files, metadata.version("matplotlib").encode()])).digest()


def _only(study: Study, column: str, chosen: Collection[str]) -> Study:
    def narrowed(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
        masks = {n: t[column].isin(chosen) | t["name"].isin(chosen) for n, t in tables.items()}
        return {name: tables[name][mask] for name, mask in masks.items() if mask.any()}

    return replace(study, tables=narrowed(study.tables), scores=narrowed(study.scores))
