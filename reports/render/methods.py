"""A method's role, its place in a table and its look in a figure. `methods.toml` has the names."""

import tomllib
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fsdbench.reports.folder.schema import is_version

_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))

EXACT: str = _DATA["roles"]["exact"]
NO_PENALTY: str = _DATA["roles"]["no_penalty"]
REFERENCES = (EXACT, NO_PENALTY)
"""What estimators are compared with. They are no rivals."""
CEILINGS: list[str] = _DATA["roles"]["ceilings"]

TRUE_INFLUENCE: str = _DATA["influence"]["truth"]
CONTROLS: list[str] = _DATA["influence"]["controls"]
RANK_ONLY: list[str] = _DATA["influence"]["rank_only"]
DASHES: dict[str, str] = _DATA["influence"]["dashes"]

BOUNDS, PARAMETRIC, STORED = "Bounds", "Parametric", "Stored examples"
OTHERS, PLUGINS, VARIANTS = "Others", "Plugins", "Variants"
GROUPS = [*_DATA["groups"], OTHERS, PLUGINS, VARIANTS]
_GROUP_OF: dict[str, str] = {
    name: group for group, names in _DATA["groups"].items() for name in names
}
_POSITIONS = {name: position for position, name in enumerate(_GROUP_OF)}


class Look(NamedTuple):
    color: str
    marker: str


_LOOKS = {
    name: Look(color, marker)
    for color, family in _DATA["looks"].items()
    for name, marker in family.items()
}
_OTHER_COLORS = ("#44AA99", "#882255", "#117733", "#999933", "#AA4499")
_OTHER_MARKERS = "hp<>d"


def look(estimator: str) -> Look:
    """The same in every figure of every report."""
    color, marker = divmod(zlib.crc32(estimator.encode()) % 25, 5)
    return _LOOKS.get(estimator, Look(_OTHER_COLORS[color], _OTHER_MARKERS[marker]))


def group_of(estimator: str, label: str, pieces: Iterable[Mapping[str, Any]] = ()) -> str:
    """One of `GROUPS`. For a built-in method that is not listed, its pieces in `run.json` tell."""
    if label != estimator:
        return VARIANTS
    if estimator in _GROUP_OF:
        return _GROUP_OF[estimator]
    for piece in pieces:
        if piece["label"] == label and is_version(piece["source"]):
            # A learner does not record whether it keeps examples.
            return {False: PARAMETRIC, True: STORED, None: OTHERS}[piece["keeps_examples"]]
    return PLUGINS


def method_rank(estimator: str, label: str) -> tuple[bool, int, str]:
    """A key to sort by: the listed methods, then the others, then all variants."""
    return label != estimator, _POSITIONS.get(estimator, len(_POSITIONS)), label


def influence_rank(estimator: str, label: str) -> tuple[object, ...]:
    """A key to sort by in the chapter on influence, where the controls come last."""
    control = CONTROLS.index(estimator) if estimator in CONTROLS else -1
    return control, estimator not in _DATA["influence"]["first"], method_rank(estimator, label)


def in_order(rows: pd.DataFrame, rank: Callable[[str, str], Any] = method_rank) -> pd.DataFrame:
    ranks = list(zip(map(rank, rows["estimator"], rows["label"]), rows["name"], strict=True))
    return rows.iloc[sorted(range(len(rows)), key=ranks.__getitem__)]


def ranked_by(scores: pd.DataFrame, column: str) -> pd.DataFrame:
    """Lowest first, and the references last."""
    last = scores["estimator"].isin(REFERENCES)
    return scores.assign(last=last).sort_values(["last", column, "name"])
