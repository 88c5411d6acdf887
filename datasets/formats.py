"""Which reader a file needs. Its first bytes decide, not its name."""

from pathlib import Path

from fsdbench.datasets.arrays import read_npy, read_npz
from fsdbench.datasets.idx import is_idx, read_any_idx
from fsdbench.datasets.reading import ReadOptions, Stored
from fsdbench.datasets.streams import opened


def read_stored(path: Path, options: ReadOptions) -> Stored:
    with opened(path) as stream:
        start = stream.read(16)
    if start.startswith(b"PK"):
        return read_npz(path, options)
    return Stored("array", read_any_idx(path) if is_idx(start) else read_npy(path))
