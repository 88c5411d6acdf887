"""A report's figures and tables, as the names and contents of files."""

import hashlib
import io
import re
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from fsdbench.reports.render import markup
from fsdbench.reports.render.tables import TextTable


class Drawn(NamedTuple):
    stem: str
    png: bytes


class OutputFiles:
    """The first file of a name gets that name. Later ones add their subject's slug to it."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}

    def add_figure(self, name: str, slug: str, figure: Figure) -> Drawn:
        """As PNG and PDF."""
        stem = self._stem("figures/{}.png", name, slug)
        png, pdf = png_and_pdf(figure)
        self.contents |= {f"figures/{stem}.png": png, f"figures/{stem}.pdf": pdf}
        return Drawn(stem, png)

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


def _png_with_palette(figure: Figure) -> bytes:
    """256 colours take under half the bytes, in the file and in the page that embeds it."""
    figure.savefig(buffer := io.BytesIO(), format="png", pil_kwargs={"compress_level": 0})
    with Image.open(buffer) as image:
        colors = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        colors.save(png := io.BytesIO(), "png", dpi=image.info["dpi"], optimize=True)
    return png.getvalue()
