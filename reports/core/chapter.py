"""The page's chapters: studies that are shown together, and what to know before citing them."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import pandas as pd

from fsdbench.reports.folder.origins import on_other_networks
from fsdbench.reports.folder.reading import unlisted_rows
from fsdbench.reports.folder.schema import STUDY, is_mixed_code
from fsdbench.reports.folder.studies import Study, add_names, describe_reductions
from fsdbench.reports.render import text

_EARLIER_ROWS = " The rows shown are from an earlier run."
# An anchor should close at least this share of the gap between a constant guess and 100%.
_MIN_GAIN = 0.1


@dataclass(frozen=True)
class Note:
    """A failure, a skip or a caution. The page, the terminal and the exports all show it."""

    kind: Literal["failed", "skipped", "caution", "note"]
    text: str
    about: frozenset[tuple[str, str | None]] = frozenset()
    """Data sets, each with a label or None for all. Empty: it may be about anything."""

    def concerns(self, datasets: Collection[str], labels: Collection[str]) -> bool:
        return not self.about or any(
            dataset in datasets and label in (None, *labels) for dataset, label in self.about
        )


@dataclass(frozen=True)
class Chapter:
    """One profile's results, with a study for each data set.

    `chapter.jinja` beside a subclass has its introduction.
    """

    kind: ClassVar[str]
    """Its name in the page's links."""
    split_by: ClassVar[Sequence[str]] = ("profile",)
    """Studies that differ in any of these get separate chapters."""
    shared_settings: ClassVar[Sequence[str]] = ()
    """The groups of settings that all its experiments depend on."""
    credit: ClassVar[str] = ""
    """HTML that names any other publication that it quotes."""
    sections_per_screen: ClassVar[int] = 1
    """How many of its sections the terminal shows after a run."""

    studies: list[Study]
    sections: Sequence["Section"]

    @classmethod
    def gather(cls, studies: list[Study], sections: Sequence["Section"]) -> list[Self]:
        groups = defaultdict(list)
        for study in studies:
            groups[tuple(getattr(study, name) for name in cls.split_by)].append(study)
        return [cls(group, sections) for group in groups.values()]

    @classmethod
    def settings_of(cls, study: Study, piece: dict[str, Any]) -> dict[str, Any]:
        """The settings of the piece's run that its rows depend on."""
        settings = study.runs[piece["run"]]["settings"]
        return {name: settings.get(name) for name in (*cls.shared_settings, piece["experiment"])}

    @staticmethod
    def name_methods(tables: dict[str, pd.DataFrame]) -> None:
        """Give a study's tables the column `name`."""
        add_names(list(tables.values()))

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()}, {self.studies[0].profile} profile"

    @property
    def terminal_title(self) -> str:
        return self.title

    @property
    def slug(self) -> str:
        """What tells it from others, in a file name."""
        return "-".join(getattr(self.studies[0], name) for name in self.split_by)

    def having(self, table: str) -> list[Study]:
        return [study for study in self.studies if table in study.tables]

    def facts(self, table: str) -> list[str]:
        """Sentences for the captions of what is made from a raw table."""
        return []

    @cached_property
    def notes(self) -> list[Note]:
        """Failures and skips, then the cautions that any study may need, then the sections'."""
        return [
            *_unfinished(self.studies, self.place_of),
            *(self.caution(study, line) for study in self.studies for line in self.cautions(study)),
            *(note for section in self.sections for note in section.notes(self)),
        ]

    def place_of(self, piece: dict[str, Any]) -> str:
        """What a note on a failure says of where it happened."""
        return str(piece["dataset"])

    def cautions(self, study: Study) -> Iterator[str]:
        yield from earlier_code(study)
        yield from _altered_tables(study)
        yield from _mixed_origins(study, self.settings_of)

    def caution(self, study: Study, line: str, label: str | None = None) -> Note:
        """A note about one study, or about one of its methods."""
        return Note("caution", f"On {study.dataset}: {line}", frozenset({(study.dataset, label)}))


class StudyChapter(Chapter):
    """The usual chapter: one study, of estimators that summarize an anchor's task."""

    kind = "study"
    split_by = STUDY
    shared_settings = ("anchor",)
    sections_per_screen = 2

    @property
    def title(self) -> str:
        return self.studies[0].title

    @property
    def terminal_title(self) -> str:
        heading = "Leaderboard" if "leaderboard" in self.studies[0].scores else "Results"
        return f"{heading}: {self.title}"

    @property
    def introduction(self) -> str:
        (study,) = self.studies
        facts = study.data_notes
        if anchors := study.anchors:
            mean = text.percent(sum(anchor["score"] for anchor in anchors) / len(anchors))
            split = anchors[0]["split"]
            facts.append(f"The anchor's {study.score} on task 1 is {mean} ({split} set).")
        return " ".join([*facts, describe_reductions([study])]).strip()

    def place_of(self, piece: dict[str, Any]) -> str:
        return str(piece["experiment"])

    def cautions(self, study: Study) -> Iterator[str]:
        if others := on_other_networks(study):
            for table, names in others.items():
                if len(names) == study.tables[table]["name"].nunique() > 1:
                    others[table] = ["every method"]
            yield (
                "Measured on other networks than this folder's own runs, and never paired with "
                f"those: {with_places(others)}."
            )
        yield from super().cautions(study)
        for anchor in study.anchors:
            score, constant = anchor["score"], anchor["constant_score"]
            if _gain(score, constant, study.score) < _MIN_GAIN:
                yield (
                    f"The anchor of seed {anchor['seed']} has hardly learned task 1: its "
                    f"{study.score} is {text.percent(score)}, and a constant's is "
                    f"{text.percent(constant)}."
                )
        for experiment, table in study.tables.items():
            counts = table.groupby("name")["seed"].nunique()
            if short := list(counts.index[counts < table["seed"].nunique()]):
                yield f"In {experiment}, {', '.join(short)} lack seeds that other methods have."

    def caution(self, study: Study, line: str, label: str | None = None) -> Note:
        return Note("caution", line)


