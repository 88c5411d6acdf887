"""The example notebook, in a real kernel and with two worker processes."""

import nbformat
from digits import ROOT
from nbclient import NotebookClient

from fsdbench.reports import open_results

NO_PAGE_FIGURES = """
from fsdbench.harness.cli.commands import heavy_imports

with heavy_imports():
    import fsdbench.harness.runs.run, fsdbench.reports.build
fsdbench.reports.build.draw = lambda *_: None
"""


def test_a_new_estimator_reaches_figure_3a_and_an_edit_reruns_only_it(tmp_path):
    notebook = nbformat.read(ROOT / "examples/new_estimator.ipynb", 4)
    define, run, draw, *_ = (cell for cell in notebook.cells if cell.cell_type == "code")
    edited = define.source.replace("return context.distance", "return 100 * context.distance")
    again = [nbformat.v4.new_code_cell(code) for code in (define.source, run.source)]
    changed = [nbformat.v4.new_code_cell(code) for code in (edited, run.source)]
    notebook.cells = [nbformat.v4.new_code_cell(NO_PAGE_FIGURES), *notebook.cells, *again, *changed]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    def printed(cell):
        return "".join(output.get("text", "") for output in cell.outputs)

    assert "centroids" in run.outputs[-1]["data"]["text/html"]
    assert "image/png" in draw.outputs[-1]["data"]
    assert "k-means (ours)" in (tmp_path / "ratios.svg").read_text("utf-8")
    assert "0 jobs to run" in printed(again[1]).splitlines()[0]
    assert "1 jobs to run" in printed(changed[1]).splitlines()[0]
    ratios = open_results(tmp_path / "results").table("fidelity_scores").set_index("label")["ratio"]
    assert 50 < ratios["centroids"] < 200
