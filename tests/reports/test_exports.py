"""Tables as Markdown and LaTeX, read back by a Markdown parser and by pdflatex."""

import shutil
import subprocess

import folders
import pytest
from digits import ROOT
from folders import continual, fidelity
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fsdbench.reports import markup
from fsdbench.reports.build import build_report
from fsdbench.reports.tables import Line, TextTable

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
    assert {child.type for own in parts for child in own} <= {"text"}
    return ["".join(child.content for child in own) for own in parts]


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


def test_latex_signs_are_escaped_within_booktabs_rules():
    source = markup.latex(table_of([r"\x{a}_1 5% & $", "-0.5 ± 0.1"]), "On #1.")
    cell = r"\textbackslash{}x\{a\}\_1 5\% \& \$"
    assert f"\\midrule\n{cell} & {cell} \\tabularnewline\n$-$0.5 $\\pm$ 0.1 & " in source
    assert r"\caption[]{On \#1.}" in source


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


def test_a_table_has_its_numbers_and_says_what_they_are_of(tmp_path):
    where = {"profile": "standard", "dataset": "permuted-mnist"}
    pieces = [fidelity("ntk", 1.5, seed=seed, **where) for seed in (20, 21)]
    build_report(folders.write(tmp_path, *pieces, settings={"anchor": {"epochs": 5}}))
    caption, *cells = texts_of(
        (tmp_path / "exports/fidelity.md").read_text("utf-8").replace("<br>", " ")
    )
    assert caption.endswith(
        "On permuted-mnist; standard profile, euclidean distance, seeds 20, 21. "
        "Reduced from the papers: 5 of 15 epochs for the anchor."
    )
    assert cells[cells.index("ntk") + 1].startswith("1.500")


def test_the_papers_own_schedule_is_no_reduction(tmp_path):
    piece = fidelity("ntk", 1.5, dataset="permuted-mnist")
    build_report(folders.write(tmp_path, piece, settings={"anchor": {"epochs": 15}}))
    assert "Reduced" not in (tmp_path / "exports/fidelity.md").read_text("utf-8")


def test_table_8_has_the_ablations_and_stale_tables_go(tmp_path):
    pieces = [*continual("bgln-s-var", [[90], [83, 100]]), *continual("ewc", [[90], [50, 100]])]
    (exports := folders.write(tmp_path, *pieces) / "exports").mkdir()
    for name in ("table-4.tex", "mine.tex"):
        (exports / name).write_text("earlier")
    build_report(tmp_path)
    table = (exports / "table-8.md").read_text("utf-8")
    assert "| bgln-s-var | -7.00" in table
    assert "ewc" not in table
    assert [(exports / name).exists() for name in ("table-4.tex", "mine.tex")] == [False, True]


def test_a_table_keeps_the_pages_cautions(tmp_path):
    build_report(folders.write(tmp_path, folders.cost("a", 9), folders.cost("b", 9, "another CPU")))
    assert "different processors" in (tmp_path / "exports/cost.tex").read_text("utf-8")


def test_a_wide_tables_long_names_are_broken_and_lose_nothing():
    name = "s-fsvi[batch_size=128,decay=none,lr=0.0005,strength=1.0]"
    table = TextTable(["split-mnist-single-head"] * 5, [Line(name, ["1"] * 5, False)], "Name", [])
    source = markup.latex(table, "On x.", "table-1--a b")
    assert r"\label{tab:table-1-a-b}" in source
    assert r"split-mnist-\\ \scriptsize single-head" in source
    whole = source.replace(r"\\ \scriptsize ", "")
    assert r"s-fsvi{[}batch\_size=128,decay=none,lr=0.0005,strength=1.0{]}" in whole


def test_a_caption_tells_of_fewer_seeds_and_a_footnote_of_a_task_hardly_learned(tmp_path):
    good, poor = [[90], [80, 90]], [[60], [59, 90]]
    pieces = [*continual("a", good), *continual("b", good), *continual("c", poor)]
    build_report(folders.write(tmp_path, *pieces))
    table = (tmp_path / "exports/table-2.md").read_text("utf-8")
    assert table.count("behind the median") == 1
    assert "c was over 20 points behind the median method right after learning task 1. " in table
    assert "or fewer" not in table
    build_report(folders.write(tmp_path / "more", *pieces, *continual("a", good, seed=2)))
    assert "seeds 1, 2, or fewer" in (tmp_path / "more/exports/table-2.md").read_text("utf-8")


def test_a_table_repeats_only_the_cautions_about_its_own_cells(tmp_path):
    good, poor, edge = [[90], [80, 90]], [[60], [59, 90]], {"at_edge": True}
    pieces = [
        *continual("bgln-s-var", good, run=edge),
        folders.tuning("bgln-s-var", [(1, "", None, 90)]),
        *continual("s-fsvi", good),
        *(piece for label in "ab" for piece in continual(label, good, dataset="split-cifar")),
        *continual("s-fsvi", poor, dataset="split-cifar"),
    ]
    build_report(folders.write(tmp_path, *pieces))
    for name, counts in {"table-1": (1, 1), "table-8": (1, 0), "s-fsvi-table": (0, 0)}.items():
        table = (tmp_path / f"exports/{name}.md").read_text("utf-8")
        assert (table.count(" edge"), table.count("behind the median")) == counts, name
