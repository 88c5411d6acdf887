"""What `fsdbench measure` found: as tables, as JSON, and as a folder with Figure 3a."""

import dataclasses
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.reports.folder.ownership import MEASURE_RECORD, OwnedFiles, Written
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import Line, Printed, Styled, TextTable
from fsdbench.reports.render.terminal import print_all
from fsdbench.reports.render.theme import literal, png_and_pdf, stamp_as, themed
from fsdbench.reports.sections.fidelity import BANDS, scores_of
from fsdbench.reports.sections.fidelity_figures import figure_3a

FORMAT_VERSION = 1
MIN_SCORED = 5
"""The checkpoints at a positive true FSD that scores need. Fewer say next to nothing."""

_MIN_PER_BAND = 3
_MANIFEST, _TABLE = "measure.json", "measure.csv"
_IF_SCORED = ("measure_scores.csv", "figure-3a.png", "figure-3a.pdf")
FILES = (_MANIFEST, _TABLE, *_IF_SCORED)


@dataclass(frozen=True)
class Estimate:
    """One estimator's result for one checkpoint, which `other` names."""

    other: str
    estimator: str
    label: str
    options: str
    true_fsd: float
    estimate: float | None = None
    nbytes: int | None = None
    status: str = "done"
    message: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.estimate is None or not self.true_fsd else self.estimate / self.true_fsd


@dataclass(frozen=True)
class Measurement:
    model: str
    anchor: str
    data: str
    examples: int
    distance: str
    temperature: float
    seed: int
    rows: list[Estimate]
    notes: list[str]
    provenance: dict[str, Any]

    @property
    def distance_title(self) -> str:
        title = f"{self.distance} distance"
        if self.provenance.get("per") == "position":
            title += " per position"
        if layer := self.provenance.get("layer"):
            title += f" at {layer}"
        if self.temperature != 1:
            title += f" at temperature {self.temperature:g}"
        return title

    @property
    def is_scored(self) -> bool:
        return bool(self.scores)

    @cached_property
    def scores(self) -> dict[str, dict[str, Any]]:
        """By label, for estimators that measured every checkpoint: a subset could flatter one."""
        scores = {}
        for label in dict.fromkeys(row.label for row in self.rows):
            rows = [row for row in self.rows if row.label == label and row.true_fsd > 0]
            if len(rows) < MIN_SCORED or any(row.estimate is None for row in rows):
                continue
            pairs = pd.DataFrame(rows)
            method = {"estimator": rows[0].estimator, "label": label, "pairs": len(rows)}
            scores[label] = method | scores_of(pairs["true_fsd"], pairs["estimate"])
            if len(rows) < BANDS * _MIN_PER_BAND:
                scores[label]["band_spearman"] = math.nan
        return scores


def as_json(result: Measurement) -> str:
    """A list with an object per checkpoint and estimator. What is not finite is null."""
    records = []
    for record in _records(result):
        scores = result.scores.get(record["label"], {})
        record |= {name: scores.get(name) for name in ("spearman", "kendall", "factor")}
        records.append(_finite(record))
    return json.dumps(records, indent=2, allow_nan=False)


def truth_lines(
    result: Measurement, truths: Mapping[str, float], labels: Sequence[str]
) -> list[str]:
    """What is known before any estimator has run, and the head of their table."""
    precision = str(result.provenance["dtype"]).removeprefix("torch.")
    lines = [
        f"{result.model} from {result.anchor}",
        f"{result.examples:,} examples of {result.data}, {result.distance_title}, in {precision}",
        "",
        *(f"{other}: true FSD {text.significant(truth, 5)}" for other, truth in truths.items()),
        "",
    ]
    checkpoint = "Checkpoint" if len(truths) > 1 else ""
    head = _table_line(labels, "Estimator", "Estimate", "Estimate ÷ truth", checkpoint)
    return [*map(_one_line, lines), head]


def estimate_lines(rows: Sequence[Estimate], labels: Sequence[str]) -> Iterator[str]:
    """One estimator's lines of that table."""
    for row in rows:
        estimate = row.status if row.estimate is None else text.significant(row.estimate, 5)
        ratio = text.BLANK if row.ratio is None else text.factor(row.ratio)
        yield _table_line(labels, row.label, estimate, ratio, row.other if len(rows) > 1 else "")


def _table_line(labels: Sequence[str], label: str, estimate: str, ratio: str, other: str) -> str:
    width = max(map(len, [*labels, "Estimator"]))
    return f"{_one_line(label):<{width}}  {estimate:>12}  {ratio:>16}  {_one_line(other)}".rstrip()


def print_scores(result: Measurement) -> None:
    """The scores over all checkpoints, and why estimators did not run."""
    print_all(_scores_and_failures(result))


