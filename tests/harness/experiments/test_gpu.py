"""Whole experiments with `--device cuda`, against the same on the CPU."""

import pandas as pd
import pytest
import torch

from fsdbench.reports.folder.reading import read_rows

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("experiment", "estimators", "score"),
    [
        ("fidelity", "exact,kfac", "estimate"),
        ("minimization", "coreset,kfac", "true_fsd"),
        ("cost", "coreset,kfac", "nbytes"),
        ("frontier", "coreset", "nbytes"),
        ("merging", "coreset,kfac", "true_fsd"),
        ("repair", "coreset,kfac", "true_fsd"),
        ("continual", "coreset[strength=1,first_epochs=2,epochs=1]", "accuracy"),
    ],
)
def test_an_experiment(experiment, estimators, score, run, tiny, tmp_path):
    tiny["merging"]["steps"] = tiny["repair"]["steps"] = 10
    tables = []
    for out, device in (("here", "cpu"), ("there", GPU)):
        done = run(experiment, "--estimators", estimators, "--device", device, out=out)
        assert done.status == 0, done.err
        tables.append(pd.DataFrame(read_rows(tmp_path / out, experiment)))
    expected, found = (table.groupby("label")[score].median().to_dict() for table in tables)
    assert found == pytest.approx(expected, rel=0.3)


def test_influence_finds_wrong_labels(command, tmp_path):
    options = ["--estimators", "ewc", "--device", GPU, "--jobs", 1, "--out", tmp_path]
    done = command("run", "mislabels", *options)
    assert done.status == 0, done.err
    ranks = pd.DataFrame(read_rows(tmp_path, "mislabels")).groupby("label")["rank"].median()
    assert ranks["ewc"] < ranks["random"] / 2
