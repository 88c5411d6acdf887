"""The self-contained HTML page."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fsdbench.reports.advice import Advice
from fsdbench.reports.claims import HOW_JUDGED, claims_table, tally
from fsdbench.reports.continual_chapter import ContinualChapter
from fsdbench.reports.influence_chapter import InfluenceChapter
from fsdbench.reports.notes import Note
from fsdbench.reports.render import text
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


def render_page(
    chapters: list[Chapter],
    manifest: dict[str, Any],
    continual: Sequence[ContinualChapter] = (),
    influence: Sequence[InfluenceChapter] = (),
    claims: pd.DataFrame | None = None,
) -> str:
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
        "claims_table": claims_table,
        "tally": tally,
        "json": json.dumps,
        "nbytes": text.nbytes,
        "seconds": text.seconds,
    }
    environment.globals |= {"not_run": text.NOT_RUN, "how_judged": HOW_JUDGED}
    return environment.get_template("page.jinja").render(
        chapters=chapters,
        continual=continual,
        influence=influence,
        claims=claims,
        runs=_provenance(manifest),
    )


def _provenance(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Each run with what it contributed, in an order in which a reader can find one."""
    runs = []
    for key, run in manifest["runs"].items():
        own = [piece for piece in manifest["pieces"] if piece["run"] == key]
        fields = ("dataset", "experiment", "label")
        runs.append(
            run | {f"{name}s": list(dict.fromkeys(p[name] for p in own)) for name in fields}
        )
    return sorted(runs, key=lambda r: (r["profile"], r["datasets"], r["experiments"], r["labels"]))
