"""The user's arrays or images, prepared as a pretrained model expects them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fsdbench.datasets.readers.files import UserData, read_data
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.harness.models.pretrained import ImageSettings


def read_prepared(
    path: Path, reading: ReadOptions, settings: ImageSettings | None, **options: Any
) -> UserData:
    """`read_data` with the model's settings, wherever the user has given none.

    An array keeps its size. It is normalized only if it holds pixels, and so is not normalized yet.
    """
    if settings is None:
        return read_data(path, **options, **vars(reading))
    if path.is_dir():
        reading = replace(reading, color=reading.color or "rgb")
        if not (reading.resize or reading.crop):
            reading = replace(reading, resize=settings.resize, crop=settings.crop)
    if not (reading.mean or reading.std) and (path.is_dir() or _has_pixels(path, reading, options)):
        reading = replace(reading, mean=settings.mean, std=settings.std)
    return read_data(path, **options, **vars(reading))


def _has_pixels(path: Path, reading: ReadOptions, options: dict[str, Any]) -> bool:
    inputs = read_data(path, **options, **vars(reading)).inputs
    return inputs.ndim == 4 and bool(inputs.min() >= 0 and inputs.max() <= 1)
