"""Writing a report's figures and exported tables, and removing stale ones."""

import hashlib
import io
import re
from collections.abc import Collection
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from fsdbench.reports.render import markup
from fsdbench.reports.render.tables import TextTable

_SUFFIXES = {"figures": (".png", ".pdf"), "exports": (".md", ".tex")}


class OutputFiles:
    """The first file of a name gets that name. Later ones add their subject's slug to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: set[Path] = set()

    def add_figure(self, name: str, slug: str, figure: Figure) -> Path:
        """As PNG and PDF. Returns the PNG's path."""
        png, pdf = self._new_paths("figures", name, slug)
        save_figure(figure, png, pdf)
        return png

    def add_table(self, name: str, slug: str, table: TextTable, caption: str) -> None:
        """As Markdown and LaTeX."""
        md, tex = self._new_paths("exports", name, slug)
        md.write_text(markup.markdown(table, caption), encoding="utf-8", newline="\n")
        tex.write_text(markup.latex(table, caption, tex.stem), encoding="utf-8", newline="\n")

    def remove_stale(self, figures: Collection[str], tables: Collection[str]) -> None:
        """Of the files with these names, those that were not written now."""
        for kind, names in (("figures", figures), ("exports", tables)):
            for path in set((self._folder / kind).glob("*")) - self._written:
                if path.suffix in _SUFFIXES[kind] and path.stem.partition("--")[0] in names:
                    path.unlink()

    def _new_paths(self, kind: str, name: str, slug: str) -> list[Path]:
        folder = self._folder / kind
        folder.mkdir(exist_ok=True)
        if folder / f"{name}{_SUFFIXES[kind][0]}" in self._written:
            is_safe = re.fullmatch(r"[a-z0-9-]{1,100}", slug)
            name += f"--{slug if is_safe else hashlib.sha256(slug.encode()).hexdigest()[:12]}"
        paths = [folder / f"{name}{suffix}" for suffix in _SUFFIXES[kind]]
        self._written.update(paths)
        return paths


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
