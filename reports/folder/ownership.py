"""Which files in a folder are ours to replace: those that a record lists with their checksum."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from fsdbench.estimators.basics.files import replace_together

REPORT_RECORD, MEASURE_RECORD = ".fsdbench-report", ".fsdbench-measure"

_HEADING = "# fsdbench wrote these files. It replaces or removes one only if its checksum fits.\n"
_ENTRY = re.compile(r"^([0-9a-f]{16}) ((?:\w+/)?[^/\\:\n]+)$", re.MULTILINE)

# What the files of releases without a record have in them. An edited copy has it too.
_MARKS = {
    ".csv": rb"\A(profile,dataset|claim,source|other,estimator|estimator,label),",
    ".html": rb"<title>fsdbench",
    ".json": rb'\A\{\s+"format_version": 1,\s+"model"',
    ".md": rb"\n\| --- \|",
    ".pdf": rb"/Creator \(Matplotlib",
    ".png": rb"(?s)\A.{37}PLTE",
    ".tex": rb"\A% Needs \\usepackage",
}


@dataclass(frozen=True)
class Written:
    paths: dict[str, Path]
    """Where each file went, by the name that it was meant to have."""
    notes: list[str]


class OwnedFiles:
    """A folder's outputs. A name is a path within the folder, with forward slashes.

    Args:
        folder: It need not exist.
        record: The name of the file that lists them.
        unrecorded: The names that an earlier release may have written. If there is no record,
            those that look like ours are replaced, but a copy is kept.
    """

    def __init__(self, folder: Path, record: str, unrecorded: Iterable[str] = ()) -> None:
        self._folder, self._record = folder, folder / record
        text = self._record.read_text("utf-8", "replace") if self._record.is_file() else ""
        # A name may have several checksums: after a killed process, or a merge in git.
        self._entries = {(name, checksum) for checksum, name in _ENTRY.findall(text)}
        self._inherited = {
            name for name in unrecorded if not self._entries and self._has_mark(name)
        }

    def recorded(self) -> list[str]:
        """The names of the files that are as we wrote them."""
        return sorted(name for name, checksum in self._entries if self._checksum(name) == checksum)

    def is_free(self, name: str) -> bool:
        """Whether a file can take this name without harm to one of the user's."""
        is_ours = name in self._inherited or (name, self._checksum(name)) in self._entries
        return is_ours or not os.path.lexists(self._folder / name)

    def replace_all(self, contents: Mapping[str, bytes], keep_copies: bool = False) -> Written:
        """Write these files, and remove our others. One whose name is taken gets another.

        Args:
            contents: By name.
            keep_copies: Whether to keep a copy of each of our earlier files.
        """
        places = {name: self._place(name, content) for name, content in contents.items()}
        new = {(places[name], _checksum(content)) for name, content in contents.items()}
        earlier = {(name, self._checksum(name)) for name in (*self.recorded(), *self._inherited)}
        saved = [
            name for name, _ in sorted(earlier - new) if keep_copies or name in self._inherited
        ]
        copies = self._folder_for(saved)
        # An edited file stays listed, so that it is ours again if the edit is undone.
        edited = {entry for entry in self._entries if not self.is_free(entry[0])}
        stale = {name for name, _ in earlier} - set(places.values())
        paths = {name: self._folder / place for name, place in places.items()}
        replace_together(
            [
                *((copies / name, (self._folder / name).read_bytes()) for name in saved),
                # Wherever the process is killed from here on, each file fits one of its entries.
                (self._record, _listing(earlier | edited | new)),
                *((paths[name], content) for name, content in contents.items()),
                *((self._folder / name, None) for name in sorted(stale)),
                (self._record, _listing(edited | new)),
            ]
        )
        notes = [
            f"Kept {self._folder / name}, which was edited or is not fsdbench's. The up-to-date "
            f"file is {paths[name].name}. Move yours away to give it the name."
            for name, place in places.items()
            if place != name
        ]
        if saved:
            why = (
                "" if keep_copies else ", since there was no record to tell if you had edited them"
            )
            notes.append(f"The files that were replaced are kept in {copies}{why}.")
        return Written(paths, notes)

    def _place(self, name: str, content: bytes) -> str:
        """`index.html`, or else `index.new.html`, `index.new2.html` and so on."""
        path, place = PurePosixPath(name), name
        numbers = count(1)
        while not self.is_free(place) and self._checksum(place) != _checksum(content):
            number = next(numbers)
            place = str(path.with_stem(f"{path.stem}.new{number if number > 1 else ''}"))
        return place

    def _folder_for(self, names: Collection[str]) -> Path:
        folders = (self._folder / f"replaced-{number}" for number in count(1))
        return next(at for at in folders if not any(os.path.lexists(at / name) for name in names))

    def _content(self, name: str) -> bytes | None:
        """None unless it is a plain file: we make no links."""
        path = self._folder / name
        return path.read_bytes() if path.is_file() and not path.is_symlink() else None

    def _checksum(self, name: str) -> str:
        return "" if (content := self._content(name)) is None else _checksum(content)

    def _has_mark(self, name: str) -> bool:
        mark = _MARKS.get(PurePosixPath(name).suffix)
        return mark is not None and bool(re.search(mark, self._content(name) or b""))


def _checksum(content: bytes) -> str:
    """The same after git has changed the line ends."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _listing(entries: Iterable[tuple[str, str]]) -> bytes:
    lines = [f"{checksum} {name}\n" for name, checksum in sorted(entries)]
    return "".join([_HEADING, *lines]).encode()
