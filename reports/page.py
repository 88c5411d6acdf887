"""The self-contained HTML page."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fsdbench.reports import text
from fsdbench.reports.advice import Advice
from fsdbench.reports.notes import Note
from fsdbench.reports.studies import Study, read_options
from fsdbench.reports.tables import TextTable


@dataclass(frozen=True)
class Section:
    """One experiment within a study."""

    table: TextTable
    figure: Path
    scores: pd.DataFrame

    @property
    def samples(self) -> str:
        """The rows per call that the experiment gave to estimators with no setting of their own."""
        options = map(read_options, self.scores["options"][self.scores["headline"]])
        counts = {own.get("samples", "") for own in options}
        return " or ".join(f"{int(count):,}" for count in sorted(counts) if count.isdecimal())


@dataclass(frozen=True)
class Chapter:
    study: Study
    advice: list[Advice]
    leaderboard: TextTable | None
    notes: list[Note]
    sections: dict[str, Section]
    facts: list[str] = field(default_factory=list)


def render_page(chapters: list[Chapter], manifest: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "embedded": lambda png: (
            f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
        ),
        "json": json.dumps,
        "nbytes": text.nbytes,
        "seconds": text.seconds,
    }
    return environment.get_template("page.jinja").render(chapters=chapters, manifest=manifest)
