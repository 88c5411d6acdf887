"""Writing a folder whole or not at all, and never over anything."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from fsdbench.estimators import FsdError


class NewFolder:
    """A place where there is nothing yet, or an empty folder. Any other is refused at once."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(given := path.expanduser()))
        if os.path.lexists(given) and not _is_empty(self.path):
            raise FsdError(f"{path} exists already, and stays as it is. Choose a new folder.")
        if self.path == Path.cwd() or self.path.is_mount():
            raise FsdError(f"{path} cannot be replaced as a whole. Name a new folder inside it.")
        with self.scratch():
            pass

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A hidden folder nearby, which is removed unless the block has called `publish`."""
        nearest = next(folder for folder in self.path.parents if os.path.lexists(folder))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise FsdError(f"Cannot write {self.path}: {nearest} is no folder, or is read-only.")
        with TemporaryDirectory(".partial", ".", nearest) as hidden:
            # The inner one has the usual permissions, and shows now whether the name is allowed.
            (folder := Path(hidden, self.path.name)).mkdir()
            yield folder

    def publish(self, scratch: Path) -> Path:
        """Gives the folder's place: one with a number, if something has taken its own by now."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        place, numbers = self.path, count(2)
        while True:
            try:
                return scratch.rename(place)  # This replaces nothing but an empty folder.
            except OSError:
                if not os.path.lexists(place):
                    raise
            while os.path.lexists(place):
                place = self.path.with_name(f"{self.path.name}-{next(numbers)}")


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())
