"""The names of a report's figures and exported tables, and the removal of stale ones."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path


class FileNames:
    """The first of a kind gets the plain name. Later ones add their subject's words to it."""

    def __init__(self, folder: Path, suffixes: Sequence[str]) -> None:
        self._folder, self._suffixes = folder, suffixes
        self._given: set[str] = set()

    def new(self, stem: str, words: str) -> list[Path]:
        """A path for each suffix."""
        if stem in self._given:
            plain = re.fullmatch(r"[a-z0-9-]{1,100}", words)
            stem += f"--{words if plain else hashlib.sha256(words.encode()).hexdigest()[:12]}"
        self._given.add(stem)
        self._folder.mkdir(exist_ok=True)
        return [self._folder / f"{stem}{suffix}" for suffix in self._suffixes]

    def remove_stale(self, stems: Iterable[str]) -> None:
        """Of the files of these kinds, those that were not named now."""
        ours = re.compile(rf"({'|'.join(stems)})(--.+)?")
        for path in self._folder.glob("*"):
            is_ours = path.suffix in self._suffixes and ours.fullmatch(path.stem)
            if is_ours and path.stem not in self._given:
                path.unlink()
