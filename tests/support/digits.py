"""IDX files for tests, and the real ones where they are at hand."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

from fsdbench.datasets.builtin.mnist import FILES

ROOT = Path(__file__).parents[2]
REAL_DATA = Path(os.environ.get("FSDBENCH_TEST_DATA", ROOT / "tests" / "data"))

needs_real_data = pytest.mark.skipif(
    not (REAL_DATA / "MNIST").is_dir(), reason="set FSDBENCH_TEST_DATA to a folder with MNIST/raw"
)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_digits(folder, train=30, test=10):
    """Four sound files of random images. Returns the training images and labels."""
    generator, arrays = np.random.default_rng(0), []
    for rows in (train, test):
        arrays.append(generator.integers(256, size=(rows, 28, 28), dtype=np.uint8))
        arrays.append(generator.integers(10, size=rows, dtype=np.uint8))
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(FILES, arrays, strict=True):
        (folder / name).write_bytes(idx(array))
    return arrays[:2]
