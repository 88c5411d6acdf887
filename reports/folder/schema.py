"""The format of a result folder: the raw tables' columns, and the fields of `run.json`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd
from pydantic import BaseModel, Field

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.registry import Registry

STUDY = ["profile", "dataset", "distance"]
"""Results are compared within one study only."""

GROUP = [*STUDY, "estimator", "label", "options", "headline"]
"""Rows that differ in any of these are never averaged together."""

COMMON: dict[str, type] = {**dict.fromkeys(GROUP, str), "headline": bool, "seed": int}


@dataclass(frozen=True)
class RawTable:
    """The measurements that an experiment writes to `tables/NAME.csv`.

    Args:
        name: The file's name, without `.csv`.
        columns: Those after the `COMMON` ones, each `int`, `float`, `bool` or `str`.
        keys: The columns that tell apart the rows of one method and seed. If they are given, a
            repeated row is an error.
        optional: The columns that may be blank.
        blank_if_diverged: Those that may be blank only where the column `diverged` is true.
        reported: False for a table that only `fsdbench compare` reads.
        added: Further columns, which tables from earlier releases lack. They may be blank.
    """

    name: str
    columns: Mapping[str, type]
    keys: Sequence[str] | None = None
    optional: Sequence[str] = ()
    blank_if_diverged: Sequence[str] = ()
    reported: bool = True
    added: Mapping[str, type] = field(default_factory=dict)

    def may_be_blank(self, column: str, row: Mapping[str, str]) -> bool:
        diverged = row.get("diverged", "").lower() == "true"
        always = ("options", *self.optional, *self.added)
        return column in (*always, *(self.blank_if_diverged if diverged else ()))

    def fault(self, rows: pd.DataFrame) -> str:
        """What is wrong with one study's rows, to follow the file's name. Empty if nothing is."""
        if self.keys is None:
            return ""
        keys = rows.reindex(columns=["estimator", "label", "options", "seed", *self.keys])
        repeated = rows["label"][keys.duplicated()]
        return f"has a row of {repeated.iloc[0]} twice" if len(repeated) else ""


SECTIONS: Registry[Any] = Registry("section", package="fsdbench.reports.sections", recurse=True)
"""The subclasses of `Section`. It is here because they declare the raw tables."""


def section_classes() -> list[Any]:
    """A module that fails to import is an error, as its tables would otherwise go unchecked."""
    if failures := SECTIONS.discover():
        raise FsdError(" ".join(failures))
    return sorted(SECTIONS.values(), key=lambda section: (section.position, section.name))


def declared_tables() -> dict[str, RawTable]:
    tables = {}
    for section in section_classes():
        for table in section.raw_tables:
            if table.name in tables:
                raise FsdError(f"More than one raw table is named {table.name!r}.")
            tables[table.name] = table
    return tables


class AnchorRecord(BaseModel):
    seed: int
    split: str
    score: float
    constant_score: float
    checksum: str = ""
    """Of its weights."""


class RunRecord(BaseModel):
    profile: str
    settings: dict[str, Any]
    seeds: list[Any]
    data: dict[str, Any]
    commit: str | None
    versions: dict[str, Any]
    hardware: dict[str, Any]
    threads: int
    score: str = "accuracy"
    anchors: list[AnchorRecord] = []
    notes: list[str] = []
    plugins: list[str] = []


class PieceRecord(BaseModel):
    """One table's rows for one profile, data set, distance, method and seed."""

    experiment: str = Field(pattern=r"^\w[\w.-]*$")  # It names a file.
    profile: str
    dataset: str
    distance: str
    estimator: str
    label: str
    options: str
    seed: int
    status: Literal["done", "skipped", "failed"]
    message: str
    source: str
    keeps_examples: bool | None
    run: str
    rows: int
    published: bool = False
    """Whether `--published` brought it here."""


def is_version(source: str) -> bool:
    """Whether a piece's `source` is a built-in method's version. Other code has a hash there."""
    return re.fullmatch(r"v\d+", source) is not None


def code_of(source: str) -> str:
    """The method's part of a piece's `source`, without that of its distance."""
    return source.partition("+")[0]


def is_outdated(piece: Mapping[str, Any], manifest: Mapping[str, Any]) -> bool:
    """Whether the method has since been run into this folder with other code.

    Built-in methods had a hash before they had a version, and "v1" is that same code.
    """
    code = code_of(piece["source"])
    latest = manifest.get("latest_code", {}).get(piece["estimator"], [code])
    return code not in latest and (is_version(code) or "v1" not in latest)


def is_mixed_code(sources: set[str]) -> bool:
    """For a folder that does not record which code is the latest."""
    hashes = {source for source in sources if not is_version(source)}
    versions = {"v1" if source in hashes else source for source in sources}
    return len(hashes) > 1 or len(versions) > 1


class Version(BaseModel):
    format_version: int


class Manifest(Version):
    pieces: list[PieceRecord]
    runs: dict[str, RunRecord]
    latest_code: dict[str, list[str]] = {}
    """By method: the code of its latest run."""
