"""Tables as Markdown and LaTeX, read back by a Markdown parser and by pdflatex."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from digits import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fsdbench.reports.render import markup
from fsdbench.reports.render.tables import Line, Span, TextTable

HOSTILE = [r"\input{secret}", "50% & $5_a^b #1 ~x", "[2em]*", "<b>a|b</b>", "--flag", "`x` **y**"]

needs_tex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and Poppler"
)


def table_of(texts, prose=False):
    lines = [Line(text, [text], False) for text in texts]
    return TextTable(["Value"], lines, "Name", [], prose=prose)


def texts_of(markdown):
    """Of each paragraph and cell. Any markup fails."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    parts = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for part in parts for child in part} <= {"text"}
    return ["".join(child.content for child in part) for part in parts]


def typeset(folder, body):
    preamble = r"\documentclass{article}\usepackage{booktabs, graphicx, longtable}"
    source = "\n".join([preamble, r"\begin{document}", body, r"\end{document}"])
    (folder / "paper.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode"]
    done = subprocess.run([*command, "paper.tex"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-1500:]
    assert "Float too large" not in done.stdout
    return subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder).decode()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.sampled_from(HOSTILE) | st.text("\\`*_[]()<>|&$~#!@:;-+=. a1", min_size=1).map(str.strip))
def test_a_markdown_cell_reads_back_as_its_text(text):
    read = texts_of(markup.markdown(table_of([text]), f"On {text}."))
    assert read == [f"On {text}.", "Name", "Value", text, text]


@pytest.mark.parametrize("prose", [False, True])
def test_text_adds_no_active_sign_or_command_to_latex(prose):
    """This needs no TeX. Beside a plain table, only commands that print one sign are new."""

    def active(texts):
        source = markup.latex(table_of(texts, prose), " ".join(texts))
        source = re.sub(r"\\(text[a-z]+\{\}|[&%$#_{}])", "", source)
        return re.findall(r"\\[a-zA-Z]+|[&%$#_^~]", source)

    assert active(HOSTILE) == active(["plain"] * len(HOSTILE))


@needs_tex
@pytest.mark.parametrize("prose", [False, True])
def test_hostile_text_is_typeset_and_not_run(tmp_path, prose):
    text = typeset(tmp_path, markup.latex(table_of([*HOSTILE, "naïve 日本語"], prose), HOSTILE[0]))
    for part in (r"\input{secret}", "50% & $5", "[2em]*", "<b>a|b</b>", "--flag", "<U+65E5>"):
        assert part in text


@needs_tex
def test_the_published_tables_compile(tmp_path):
    sources = [path.read_text("utf-8") for path in ROOT.glob("docs/results/exports/*.tex")]
    text = typeset(tmp_path, "\\clearpage\n".join(sources))
    assert f"Table {len(sources)}:" in text


@needs_tex
def test_a_bare_table_with_bold_values_and_one_with_many_footnotes_compile(tmp_path):
    line = Line("a & b", ["-1.5 ± 2‡\n-3 to 1"], False, bold=[Span(0, 0, 4)])
    table = TextTable(["Value"], [line], footnotes=["Unseen\nwords"])
    bare = markup.latex(table, "Unseen\ncaption", bare=True)
    assert r"\textbf{\boldmath $-$1.5} $\pm$ 2\ddag{}" in bare
    long = markup.latex(replace(table, footnotes=["Mind this. " * 20] * 40), "Long", "long")
    text = typeset(tmp_path, rf"\fbox{{{bare}}}{long}")
    assert (text.count("a&b") + text.count("a & b"), text.count("Mind"), "Unseen" in text) == (
        2,
        800,
        False,
    )


def test_a_wide_tables_long_names_are_broken_and_lose_nothing():
    name = "s-fsvi[batch_size=128,decay=none,lr=0.0005,strength=1.0]"
    table = TextTable(["split-mnist-single-head"] * 5, [Line(name, ["1"] * 5, False)], "Name", [])
    lines = re.sub(r"\\[a-z]+ ?|[{}]|\\(?=_)", "", markup.latex(table, "On x.")).split(
        "\\\\[-2pt] "
    )
    for text in (name, table.headings[0]):
        assert text in "".join(lines)
        assert not any(text in line for line in lines)
