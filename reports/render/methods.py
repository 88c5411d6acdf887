"""A method's role, its place in a table and its look in a figure. `methods.toml` has the names."""

import tomllib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.colors import to_hex, to_rgb

from fsdbench.reports.folder.schema import is_version
from fsdbench.reports.render.theme import current_style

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
_PLUGIN_COLORS: list[str] = _DATA["plugins"]["colors"]
_PLUGIN_MARKERS: list[str] = _DATA["plugins"]["markers"]
_DASHES = ("-", "--", ":", "-.")


def look(estimator: str, name: str = "") -> Look:
    """The same in every figure, unless the style has a colour for the method or its estimator."""
    color, marker = _LOOKS.get(estimator) or _plugin_look(estimator)
    chosen = current_style().colors
    return Look(chosen.get(name, chosen.get(estimator, color)), marker)


def _plugin_look(estimator: str) -> Look:
    rest, color = divmod(zlib.crc32(estimator.encode()), len(_PLUGIN_COLORS))
    return Look(_PLUGIN_COLORS[color], _PLUGIN_MARKERS[rest % len(_PLUGIN_MARKERS)])


def plugin_colors(estimators: Iterable[str]) -> dict[str, str]:
    """A colour for each plugin among these: its usual one, unless another plugin has that."""
    colors: dict[str, str] = {}
    for plugin in sorted(set(estimators) - _LOOKS.keys()):
        choices = [_plugin_look(plugin).color, *_PLUGIN_COLORS, *_DATA["plugins"]["spare_colors"]]
        colors[plugin] = min(choices, key=list(colors.values()).count)
    return colors


def overlaid_looks(methods: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """By name, keywords for a line that can be told from the others in one panel.

    Methods of one colour get other dashes and markers, and an estimator's variants darker shades.
    """
    lines: dict[str, dict[str, Any]] = {}
    earlier: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for estimator, name in in_order(methods)[["estimator", "name"]].to_numpy():
        color, marker = look(estimator, name)
        alike = earlier[color]
        marker = min([marker, *"s^vDo<>"], key=[marker for _, marker in alike].count)
        if darker := [other for other, _ in alike].count(estimator) % 3:
            red, green, blue = (part * (1 - 0.4 * darker) for part in to_rgb(color))
            color = to_hex((red, green, blue))
        lines[name] = {"color": color, "marker": marker, "ls": _DASHES[len(alike) % len(_DASHES)]}
        alike.append((estimator, marker))
    return lines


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
