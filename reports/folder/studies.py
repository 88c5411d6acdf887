"""A result folder split into studies, each with its raw tables and its scores."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import split_options
from fsdbench.reports.folder.reading import piece_key, read_rows, table_path
from fsdbench.reports.folder.schema import STUDY, RawTable, code_of, is_outdated, is_version

_PROFILES = ["paper", "standard", "quick"]
EXPERIMENT_OF = {
    "ablation": "frontier",
    "continual_matrix": "continual",
    "figure-4": "linearization",
    "leaderboard": "fidelity",
    "mislabel_checks": "mislabels",
    "tuning": "continual",
    "uncertainty": "toy",
}
"""What to run for each raw table or section that is not named after its experiment."""


@dataclass(frozen=True)
class Study:
    """All results for one profile, data set and distance.

    Each table and each table of scores has a column `name`, which tells the methods apart.
    """

    profile: str
    dataset: str
    distance: str
    tables: dict[str, pd.DataFrame]
    """The raw tables, by name."""
    scorers: Mapping[str, Callable[["Study"], pd.DataFrame | None]] = field(default_factory=dict)
    """By the section's name, what computes its scores. It returns None if there are none."""
    pieces: list[dict[str, Any]] = field(default_factory=list)
    """Their records in `run.json`."""
    runs: dict[str, Any] = field(default_factory=dict)
    """The records of the runs that made them."""
    reductions: list[str] = field(default_factory=list)
    """Phrases that say where its settings fall short of the papers'."""
    outdated: list[dict[str, Any]] = field(default_factory=list)
    """The records of pieces from a method's earlier code. Those not in `pieces` are left out."""
    plugins: Mapping[str, list[str]] = field(default_factory=dict)
    """By estimator, the plugin files of its latest run, if it is not built in."""
    folder: Path = Path("results")

    @cached_property
    def scores(self) -> Mapping[str, pd.DataFrame]:
        """By the section's name. Each is computed on first use, since a bootstrap takes seconds."""
        return _LazyScores(self)

    @property
    def title(self) -> str:
        return f"{self.dataset}, {self.profile} profile, {self.distance} distance"

    @property
    def slug(self) -> str:
        """What tells it from others, in a file name."""
        return f"{self.dataset}-{self.profile}-{self.distance}"

    @property
    def score(self) -> str:
        """What the tables' `accuracy` columns hold."""
        runs = (self.runs[piece["run"]] for piece in self.pieces)
        return next((run["score"] for run in runs if "score" in run), "accuracy")

    @property
    def data_notes(self) -> list[str]:
        """What the runs recorded about reading the data."""
        return list(dict.fromkeys(n for run in self.runs.values() for n in run.get("notes", ())))

    @property
    def anchors(self) -> list[dict[str, Any]]:
        found = {a["seed"]: a for run in self.runs.values() for a in run.get("anchors", ())}
        return [found[seed] for seed in sorted(found)]

    def only(self, column: str, methods: Collection[str]) -> "Study":
        """With just the rows whose `column` or name is among these. No score changes by that."""

        def chosen(table: pd.DataFrame | None) -> pd.DataFrame | None:
            if table is None:
                return None
            rows = table[table[column].isin(methods) | table["name"].isin(methods)]
            return rows if len(rows) else None

        def chosen_scores(name: str, _: Study) -> pd.DataFrame | None:
            return chosen(self.scores.get(name))

        tables = {name: chosen(table) for name, table in self.tables.items()}
        return replace(
            self,
            tables={name: rows for name, rows in tables.items() if rows is not None},
            scorers={name: partial(chosen_scores, name) for name in self.scorers},
        )

    def pieces_of(self, table: str) -> list[dict[str, Any]]:
        return [piece for piece in self.pieces if piece["experiment"] == table]

    def command(self, table: str, labels: Sequence[str], *flags: str) -> str:
        """The command that gives these methods their rows of a raw table, between backticks."""
        words = ["fsdbench", "run", EXPERIMENT_OF.get(table, table)]
        if table != "ablation":
            words += ["--estimators", ",".join(dict.fromkeys(labels))]
        pieces = (*self.pieces, *self.outdated)
        seeds = sorted({p["seed"] for p in pieces if p["experiment"] == table})
        if len(seeds) > 1 and "--seeds" not in flags:
            words += ["--seeds", ",".join(map(str, seeds))]
        words += [*flags, "--profile", self.profile, "--out", str(self.folder)]
        dataset = re.sub(r"-(subset|unofficial)-[0-9a-f]{8}$", "", self.dataset)
        is_own = re.search(r"-[0-9a-f]{8}$", dataset)
        if not is_own and table not in ("toy", "uncertainty"):
            words += ["--dataset", dataset]
        if self.distance != "tuned":
            words += ["--distance", self.distance]
        files = (self.plugins.get(label.partition("[")[0], ()) for label in (*labels, *flags))
        for plugin in dict.fromkeys(chain.from_iterable(files)):
            words += ["--plugin", plugin]
        return f"`{shlex.join(words)}`{' with your data and network' if is_own else ''}"

    def samples(self, table: str) -> str:
        """The rows per call that an experiment gave to estimators that set no number."""
        rows = self.tables[table]
        options = set(rows["options"][rows["headline"]])
        counts = {dict(split_options(text)).get("samples") or "" for text in options}
        return " or ".join(f"{int(count):,}" for count in sorted(counts) if count.isdecimal())


