"""A report's figures and tables, as the names and contents of files."""

import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from fsdbench.reports.render import markup
from fsdbench.reports.render.style import FigureStyle
from fsdbench.reports.render.tables import TextTable
from fsdbench.reports.render.theme import themed

_DRAWN = ".fsdbench-figures"
"""A line for each figure: a hash of what it was drawn from, together with its files."""


class Drawn(NamedTuple):
    stem: str
    png: bytes


class OutputFiles:
    """The first file of a name gets that name. Later ones add their subject's slug to it."""

    def __init__(self, folder: Path, style: FigureStyle) -> None:
        self.contents: dict[str, bytes] = {}
        self._folder, self._style = folder, style
        self._earlier = self._read(_DRAWN).split()

    def add_figure(
        self, name: str, slug: str, inputs: str, make: Callable[[], Figure | None]
    ) -> Drawn | None:
        """It is drawn only if the folder does not have it from the same `inputs`, unedited."""
        stem = self._stem("figures/{}.png", name, slug)
        paths = [f"figures/{stem}.{kind}" for kind in ["png", "pdf", *["svg"] * self._style.svg]]

        def line(files: list[bytes]) -> bytes:
            known = f"{name} {inputs} {self._style}".encode(errors="backslashreplace")
            return hashlib.sha256(b"".join([known, *files])).hexdigest()[:16].encode()

        if line(files := list(map(self._read, paths))) not in self._earlier:
            with themed(self._style):
                if (figure := make()) is None:
                    return None
                files = [*png_and_pdf(figure), *([_svg(figure)] if self._style.svg else [])]
        self.contents.update(zip(paths, files, strict=True))
        self.contents[_DRAWN] = self.contents.get(_DRAWN, b"") + line(files) + b"\n"
        return Drawn(stem, files[0])

    def _read(self, name: str) -> bytes:
        return path.read_bytes() if (path := self._folder / name).is_file() else b""

    def add_table(self, name: str, slug: str, table: TextTable, caption: str) -> None:
        """As Markdown and LaTeX."""
        stem = self._stem("exports/{}.md", name, slug)
        self.contents[f"exports/{stem}.md"] = markup.markdown(table, caption).encode()
        self.contents[f"exports/{stem}.tex"] = markup.latex(table, caption, stem).encode()

    def add_scores(self, name: str, parts: list[pd.DataFrame]) -> None:
        """As one CSV file, if there are any."""
        if parts:
            text = pd.concat(parts).to_csv(index=False, lineterminator="\n", float_format="%.10g")
            self.contents[f"tables/{name}.csv"] = text.encode()

    def _stem(self, pattern: str, name: str, slug: str) -> str:
        if pattern.format(name) not in self.contents:
            return name
        is_safe = re.fullmatch(r"[a-z0-9-]{1,100}", slug)
        return f"{name}--{slug if is_safe else hashlib.sha256(slug.encode()).hexdigest()[:12]}"


def png_and_pdf(figure: Figure) -> tuple[bytes, bytes]:
    png = _png_with_palette(figure)
    figure.set_layout_engine("none")  # The layout is done, and is most of the work.
    # Without a date, the same tables give the same file.
    figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return png, pdf.getvalue()


def _svg(figure: Figure) -> bytes:
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def _png_with_palette(figure: Figure) -> bytes:
    """256 colours take under half the bytes, in the file and in the page that embeds it."""
    figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
    with Image.open(buffer) as image:
        colors = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        colors.save(png := io.BytesIO(), "png", dpi=image.info["dpi"])
    return png.getvalue()
