"""Plugin files as a run's processes load them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from fsdbench.estimators.basics.plugins import load_plugin, loaded_source

Snapshot: TypeAlias = Mapping[Path, bytes | None]


def snapshot(paths: Iterable[Path]) -> Snapshot:
    """The files as this process loaded them. An edit during a run must not reach its jobs."""
    return {path: loaded_source(path) for path in paths}


def restore(plugins: Snapshot) -> None:
    for path, source in plugins.items():
        load_plugin(path, source=source)
