"""A run's report. It is built again only if the results or the code that draws them changed."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fsdbench.estimators.basics.files import replacing
from fsdbench.harness.engine.jobs import Row
from fsdbench.harness.runs.results import Piece, store_of
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.folder.reading import table_names, table_path
from fsdbench.reports.render.tables import Printed
from fsdbench.reports.render.terminal import Report, print_report


class _Shown(BaseModel):
    state: str
    page: str
    summary: list[Printed]


def show_report(folder: Path, latest: Sequence[Piece]) -> None:
    """Write the page, and print the part of it that has these pieces."""
    places = sorted({_place(piece.experiment, piece.columns) for piece in latest})
    kept = store_of(folder).folder / "report.json"
    with suppress(FileNotFoundError, ValidationError):
        shown = _Shown.model_validate_json(kept.read_bytes())
        if shown.state == _state(folder, places):
            print_report(Report(folder / shown.page, shown.summary))
            return

    from fsdbench.reports.build import build_report  # Slow to import.

    report = build_report(folder, latest=places)
    print_report(report)
    shown = _Shown(state=_state(folder, places), page=report.page.name, summary=report.summary)
    with replacing(kept) as scratch:
        scratch.write_text(json.dumps(shown.model_dump()))


def _place(experiment: str, columns: Row) -> tuple[str, str, str, str]:
    return experiment, str(columns["profile"]), str(columns["dataset"]), str(columns["distance"])


def _state(folder: Path, places: object) -> str:
    """A hash of all that a report follows from, and of the files that it left."""
    code = sorted(Path(str(files("fsdbench.reports"))).rglob("*.*"))
    tables = [table_path(folder, name) for name in sorted(table_names(folder))]
    digest = hashlib.sha256(ascii([places, OwnedFiles(folder, REPORT_RECORD).recorded()]).encode())
    for path in [*code, *tables, folder / "run.json", folder / REPORT_RECORD]:
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    return digest.hexdigest()
