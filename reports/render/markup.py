"""A table of text as Markdown and as LaTeX. Whatever its cells hold stays text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from fsdbench.reports.render.tables import Line, TextTable
from fsdbench.reports.render.text import printable

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]<>|&$~#!@]|:(?=\S)|(?<=www)\.")
_LATEX = str.maketrans(
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    # In braces, these cannot be read as the option of a line break before them.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {mark: rf"\textsuperscript{{{part}}}" for mark, part in zip("ᵃᵇᶜᵈᵉ²", "abcde2", strict=True)}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {'"': r"\texttt{\char34}", "–": "--", "’": "'", "“": "``", "”": "''", "†": r"\dag{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "÷": r"$\div$", "∞": r"$\infty$", "★": r"$\star$"}
    | {"Σ": r"$\Sigma$", "ₗ": "$_l$", "…": r"\ldots{}", "µ": r"$\mu$", "—": "---"}
    | {"‡": r"\ddag{}"}
)
# pdflatex stops at most letters beyond Latin-1, and at these few within it.
_BEYOND_TEX = re.compile(r"[^ -~À-ÿ]|[ÐðÞþ]")
_FEW_COLUMNS = 4
# In letters. More footnotes would leave the numbers no room in their float.
_FEW_FOOTNOTES = 1500
_PACKAGES = "% Needs \\usepackage{booktabs, graphicx, longtable}."


def markdown(table: TextTable, caption: str, bare: bool = False) -> str:
    """A bare table has no caption and no footnotes."""

    def row(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = len(table.headings)
    rows = [
        row([_markdown(cell) for cell in (table.corner, *table.headings)]),
        row(["---", *["---" if table.prose else "--:"] * columns]),
    ]
    for line, starts_group in _grouped(table):
        if starts_group:
            rows.append(row([f"**{_markdown(line.group)}**", *[""] * columns]))
        rows.append(row(["<br>".join(cell) for cell in _cells(line, _markdown, "**{}**")]))
    if bare:
        return "\n".join(rows) + "\n"
    return (
        "\n\n".join([_markdown(caption), "\n".join(rows), *map(_markdown, table.footnotes)]) + "\n"
    )


def latex(table: TextTable, caption: str, label: str = "", bare: bool = False) -> str:
    """With booktabs' rules. Numbers float, and shrink to fit the page; prose runs over pages.

    A bare table is just the `tabular`, after comments that hold its caption and footnotes.
    """
    if len(table.headings) > _FEW_COLUMNS:
        lines = [replace(line, name=_folded(line.name, 22)) for line in table.lines]
        table = replace(table, headings=[_folded(part, 14) for part in table.headings], lines=lines)
    columns, sides = 1 + len(table.headings), "l" + "r" * len(table.headings)

    def row(line: Line, align: str = "t") -> str:
        cells = zip(_cells(line, _signed, r"\textbf{{\boldmath {}}}"), sides, strict=True)
        return " & ".join(_stack(*cell, align, table.prose) for cell in cells) + r" \tabularnewline"

    head = [r"\toprule", row(Line(table.corner, table.headings, False), "b"), r"\midrule"]
    body = []
    for line, starts_group in _grouped(table):
        if starts_group:
            kind = r"p{\dimexpr\linewidth-2\tabcolsep}" if table.prose else "l"
            title = rf"\multicolumn{{{columns}}}{{{kind}}}{{\textit{{{_latex(line.group)}}}}}"
            body += [r"\addlinespace", title + r" \\*"]
        body.append(row(line))
        if not table.prose and "\n" in "".join(line.cells):  # Small print belongs to the row above.
            body.append(r"\addlinespace[2pt]")
    if bare:
        comments = [f"% {_latex(words)}" for words in (caption, *table.footnotes)]
        rows = [rf"\begin{{tabular}}{{{sides}}}", *head, *body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([r"% Needs \usepackage{booktabs}.", *comments, *rows]) + "\n"
    title = rf"\caption[]{{{_latex(caption)}}}"
    if key := re.sub("[^A-Za-z0-9]+", "-", label):
        title += rf"\label{{tab:{key}}}"
    notes = [rf"\par\noindent{{\footnotesize {_latex(note)}\par}}" for note in table.footnotes]
    if table.prose:
        column = rf"p{{\dimexpr\linewidth/{columns}-2\tabcolsep}}"
        start = [r"{\footnotesize", rf"\begin{{longtable}}{{{column * columns}}}", title + r" \\"]
        parts = [*start, *head, *body, r"\bottomrule", r"\end{longtable}}", *notes]
    else:
        after = []
        if sum(map(len, table.footnotes)) > _FEW_FOOTNOTES:
            which = rf"Table~\ref{{tab:{key}}}" if key else "the table"
            notes, after = [], [rf"\par\noindent{{\footnotesize Notes on {which}:\par}}", *notes]
        # The numbers get the height that the caption (box 2) and the footnotes (box 4) leave.
        room = r"\dimexpr\textheight-\ht2-\dp2-\ht4-\dp4-2\baselineskip\relax"
        parts = [
            *(r"\begin{table}", r"\centering", rf"\setbox2\vbox{{{title}}}"),
            *(r"\setbox4\vbox{\raggedright", *notes, "}", r"\sbox0{%"),
            rf"\begin{{tabular}}[b]{{{sides}}}",
            *(*head, *body, r"\bottomrule", r"\end{tabular}}"),
            r"\ifdim\wd0>\linewidth \sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi",
            rf"\edef\fsdroom{{\the{room}}}",
            r"\ifdim\fsdroom<.3\textheight \def\fsdroom{.3\textheight}\fi",
            r"\ifdim\ht0>\fsdroom\relax \sbox0{\resizebox{!}{\fsdroom}{\usebox0}}\fi",
            *(r"\unvbox2 \smallskip\usebox0\par\smallskip\unvbox4", r"\end{table}", *after),
        ]
    return "\n".join([_PACKAGES, *parts]) + "\n"


def _grouped(table: TextTable) -> Iterator[tuple[Line, bool]]:
    group = ""
    for line in table.lines:
        yield line, line.group not in ("", group)
        group = line.group


def _cells(line: Line, escape: Callable[[str], str], bold: str) -> Iterator[list[str]]:
    """The name and each cell, as escaped lines. `bold` is a format for the marked spans."""
    for column, cell in enumerate([line.name, *line.cells], -1):
        first, *rest = cell.split("\n")
        marked, done = "", 0
        for _, start, stop in sorted(span for span in line.bold if span.column == column):
            marked += escape(first[done:start]) + bold.format(escape(first[start:stop]))
            done = stop
        yield [marked + escape(first[done:]), *map(escape, rest)]


def _folded(text: str, width: int) -> str:
    """With long lines broken after a space, a comma, a hyphen or a bracket."""
    piece = rf".{{1,{width}}}$|.{{0,{width}}}[ ,\[-]|.+?(?:[ ,\[-]|$)"
    return "\n".join(part.rstrip() for part in re.findall(piece, text, re.MULTILINE))


def _markdown(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", printable(text)).replace("\n", "<br>")


def _latex(text: str) -> str:
    # TeX would join two hyphens into a dash.
    parts = re.split(r"(?<=-)(?=-)", printable(text).replace("\n", " "))
    escaped = "{}".join(part.translate(_LATEX) for part in parts)
    return _BEYOND_TEX.sub(lambda sign: f"<U+{ord(sign[0]):04X}>".translate(_LATEX), escaped)


def _signed(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", _latex(text))


def _stack(lines: list[str], side: str, align: str, prose: bool) -> str:
    if prose:
        return r"\raggedright " + r"\par ".join(lines)
    if len(lines) == 1:
        return lines[0]
    joined = r"\\[-2pt] \scriptsize ".join(lines)
    return rf"\begin{{tabular}}[{align}]{{@{{}}{side}@{{}}}}{joined}\end{{tabular}}"
