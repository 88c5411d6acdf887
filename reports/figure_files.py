"""Writing a report's figures: their file names, and the removal of stale ones."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

from matplotlib.figure import Figure

from fsdbench.reports.theme import themed


class _Subject(Protocol):
    @property
    def words(self) -> str:
        """What tells it from others, in a file name."""


Subject = TypeVar("Subject", bound=_Subject)


class FigureFiles:
    """The first figure of a kind gets the plain name. Later ones add their subject to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drawn: set[str] = set()

    def draw(self, stem: str, draw: Callable[[Subject], Figure], subject: Subject) -> Path:
        """Writes a PNG and a PDF, and returns the PNG's path."""
        if stem in self._drawn:
            words = subject.words
            plain = re.fullmatch(r"[a-z0-9-]{1,100}", words)
            stem += f"--{words if plain else hashlib.sha256(words.encode()).hexdigest()[:12]}"
        self._drawn.add(stem)
        path = self._folder / f"{stem}.png"
        self._folder.mkdir(exist_ok=True)
        with themed():
            figure = draw(subject)
            figure.savefig(path)
            figure.set_layout_engine("none")  # The layout is done, and is most of the work.
            # Without a date, the same tables give the same file.
            figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
        return path

    def remove_stale(self, stems: Iterable[str]) -> None:
        """Of the figures of these kinds, those that were not drawn now."""
        ours = re.compile(rf"({'|'.join(stems)})(--.+)?\.(png|pdf)")
        for path in self._folder.glob("*"):
            if ours.fullmatch(path.name) and path.stem not in self._drawn:
                path.unlink()
