"""Loading plugins, which register estimators, data sets and networks."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from fsdbench.datasets import DATASETS
from fsdbench.estimators import discovery
from fsdbench.harness.architectures import NETWORKS

Snapshot: TypeAlias = Mapping[Path, bytes | None]


def load_plugin(path: str | PathLike[str], source: bytes | None = None) -> None:
    """The library's `load_plugin`, for a file that may register any of the three."""
    broken_plugins()
    discovery.load_plugin(path, beside=(DATASETS, NETWORKS), source=source)


def snapshot(paths: Iterable[Path]) -> Snapshot:
    """The files as this process loaded them. An edit during a run must not reach its jobs."""
    return {path: discovery.loaded_source(path) for path in paths}


def restore(plugins: Snapshot) -> None:
    for path, source in plugins.items():
        load_plugin(path, source)


def broken_plugins() -> list[str]:
    """Imports all entry points, once. A message for each that fails."""
    messages = [*discovery.broken_plugins(), *DATASETS.broken_plugins, *NETWORKS.broken_plugins]
    return list(dict.fromkeys(messages))