class _LazyScores(Mapping[str, pd.DataFrame]):
    def __init__(self, study: Study) -> None:
        self._study = study
        self._computed: dict[str, pd.DataFrame | None] = {}

    # Mapping's own `get` and `in` would take a KeyError within a scorer for a missing score.
    def get(self, name: str, default: Any = None) -> Any:
        if name in self._study.scorers and name not in self._computed:
            self._computed[name] = self._study.scorers[name](self._study)
        return default if (scores := self._computed.get(name)) is None else scores

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self:
            raise KeyError(name)
        return self._computed[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._study.scorers if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def read_studies(
    folder: Path,
    manifest: dict[str, Any],
    tables: Sequence[RawTable],
    split_by: Sequence[str] = STUDY,
) -> list[Study]:
    """The studies that have any of these tables, unscored. The fullest profile comes first.

    Those that agree in `split_by` are shown together, and get one version of each method's code.
    """
    frames: dict[tuple[str, ...], dict[str, pd.DataFrame]] = defaultdict(dict)
    pieces: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    names = {table.name for table in tables}
    listed = [piece for piece in manifest["pieces"] if piece["experiment"] in names]
    left_out = {(p["experiment"], piece_key(p)) for p in _stale(listed, manifest, split_by)}
    for table in tables:
        rows = defaultdict(list)
        for row in read_rows(folder, table.name):
            if not left_out or (table.name, piece_key(row)) not in left_out:
                rows[_study_key(row)].append(row)
        kinds = {**table.columns, **table.added}
        numbers = {name: float for name, kind in kinds.items() if kind in (int, float)}
        blank = {name: {str: "", bool: False}.get(kind) for name, kind in table.added.items()}
        for key, records in rows.items():
            filled = [r | {n: v for n, v in blank.items() if r.get(n) is None} for r in records]
            frames[key][table.name] = pd.DataFrame(filled).astype(numbers)
            if fault := table.fault(frames[key][table.name]):
                raise FsdError(f"{table_path(folder, table.name)} {fault}.")
    for piece in listed:
        pieces[_study_key(piece)].append(piece)
    studies, plugins = [], _plugins(manifest)
    for key in frames.keys() | pieces.keys():
        shown = [p for p in pieces[key] if (p["experiment"], piece_key(p)) not in left_out]
        outdated = [piece for piece in pieces[key] if is_outdated(piece, manifest)]
        runs = {name: manifest["runs"][name] for name in sorted({p["run"] for p in shown})}
        study = Study(key[0], key[1], key[2], frames[key], pieces=shown, runs=runs)
        studies.append(replace(study, outdated=outdated, folder=folder, plugins=plugins))
    return sorted(studies, key=_precedence)


def _plugins(manifest: dict[str, Any]) -> dict[str, list[str]]:
    return {
        piece["estimator"]: manifest["runs"][piece["run"]].get("plugins", [])
        for piece in manifest["pieces"]
        if not is_version(code_of(piece["source"])) and not is_outdated(piece, manifest)
    }


def _stale(
    pieces: list[dict[str, Any]], manifest: dict[str, Any], split_by: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """The outdated pieces that would be shown beside another version of their method.

    Published ones give way only on their own data set, since few users can repeat them all.
    """
    together = defaultdict(list)
    for piece in pieces:
        together[piece["estimator"], *(piece[column] for column in split_by)].append(piece)
    for group in together.values():
        outdated = [piece for piece in group if is_outdated(piece, manifest)]
        versions = {"" if p.get("published") else code_of(p["source"]) for p in outdated}
        if len(outdated) < len(group) or len(versions) > 1:
            renewed = {p["dataset"] for p in group if not (p.get("published") and p in outdated)}
            yield from (piece for piece in outdated if piece["dataset"] in renewed)


def _study_key(record: dict[str, Any]) -> tuple[str, ...]:
    return tuple(record[column] for column in STUDY)


def _precedence(study: Study) -> tuple[object, ...]:
    rank = _PROFILES.index(study.profile) if study.profile in _PROFILES else len(_PROFILES)
    return not study.tables, rank, study.distance, study.dataset, study.profile


def add_names(tables: Sequence[pd.DataFrame], columns: Sequence[str] = ()) -> None:
    """Give tables the column `name`: the label, with whatever differs between its runs.

    That is any of `columns`, or an option, as when a plugin's defaults are edited between runs.
    `samples` may differ from table to table, since each experiment sets it.
    """
    keys = [
        list(zip(t["label"], t["options"], *(map(_written, t[c]) for c in columns), strict=True))
        for t in tables
    ]
    by_label = defaultdict(list)
    for index, rows in enumerate(keys):
        for key in set(rows):
            setting = {option: value or "" for option, value in split_options(key[1])}
            setting.update(zip(columns, key[2:], strict=True))
            by_label[key[0]].append((index, key, setting))
    names = {}
    for label, runs in by_label.items():
        differing = {
            option
            for (i, _, one), (j, _, other) in product(runs, runs)
            for option in one
            if one[option] != other.get(option) and (option != "samples" or i == j)
        }
        for _, key, setting in runs:
            shown = ", ".join(f"{k}={v or 'none'}" for k, v in setting.items() if k in differing)
            names[key] = f"{label} ({shown})" if shown else label
            # Options that a column of the same name hides must still keep their rows apart.
            if key[1] and any(other == setting and k != key for _, k, other in runs):
                names[key] += f" ({key[1]})"
    for table, rows in zip(tables, keys, strict=True):
        table["name"] = [names[key] for key in rows]


def _written(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "" if pd.isna(value) else repr(float(value)).removesuffix(".0")


def describe_reductions(studies: Iterable[Study]) -> str:
    """A caption's sentence on where the settings fall short of the papers'. Empty if nowhere."""
    listed = "; ".join(dict.fromkeys(phrase for study in studies for phrase in study.reductions))
    return f"Reduced from the papers: {listed}." if listed else ""


def describe_seeds(tables: Sequence[pd.DataFrame]) -> str:
    """Such as "seeds 20, 21". It says so if some method lacks one of them."""
    used = sorted({seed for table in tables for seed in table["seed"]})
    words = f"{'seeds' if len(used) > 1 else 'seed'} {', '.join(map(str, used))}"
    counts = (table.groupby(["dataset", "label", "options"])["seed"].nunique() for table in tables)
    return f"{words}, or fewer" if any((count < len(used)).any() for count in counts) else words
