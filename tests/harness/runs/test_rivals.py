"""From an estimator to a verdict: sweeps, fits, `--against` and `--published`."""

import json

import folders
import pandas as pd
import pytest
from digits import ROOT
from plugins import write_plugin

from fsdbench.estimators import FsdError
from fsdbench.harness.options import RunOptions
from fsdbench.harness.planning.selection import choose_methods
from fsdbench.harness.runs.plans import make_plans
from fsdbench.harness.runs.results import add_published, claim
from fsdbench.reports import open_results
from fsdbench.reports.core.paired import versus
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.folder.reading import read_rows


def test_a_sweep_has_each_combination_once():
    methods = choose_methods(["coreset[size=10|40|10,samples=2|none],ewc"])
    assert [method.label for method in methods] == [
        *(f"coreset[samples={n},size={size}]" for size in (10, 40) for n in (2, "none")),
        "ewc",
    ]
    with pytest.raises(FsdError, match="'size' must be"):
        choose_methods(["coreset[size=10|]"])


@pytest.mark.parametrize(
    ("experiment", "estimators", "expected"),
    [
        ("fidelity", "coreset,ngram", {"fidelity", "fidelity on text"}),
        ("frontier", "coreset", {"frontier"}),
        ("frontier", "bgln-s", {"frontier", "ablation"}),
    ],
)
def test_a_run_plans_only_what_was_asked_for(tmp_path, experiment, estimators, expected):
    plans = make_plans([experiment], RunOptions(estimators=estimators, out=tmp_path), [])
    assert expected == {
        f"{table} on text" if "text" in plan.request.data.name else table
        for plan in plans
        for table, _, _ in plan.entries
    }


def test_a_verdict_follows_each_edit_of_a_plugin(run, tiny, tmp_path):
    tiny["fidelity"]["lrs"] = [1e-3, 3e-3, 5e-3, 1e-2]
    for line, verdict in (("", "better"), ("value = 50 * value", "worse")):
        plugin = write_plugin(tmp_path / "p.py", rows=300, estimate=line)
        chosen = "--estimators", "first-rows", "--against", "coreset[size=2]"
        done = run("fidelity", "--plugin", plugin, *chosen, "--fits", 8)
        assert done.status == 0
        (factor,) = (line for line in done.out.splitlines() if line.startswith("factor"))
        assert factor.endswith(verdict)
    scores = open_results(tmp_path / "out").table("fidelity_scores").set_index("estimator")
    assert dict(scores["fits"]) == {"first-rows": 1, "coreset": 8}
    assert scores["nbytes"]["first-rows"] == 300 * 784 * 4


def test_against_needs_something_to_test(run):
    assert "without --estimators" in run("fidelity", "--against", "coreset").err


@pytest.mark.parametrize(
    ("line", "cosine"),
    [
        ("value = 3 * value", 1),
        ("value = 2 * value.detach() - value", -1),
        ("value = value.detach()", float("nan")),
    ],
)
def test_the_gradients_cosine_ignores_the_value(run, tmp_path, line, cosine):
    plugin = write_plugin(tmp_path / "p.py", rows=300, estimate=line)
    assert run("fidelity", "--plugin", plugin, "--estimators", "first-rows").status == 0
    rows = pd.read_csv(tmp_path / "out/tables/fidelity.csv")
    assert list(rows["gradient_cosine"][1::2]) == pytest.approx([cosine] * 2, nan_ok=True)


def test_published_rows_are_marked_never_paired_with_new_ones_and_replace_none(tmp_path):
    where = {"profile": "standard", "dataset": "permuted-mnist", "seed": 20, "source": "v1"}
    folders.write(tmp_path, *(folders.fitted(name, [2, 3], **where) for name in ("mine", "ntk")))
    for _ in range(2):
        with claim(tmp_path):
            add_published(tmp_path)
    published = json.loads((ROOT / "docs/results/run.json").read_text())["pieces"]
    assert len(json.loads((tmp_path / "run.json").read_text())["pieces"]) == len(published) - 3 + 2
    assert read_rows(tmp_path, "cost") == read_rows(ROOT / "docs/results", "cost")
    (chapter,) = (
        c for c in read_chapters(tmp_path) if c.slug == "standard-permuted-mnist-euclidean"
    )
    caution = next(chapter.cautions(chapter.studies[0]))
    assert "on other networks" in caution
    assert "coreset" in caution
    assert "mine" not in caution
    assert set(versus(chapter.studies, "mine", "ntk")["seeds"]) == {1}
    with pytest.raises(FsdError, match="other networks"):
        versus(chapter.studies, "mine", "coreset")
