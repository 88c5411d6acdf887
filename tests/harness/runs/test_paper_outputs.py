"""Figures and tables by name, and `--dry-run`."""

import json
import re

import pandas as pd
import pytest
from digits import write_digits

from fsdbench.datasets import DATASETS
from fsdbench.datasets.builtin.downloads import without_downloads
from fsdbench.estimators import FsdError
from fsdbench.harness.options import ProblemOptions, RunOptions
from fsdbench.harness.planning.problem import load_problem
from fsdbench.harness.runs.paper_outputs import PAPER_OUTPUTS, canonical
from fsdbench.harness.runs.plans import make_plans
from fsdbench.reports.claims.evidence import AUTHORS_SETTINGS


@pytest.fixture
def planned(tmp_path):
    """(data set, table, label) of all that these names would run, with no data at hand."""

    def cells(*names, profile="standard"):
        with without_downloads():
            options = RunOptions(profile=profile, data_dir=tmp_path, out=tmp_path, seeds=[20])
            plans = make_plans(names, options, ())
        return {
            (plan.request.data.name, table, label)
            for plan in plans
            for table, _, label in plan.entries
        }

    return cells


@pytest.mark.parametrize("name", ["Figure 3a", "fig3a", "FIG. 3A", "figure_3a", "figure-3a"])
def test_a_name_may_be_spelled_as_in_a_paper(name):
    assert canonical(name) == "figure-3a"


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(FsdError, match=r"table-3.*table-4"):
        canonical("Table 3")


def test_table_8_runs_its_own_cells_and_mixture(planned):
    cells = {(data, label) for data, table, label in planned("table-8") if table == "continual"}
    rows = ["bgln-d-var", "bgln-s-var", "bgln-s-coreset", "mixture"]
    assert {(data, label) for data in ("split-mnist", "permuted-mnist") for label in rows} <= cells
    assert {label for _, label in cells} == set(rows)
    assert not {data for data, _ in cells} & {"split-fashion", "split-mnist-single-head"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("figure-1", {("toy-curve", "toy")}),
        ("figure-4", {("split-cifar", "fidelity"), ("split-cifar", "linearization")}),
        ("figure-5", {("split-cifar", "continual"), ("split-cifar", "continual_matrix")}),
    ],
)
def test_a_figure_needs_one_data_set(planned, name, expected):
    assert {(data, table) for data, table, _ in planned(name) if table != "tuning"} == expected


@pytest.mark.parametrize("name", PAPER_OUTPUTS)
def test_the_quick_profile_has_jobs_for_every_name(planned, name):
    assert planned(name, profile="quick")


def test_the_standard_profile_runs_the_cells_that_the_claims_prefer(planned):
    # VCL's full protocol takes hours, so it has only its authors' strength.
    vcl = AUTHORS_SETTINGS["permuted-mnist"]["vcl-coreset"]
    labels = "s-fsvi[variant=authors]", "fromp[variant=authors]", vcl
    assert {("permuted-mnist", "continual", label) for label in labels} <= planned("continual")


def test_a_figure_by_name_is_drawn_and_pointed_to(command, tiny, tmp_path):
    write_digits(tmp_path / "data", train=300)
    data = ["--dataset", "permuted-mnist", "--data-dir", tmp_path / "data"]
    out = tmp_path / "out"
    done = command("run", "Figure 3a", "--estimators", "ewc", *data, "--out", out, "--jobs", 1)
    assert done.status == 0
    assert f"figure-3a: {out}/figures/figure-3a.pdf, {out}/figures/figure-3a.png" in done.out
    pieces = json.loads((out / "run.json").read_text())["pieces"]
    assert {piece["experiment"] for piece in pieces} == {"fidelity"}


def test_a_dry_run_counts_the_jobs_of_the_real_one_and_writes_nothing(run, tmp_path):
    arguments = ["fidelity", "minimization", "--estimators"]
    listed = run(*arguments, "ewc", "--dry-run")
    assert listed.status == 0
    assert not (tmp_path / "out").exists()
    count = re.search(r"(\d+) jobs to run, 0 already stored", listed.out)[1]
    assert f"{count} jobs to run, 0 already stored" in run(*arguments, "ewc").err
    assert "\n0 jobs to run" in run(*arguments, "ewc", "--dry-run").out
    more = run(*arguments, "ewc,ntk", "--dry-run").out
    assert "\n2 jobs to run" in more
    assert "ewc" not in more
    assert set(pd.read_csv(tmp_path / "out/tables/fidelity.csv")["label"]) == {"ewc"}


def test_the_paper_profile_is_listed_without_its_data(command, tmp_path):
    empty = ["--data-dir", tmp_path / "data", "--out", tmp_path / "out"]
    done = command("run", "--profile", "paper", "--seeds", 20, "--dry-run", *empty)
    assert done.status == 0
    assert list(tmp_path.iterdir()) == []
    assert "unknown" not in done.out
    for dataset in ("permuted-mnist", "split-cifar", "housing", "mnist"):
        assert re.search(rf" (s|min|h) +\d+ jobs on {dataset}:", done.out)
    assert re.search(r"About [\d,]+ h in all", done.out)


@pytest.mark.parametrize("name", ["permuted-mnist", "split-mnist", "split-mnist-single-head"])
def test_a_placeholder_has_the_shape_of_its_data(tmp_path, name):
    write_digits(tmp_path, train=300, test=200)
    real = load_problem(ProblemOptions(dataset=name, data_dir=tmp_path), name).data
    placeholder = DATASETS[name].placeholder(name, real.network)
    for field in ("tasks", "classes", "features", "input_shape", "multi_head", "loss"):
        assert getattr(placeholder, field) == getattr(real, field)


def test_two_names_together_run_what_each_would(planned):
    each = [planned(name, profile="quick") for name in ("figure-2", "table-8")]
    assert planned("figure-2", "table-8", profile="quick") == each[0] | each[1]


def test_somebody_elses_exports_are_left_alone(run, tmp_path):
    (tmp_path / "out/exports").mkdir(parents=True)
    done = run("fidelity")
    assert (done.status, "has exports but no run.json" in done.err) == (2, True)


def test_a_rerun_from_the_store_keeps_the_record_of_who_did_the_work(run, tmp_path):
    arguments, path = ["fidelity", "--estimators", "ewc"], tmp_path / "out/run.json"
    run(*arguments)
    manifest = json.loads(path.read_text())
    (record,) = manifest["runs"].values()
    record["hardware"]["processor"] = "a cluster's node"
    manifest["runs"], manifest["pieces"][0]["run"] = {"earlier": record}, "earlier"
    path.write_text(json.dumps(manifest))
    assert run(*arguments).status == 0
    assert json.loads(path.read_text()) == manifest
