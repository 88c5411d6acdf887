"""Writing a report's figures, as PNG and PDF."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from matplotlib.figure import Figure
from PIL import Image

from fsdbench.reports.file_names import FileNames
from fsdbench.reports.theme import themed


class _Subject(Protocol):
    @property
    def words(self) -> str:
        """What tells it from others, in a file name."""


Subject = TypeVar("Subject", bound=_Subject)


class FigureFiles(FileNames):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, (".png", ".pdf"))

    def draw(self, stem: str, draw: Callable[[Subject], Figure], subject: Subject) -> Path:
        """Returns the PNG's path."""
        png, pdf = self.new(stem, subject.words)
        with themed():
            save_figure(draw(subject), png, pdf)
        return png


def save_figure(figure: Figure, png: Path, pdf: Path) -> None:
    _save_with_palette(figure, png)
    figure.set_layout_engine("none")  # The layout is done, and is most of the work.
    # Without a date, the same tables give the same file.
    figure.savefig(pdf, metadata={"CreationDate": None})


def _save_with_palette(figure: Figure, path: Path) -> None:
    """256 colours take under half the bytes, in the file and in the page that embeds it."""
    figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
    with Image.open(buffer) as image:
        colors = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        colors.save(path, dpi=image.info["dpi"], optimize=True)
