"""The scores of merging and repair, on numbers that can be checked by hand."""

import folders
import numpy as np
import pytest
from scipy import stats

from fsdbench.reports import open_results
from fsdbench.reports.build import build_report
from fsdbench.reports.regressions import compare_paths


def row(table, **values):
    blank = ("test_loss", "lr", "estimate_before", "estimate_after", "scale")
    usual = {name: kind(1) for name, kind in folders.columns_of(table).items()}
    return usual | {name: None for name in blank if name in usual} | values


def merged(label, scores, seed=1, column="test_accuracy", **values):
    rows = [row("merging", task=t, **{column: x}, **values) for t, x in enumerate(scores, 2)]
    return folders.piece("merging", label, rows, seed=seed)


def repaired(label, fsd, seed=1):
    rows = [row("repair", true_fsd=fsd, family="pruned", level=0.9)]
    return folders.piece("repair", label, rows, seed=seed)


def scores_of(folder, name):
    return open_results(folder).table(f"{name}_scores").set_index("label")


def test_the_gap_is_taken_on_each_methods_own_seeds(tmp_path):
    folders.write(
        tmp_path,
        *(merged("experts", [88, 92], seed) for seed in (1, 2)),
        merged("task-arithmetic", [40, 60], 1, scale=0.5, lowest_scale=0.1),
        merged("task-arithmetic", [70, 70], 2, scale=1.0),
        *(merged("both", [80, 82], seed, seconds=5) for seed in (1, 2)),
        merged("second", [70, 80], 2),
        merged("third", [70, 80], 3),
    )
    scores = scores_of(tmp_path, "merging")
    expected = {"experts": 100, "task-arithmetic": 0, "both": 70, "second": 25, "third": np.nan}
    assert dict(scores["gap_closed"]) == pytest.approx(expected, nan_ok=True)
    assert list(scores.loc["both", ["task_2", "task_3", "seconds"]]) == [80, 82, 7]
    assert any(
        "λ lies at the edge of those tried: task-" in n for n in open_results(tmp_path).notes
    )


@pytest.mark.parametrize(("experts", "closed"), [(4.0, 75), (5.5, np.nan)])
def test_on_text_the_lower_loss_leads(tmp_path, experts, closed):
    losses = {"experts": [experts] * 2, "task-arithmetic": [4, 6], "a": [4, 4.5]}
    pieces = [merged(label, x, column="test_loss") for label, x in losses.items()]
    results = open_results(folders.write(tmp_path, *pieces))
    assert scores_of(tmp_path, "merging")["gap_closed"]["a"] == pytest.approx(closed, nan_ok=True)
    assert any("No gap is scored" in note for note in results.notes) == np.isnan(closed)
    labels = [label.get_text() for label in results.figure("merging").axes[0].get_yticklabels()]
    assert labels.index("a") > labels.index("task-arithmetic")
    assert "**4.250**" in results.export("merging", "markdown", bold=True)


def test_a_repair_is_scored_against_no_repair_and_against_exact(tmp_path):
    distances = {"uncompressed": 0, "unrepaired": 50, "exact": 4, "a": 10}
    folders.write(tmp_path, *(repaired(label, fsd) for label, fsd in distances.items()))
    assert list(scores_of(tmp_path, "repair").loc["a", ["fsd_removed", "over_exact"]]) == [80, 2.5]
    assert "90% of each hidden layer" in open_results(tmp_path).export("repair", "markdown")


def test_the_paired_test_is_scipys_and_knows_which_way_is_better(tmp_path):
    ours, theirs = [90, 92, 91.5], [80, 83, 80]
    pieces = [
        piece
        for label, scores in (("a", ours), ("b", theirs))
        for seed, x in enumerate(scores)
        for piece in (merged(label, [x - 1, x + 1], seed), repaired(label, 100 - x, seed))
    ]
    found = open_results(folders.write(tmp_path, *pieces)).versus("a", "b").set_index("score")
    interval = stats.ttest_rel(ours, theirs).confidence_interval()
    assert list(found.loc["merged_accuracy", ["low", "high"]]) == pytest.approx(interval)
    assert list(found["verdict"][["merged_accuracy", "repaired_fsd"]]) == ["better"] * 2
    assert "merged_loss" not in found.index


@pytest.mark.parametrize(("fsd", "kind"), [(10.5, "same"), (12, "unclear"), (16, "regressed")])
def test_a_worse_repair_is_a_regression(tmp_path, fsd, kind):
    old, new = (folders.write(tmp_path / str(x), repaired("a", x)) for x in (10, fsd))
    verdicts, _ = compare_paths(old, new, 1.5)
    assert [verdict.kind for verdict in verdicts if "true FSD" in verdict.text] == [kind]


def test_the_terminal_shows_the_experiment_that_has_just_run(tmp_path, undrawn):
    folders.write(tmp_path, folders.fidelity("a", 2), repaired("a", 3))

    def shows_repair(table):
        latest = [(table, "quick", "digits", "euclidean")]
        return "FSD removed" in str(build_report(tmp_path, latest=latest).summary)

    assert shows_repair("repair")
    assert not shows_repair("fidelity")
