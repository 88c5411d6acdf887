"""The manual's distance, learner and experiment, each through `--dry-run`, `run` and `report`."""

import json
import re

import pandas as pd
import pytest
from checkout import Checkout
from digits import ROOT, write_digits

from fsdbench.estimators import FsdError, load_plugin


def blocks(page, language="python"):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def plugin_from(page, folder):
    (code,) = (block for block in blocks(page) if "@register_" in block)
    (path := folder / "plugin.py").write_text(code)
    return path


def sources(folder):
    return {piece["source"] for piece in json.loads((folder / "run.json").read_text())["pieces"]}


def test_a_distance(run, command, tmp_path):
    plugin, out = plugin_from("library.md", tmp_path), tmp_path / "out"
    chosen = ["fidelity", "--plugin", plugin, "--distance", "absolute", "--estimators", "exact,ewc"]
    assert "fidelity of exact" in run(*chosen, "--dry-run").out
    done = run(*chosen, jobs=2)
    assert done.status == 0, done.err
    rows = pd.read_csv(out / "tables/fidelity.csv")
    assert set(zip(rows["distance"], rows["estimator"], strict=True)) == {("absolute", "exact")}
    assert list(rows["estimate"]) == pytest.approx(list(rows["true_fsd"]), rel=1e-4)
    assert command("report", out).status == 0
    assert "Hessian" in (out / "index.html").read_text("utf-8")  # Why ewc was skipped.

    before = sources(out)
    plugin.write_text(plugin.read_text().replace("sum(-1)", "sum(-1) * 2"))
    assert run(*chosen).status == 0
    doubled = pd.read_csv(out / "tables/fidelity.csv")["true_fsd"]
    assert list(doubled) == pytest.approx(list(2 * rows["true_fsd"]))
    assert not before & sources(out)


def test_a_learner(run, command, tiny, tmp_path):
    tiny["continual"] |= {"tasks": 2}
    tiny["continual"]["tuning"] |= {"trials": 2, "strengths": [0.1]}
    plugin, out = plugin_from("learners.md", tmp_path), tmp_path / "out"
    chosen = ["continual", "--plugin", plugin, "--estimators", "rehearse[rows=7,epochs=1]"]
    assert re.search(r"\d+ s  tuning of rehearse", run(*chosen, "--dry-run").out)
    done = run(*chosen, jobs=2)
    assert done.status == 0, done.err
    assert pd.read_csv(out / "tables/continual.csv")["chosen_by"].item() == "search"
    assert list(pd.read_csv(out / "tables/continual_matrix.csv")["datapoints"]) == [7, 14, 14]
    assert "rehearse" in command("report", out).out


def test_a_learner_cannot_take_an_estimators_name(tmp_path):
    plugin = plugin_from("learners.md", tmp_path)
    plugin.write_text(plugin.read_text().replace('"rehearse"', '"ewc"'))
    with pytest.raises(FsdError, match="an estimator's name"):
        load_plugin(plugin)


def test_an_experiment(tmp_path):
    checkout, page = Checkout(tmp_path), "adding-an-experiment.md"
    (experiment, section), (settings,) = blocks(page), blocks(page, "toml")
    (checkout.source / "harness/experiments/spread.py").write_text(experiment)
    with (checkout.source / "harness/profiles.toml").open("a") as file:
        file.write(settings)
    write_digits(tmp_path / "data", train=300)
    chosen = ["--dataset", "permuted-mnist", "--data-dir", "data", "--estimators", "ewc,bgln-s-var"]
    said = checkout.commands(["run", *chosen, "--dry-run"], ["run", "spread", *chosen, "--jobs", 1])
    assert re.search(r"\d+ s  spread of ewc", said)
    assert "no section" in said
    (checkout.source / "reports/sections/spread.py").write_text(section)
    checkout.fsdbench("report", "results")
    scores = pd.read_csv(tmp_path / "results/tables/spread_scores.csv").set_index("label")["value"]
    assert scores["ewc"] < 1e-6 < 0.01 < scores["bgln-s-var"]
    assert (tmp_path / "results/figures/spread.png").exists()
    assert "How much does an estimate vary?" in (tmp_path / "results/index.html").read_text("utf-8")
