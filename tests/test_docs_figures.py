"""The manual's tables of results agree with `docs/results`, to the digits that they show."""

import math
import re
from functools import cache

import pandas as pd
import pytest
from digits import ROOT

from fsdbench.reports.folder.reading import read_manifest

UNITS = {"": 1, "B": 1, "kB": 1e3, "MB": 1e6, "ms": 1e-3, "s": 1}
CIFAR = "split-cifar-subset-11f4de4b"
BENCHMARKS = {"Split MNIST": "split-mnist", "Single head": "split-mnist-single-head"}
BENCHMARKS |= {"Fashion": "split-fashion", "Permuted": "permuted-mnist"}
BENCHMARKS |= {"Permuted, 2×512": "permuted-mnist-wide", "CIFAR subset": CIFAR}
SECTIONS = {"## A small transformer": "text-small", "## distilgpt2": "gpt2-text"}
SECTIONS |= {"## ResNet-18": "resnet-cifar-subset-11f4de4b"}


@cache
def published(name):
    return pd.read_csv(ROOT / f"docs/results/tables/{name}.csv")


def select(table, **wanted):
    rows = published(table)
    return rows[(rows[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def one(table, **wanted):
    (row,) = select(table, **wanted).to_dict("records")
    return row


def rows_of(page, heading, section=""):
    """Of the next table that has this heading: each row's first cell, and its others by heading."""
    text = (ROOT / page).read_text("utf-8")
    tables = re.findall(r"(?:^\|.*\n)+", text[text.index(section) :], re.MULTILINE)
    cells = [[re.findall(r"\| *(.*?) *(?=\|)", line) for line in t.splitlines()] for t in tables]
    headings, _, *rows = next(table for table in cells if heading in table[0])
    assert rows
    for first, *others in rows:
        label = re.match(r"`(.*?)`", first)
        yield label[1] if label else first, dict(zip(headings[1:], others, strict=True))


def assert_shows(cell, *values):
    shown = re.findall(r"(-?\d+(?:\.(\d+))?)(?: (B|kB|MB|ms|s))?", cell)
    for (number, decimals, unit), value in zip(shown, values, strict=True):
        assert float(number) == pytest.approx(value / UNITS[unit], abs=0.501 / 10 ** len(decimals))


def test_the_readmes_leaderboard():
    for label, cells in rows_of("README.md", "Penalty FSD"):
        row = one("frontier_scores", name=label, dataset="permuted-mnist")
        for cell, column in zip(
            cells.values(), ("factor", "penalty_fsd", "state_nbytes"), strict=True
        ):
            assert_shows(cell, row[column])


def test_the_whole_leaderboard():
    for label, cells in rows_of("docs/results.md", "Band"):
        scores = one("fidelity_scores", name=label, dataset="permuted-mnist")
        cost = one("cost_scores", name=label, dataset="permuted-mnist")
        values = [cost["nbytes"] - cost["anchor_nbytes"]]
        values += [scores[name] for name in ("factor", "spearman", "kendall", "band_spearman")]
        values.append(one("minimization_scores", name=label, dataset="permuted-mnist")["true_fsd"])
        values.append(cost["gradient_seconds"])
        assert_shows(" | ".join(cells.values()), *values)


def test_accuracy_against_memory():
    mixtures, coresets = (
        select("frontier_scores", estimator=name, dataset="permuted-mnist")
        .sort_values("state_nbytes")
        .to_dict("records")
        for name in ("mixture", "coreset")
    )
    rows = rows_of("docs/results.md", "Stored images")
    for (size, cells), *both in zip(rows, mixtures, coresets, strict=True):
        values = [row[column] for column in ("factor", "penalty_fsd") for row in both]
        assert_shows(
            " | ".join([size, *list(cells.values())[1:]]), both[0]["state_nbytes"], *values
        )


def test_the_ablation():
    for inputs, cells in rows_of("docs/results.md", "Bernoulli gates"):
        for cell, gates in zip(cells.values(), ("real", "anchor", "bernoulli"), strict=True):
            row = one(
                "ablation_scores",
                inputs=inputs.split()[0].lower(),
                gates=gates,
                dataset="permuted-mnist",
            )
            assert_shows(cell, row["factor"])


def test_fidelity_on_cifar():
    for label, cells in rows_of("docs/results.md", "Paper's Kendall"):
        row = one("fidelity_scores", name=label, dataset=CIFAR)
        for name in ("Factor", "Spearman", "Kendall"):
            assert_shows(cells[name], row[name.lower()])


@pytest.mark.parametrize(("section", "dataset"), SECTIONS.items())
def test_fidelity_on_text_and_photographs(section, dataset):
    rows = dict(rows_of("docs/pretrained-results.md", "LoRA", section))
    assert set(rows) == set(select("fidelity_scores", dataset=dataset)["name"])
    for label, cells in rows.items():
        scores = one("fidelity_scores", name=label, dataset=dataset)
        families = [
            one("families_scores", name=label, dataset=dataset, family=family)["factor"]
            for family in ("finetuned", "lora", "quantized", "pruned")
        ]
        assert_shows(" | ".join(cells.values()), scores["factor"], scores["spearman"], *families)


@pytest.mark.parametrize(("section", "dataset"), SECTIONS.items())
def test_penalties_on_text_and_photographs(section, dataset):
    rows = dict(rows_of("docs/pretrained-results.md", "Old task", section))
    assert set(rows) == set(select("minimization_scores", dataset=dataset)["name"])
    for label, cells in rows.items():
        row = one("minimization_scores", name=label, dataset=dataset)
        columns = ("true_fsd", "old_accuracy", "test_accuracy")
        assert_shows(" | ".join(cells.values()), *(row[column] for column in columns))


def test_text_at_equal_bytes():
    rows = dict(rows_of("docs/pretrained-results.md", "Penalty FSD"))
    assert set(rows) == set(select("frontier_scores", dataset="text-small")["name"])
    for label, cells in rows.items():
        row = one("frontier_scores", name=label, dataset="text-small")
        assert_shows(
            " | ".join(cells.values()), row["state_nbytes"], row["factor"], row["penalty_fsd"]
        )


def test_costs_on_text_and_photographs():
    for label, cells in rows_of("docs/pretrained-results.md", "Plain pass"):
        named = cells.pop("Data set").strip("`")
        (dataset,) = (name for name in SECTIONS.values() if name.startswith(named))
        row = one("cost_scores", name=label, dataset=dataset)
        times = (row[f"{work}_seconds"] for work in ("fit", "gradient", "reference"))
        assert_shows(" | ".join(cells.values()), row["nbytes"] - row["anchor_nbytes"], *times)


def test_what_self_sample_keeps_of_both_texts():
    runs = [
        run
        for run in read_manifest(ROOT / "docs/results")["runs"].values()
        if run["data"]["name"] == "gpt2-text" and "minimization" in run["settings"]
    ]
    assert runs
    free, held = (
        one("minimization_scores", name=name, dataset="gpt2-text")
        for name in ("none", "self-sample")
    )
    text = (ROOT / "docs/pretrained-results.md").read_text("utf-8")
    for run in runs:
        old = run["anchors"][0]["score"]
        # The target lies this share of the way back from the unpenalized score to the anchor's.
        share = run["settings"]["minimization"]["margin_share"]
        new = free["accuracy"] - (free["accuracy"] - free["target_accuracy"]) / share
        rise, fall = (
            100 * math.log(held[column] / start) / math.log(free[column] / start)
            for column, start in (("old_accuracy", old), ("accuracy", new))
        )
        assert_shows(re.search("Before fine-tuning.*\n.*", text)[0], old, 100 - rise, fall)


def test_influence():
    for label, cells in rows_of("docs/results.md", "`housing`"):
        for dataset, cell in cells.items():
            row = one("influence_scores", label=label, dataset=dataset.strip("`"), damping=0.001)
            assert_shows(cell, *pd.Series(row)[["pearson", "spearman", "factor"]].dropna())


@pytest.mark.parametrize("page", ["README.md", "docs/continual-results.md"])
def test_continual_accuracies(page):
    for label, cells in rows_of(page, "Single head"):
        if stored := cells.pop("Stored", None):
            assert_shows(
                stored, one("continual_scores", label=label, dataset="permuted-mnist")["nbytes"]
            )
        for heading, cell in cells.items():
            rows = select("continual_scores", label=label, dataset=BENCHMARKS[heading])
            assert_shows(cell, *rows[["accuracy", "accuracy_std"]].stack().dropna())


def test_the_accuracies_with_the_authors_weight():
    for method, cells in rows_of("docs/continual-results.md", "Benchmark"):
        label = method.replace("strength=1]", "strength=1.0]")
        row = one("continual_scores", label=label, dataset=BENCHMARKS[cells["Benchmark"]])
        assert_shows(cells["Accuracy"], row["accuracy"])


def test_the_authors_protocol_on_the_wide_network():
    for label, cells in rows_of("docs/continual-results.md", "First task"):
        run = {"label": label, "dataset": "permuted-mnist-wide"}
        assert_shows(cells["Accuracy"], one("continual_scores", **run)["accuracy"])
        first = one("continual_matrix", **run, task=1, learned=10)
        assert_shows(cells["First task"], first["accuracy"])


def test_the_counts_of_verdicts():
    rows = dict(rows_of("docs/papers.md", "Not tested"))
    assert list(rows) == list(published("claims")["claim"].unique())
    for claim, cells in rows.items():
        verdicts = select("claims", claim=claim)["verdict"]
        for heading in ("Reproduced", "Not reproduced", "Not tested"):
            assert int(cells[heading] or 0) == verdicts.str.startswith(heading.lower()).sum()