def _scores_and_failures(result: Measurement) -> Iterator[Printed]:
    yield ""
    if result.is_scored:
        ranked = sorted(result.scores.values(), key=lambda scores: scores["factor"])
        yield Styled(f"Scores over {ranked[0]['pairs']} checkpoints", "bold")
        lines = []
        for scores in ranked:
            cells = [text.factor(scores[name]) for name in ("factor", "ratio")]
            cells += [text.correlation(scores[n]) for n in ("spearman", "kendall", "band_spearman")]
            lines.append(Line(_one_line(scores["label"]), cells, False))
        yield TextTable(["Factor", "Estimate ÷ truth", "Spearman", "Kendall", "Band"], lines)
    elif len({row.other for row in result.rows if row.true_fsd > 0}) < MIN_SCORED:
        yield f"Scores and Figure 3a need {MIN_SCORED} checkpoints that differ from the anchor."
    for status, label, message in dict.fromkeys(
        (row.status, row.label, row.message) for row in result.rows if row.status != "done"
    ):
        line = _one_line(f"{status.capitalize()}: {label}. {message}")
        yield Styled(line, "red" if status == "failed" else None)


def check_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse a folder in which a measurement's file would take the place of one of the user's.

    Args:
        folder: It need not exist.
        inputs: What the measurement reads.
    """
    files, inputs = _files_in(folder), [path for path in inputs if path.exists()]
    for name in FILES:
        if (path := folder / name).exists() and any(map(path.samefile, inputs)):
            raise FsdError(f"{path} is an input, and would be replaced. Choose another --out.")
    if taken := [name for name in FILES if not files.is_free(name)]:
        raise FsdError(
            f"The results would replace {', '.join(taken)} in {folder}, which you have edited or "
            "fsdbench did not write. Move what is yours away, or choose another --out."
        )


def write_folder(result: Measurement, folder: Path) -> Written:
    """Replace an earlier measurement's files, all of them or none.

    Args:
        result: If an estimator failed that the earlier files have values of, they are kept too.
        folder: It need not exist.
    """
    manifest = {"format_version": FORMAT_VERSION, **dataclasses.asdict(result)}
    manifest["rows"] = json.loads(as_json(result))
    contents = {
        _MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode(),
        _TABLE: _as_csv(_records(result)),
    }
    if result.is_scored:
        scores = _as_csv(list(result.scores.values()))
        contents.update(zip(_IF_SCORED, (scores, *_draw(result)), strict=True))
    files = _files_in(folder)
    has_earlier = _MANIFEST in files.recorded()
    earlier = json.loads((folder / _MANIFEST).read_bytes())["rows"] if has_earlier else []
    done = {(row["label"], row["other"]) for row in earlier if row["status"] == "done"}
    failed = {(row.label, row.other) for row in result.rows if row.status == "failed"}
    return files.replace_all(contents, keep_copies=bool(done & failed))


def _files_in(folder: Path) -> OwnedFiles:
    """A release without a record wrote no table without the manifest, no figure without scores."""
    unrecorded = takewhile(lambda name: (folder / name).exists(), FILES)
    return OwnedFiles(folder, MEASURE_RECORD, unrecorded)


def _records(result: Measurement) -> list[dict[str, Any]]:
    common = {name: getattr(result, name) for name in ("anchor", "distance", "temperature", "seed")}
    common |= {name: result.provenance.get(name) for name in ("per", "layer")}
    return [dataclasses.asdict(row) | {"ratio": row.ratio} | common for row in result.rows]


def _finite(record: dict[str, Any]) -> dict[str, Any]:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _one_line(words: str) -> str:
    return text.printable(words).replace("\n", r"\n")


def _as_csv(records: list[dict[str, Any]]) -> bytes:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet runs a cell that starts like a formula.
        guard = "'" if value.lstrip().startswith(("=", "+", "-", "@")) else ""
        return guard + _one_line(value)

    cells = [{name: cell(value) for name, value in record.items()} for record in records]
    table: str = pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")
    return table.encode()


def _draw(result: Measurement) -> tuple[bytes, bytes]:
    rows = [row for row in result.rows if row.label in result.scores and row.true_fsd > 0]
    table, scores = (
        frame.assign(name=frame["label"], seed=result.seed, dataset=result.data)
        for frame in (pd.DataFrame(rows), pd.DataFrame(result.scores.values()))
    )
    # Short enough for the narrowest figure. The stamp does the escaping.
    model, data = (
        literal(_one_line(name), 24).replace(r"\$", "$")
        for name in (result.model, Path(result.data).name)
    )
    study = Study("", data, result.distance, {"fidelity": table}, {"fidelity": lambda _: scores})
    with themed(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = figure_3a(study)
        stamp_as(figure, f"{model} on {data}, {result.distance_title}", table, [])
        return png_and_pdf(figure)