def _gain(score: float, constant: float, kind: str) -> float:
    """The share of the way from a constant guess to 100%. A likelihood's is taken in the loss."""
    if constant >= 100:
        return float(score >= constant)
    if kind == "likelihood":
        return 1 - math.log(score / 100) / math.log(constant / 100) if score > 0 else -math.inf
    return (score - constant) / (100 - constant)


def _unfinished(
    studies: Sequence[Study], place_of: Callable[[dict[str, Any]], str]
) -> Iterator[Note]:
    """One note per message, however many methods, data sets and seeds it hit."""
    seeds = defaultdict(set)
    for piece in (p for study in studies for p in study.pieces if p["status"] != "done"):
        cause = piece["status"], piece["message"], piece["rows"] > 0
        seeds[cause, place_of(piece), piece["label"]].add(piece["seed"])
    hit: dict[tuple[Any, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (cause, place, label), numbers in seeds.items():
        which = f", seed {', '.join(map(str, sorted(numbers)))}" if cause[0] == "failed" else ""
        hit[cause][place + which].append(label)
    for (status, message, stale), where in sorted(hit.items()):
        yield Note(status, f"{with_places(where)}: {message}{_EARLIER_ROWS if stale else ''}")


def with_places(labels_by_place: dict[str, list[str]]) -> str:
    """Such as `a, b (here); c (here; there)`: each label once, with all its places."""
    places, labels = defaultdict(list), defaultdict(list)
    for place, names in labels_by_place.items():
        for label in dict.fromkeys(names):
            places[label].append(place)
    for label in sorted(places):
        labels["; ".join(places[label])].append(label)
    return "; ".join(f"{', '.join(names)} ({where})" for where, names in labels.items())


def earlier_code(study: Study, experiment: str | None = None) -> Iterator[str]:
    """Sentences on the pieces from a method's earlier code, in one experiment or in all.

    Those that the present code has replaced under other options need no word.
    """
    outdated = [piece for piece in study.outdated if experiment in (None, piece["experiment"])]
    shown = [piece for piece in outdated if piece in study.pieces]
    held = {(piece["experiment"], piece["label"], piece["seed"]) for piece in study.pieces}
    lost = [p for p in outdated if (p["experiment"], p["label"], p["seed"]) not in held]
    for lead, pieces in (("Left out, as they are", lost), ("These rows are", shown)):
        labels, seeds, described = defaultdict(list), defaultdict(set), defaultdict(list)
        # A search is repeated with the runs that need it.
        for piece in (piece for piece in pieces if piece["experiment"] != "tuning"):
            labels[piece["experiment"]].append(piece["label"])
            seeds[piece["experiment"]].add(piece["seed"])
            key = piece["experiment"], piece["label"]
            is_partly = pieces is lost and any(other[:2] == key for other in held)
            seed = f" on seed {piece['seed']}" if is_partly else ""
            described[piece["experiment"]].append(piece["label"] + seed)
        commands = dict.fromkeys(
            study.command(table, names, "--seeds", ",".join(map(str, sorted(seeds[table]))))
            for table, names in labels.items()
        )
        if labels:
            yield (
                f"{lead} from an earlier version of the method's code: {with_places(described)}. "
                f"Run {' and '.join(commands)}."
            )


def _altered_tables(study: Study) -> Iterator[str]:
    for name in sorted({*study.tables, *(piece["experiment"] for piece in study.pieces)}):
        rows = study.tables.get(name, pd.DataFrame()).to_dict("records")
        if fault := unlisted_rows(name, rows, study.pieces):
            yield fault


def _mixed_origins(
    study: Study, settings_of: Callable[[Study, dict[str, Any]], object]
) -> Iterator[str]:
    setups, sources = defaultdict(set), defaultdict(set)
    for piece in (piece for piece in study.pieces if piece["rows"]):
        setup = [study.runs[piece["run"]]["data"], settings_of(study, piece)]
        setups[piece["experiment"]].add(json.dumps(setup, sort_keys=True))
        sources[piece["label"], piece["options"], piece["experiment"]].add(piece["source"])
    if mixed := ", ".join(name for name, seen in setups.items() if len(seen) > 1):
        yield f"The rows of {mixed} come from runs with different settings or data."
    for label in sorted({key[0] for key, seen in sources.items() if is_mixed_code(seen)}):
        yield f"The seeds of {label} were run with different versions of its code."


if TYPE_CHECKING:
    from fsdbench.reports.core.section import Section
