"""The experiments on a language model, against plain PyTorch."""

import pytest
import torch
from planning import anchor_on

from fsdbench.harness.experiments.fidelity import (
    CompressionRun,
    Estimates,
    FinetuneRun,
    NewInputs,
    TrueGradients,
)
from fsdbench.harness.experiments.minimization import matching_strength
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training import truth
from fsdbench.harness.training.loop import Training


@pytest.fixture(scope="module")
def anchor():
    return anchor_on("text-tiny", Training(1, 1e-2, 64))


@pytest.fixture(scope="module")
def trained(anchor):
    return anchor.run()


@torch.no_grad()
def kl_of_each(old, new, ids):
    """Summed over a window's positions."""
    p, q = (network(ids).double().log_softmax(-1) for network in (old, new))
    return (p.exp() * (p - q)).sum((1, 2))


@pytest.mark.parametrize("family", ["finetuned", "lora", "quantized", "pruned"])
@pytest.mark.parametrize("rows_at_once", [300, 10**6])
def test_each_familys_truth_and_its_error(anchor, trained, family, rows_at_once, monkeypatch):
    monkeypatch.setattr(truth, "rows_that_fit", lambda *_: rows_at_once)
    run = {
        "finetuned": FinetuneRun(anchor, "kl", 2, 1e-3, [1, 3], 16),
        "lora": FinetuneRun(anchor, "kl", 2, 1e-2, [1, 3], 16, 2),
        "quantized": CompressionRun(anchor, "kl", "quantized", [6, 3]),
        "pruned": CompressionRun(anchor, "kl", "pruned", [0.1, 0.4]),
    }[family]
    pairs = run.run(trained)
    first, last = pairs.rows
    each = kl_of_each(anchor.network(trained), anchor.network(pairs, "1/"), anchor.examples(1)[0])
    assert 0 < first["true_fsd"] < last["true_fsd"] == pytest.approx(each.mean().item(), rel=1e-4)
    assert last["true_error"] == pytest.approx(each.std().item() / 32, rel=1e-3)
    assert last["family"] == family


def test_the_control_measures_on_the_second_text(anchor, trained):
    run = FinetuneRun(anchor, "kl", 2, 1e-2, [5], 16)
    control = Method(NewInputs.name, {"samples": 1024}, control=NewInputs)
    pairs = run.run(trained)
    gradients = TrueGradients(anchor, "kl", [run])
    job = Estimates(anchor, "kl", [run], control, gradients, 3)
    (row,) = job.run(trained, gradients.run(trained, pairs), pairs).rows  # It takes every window.
    assert 0 < row["gradient_cosine"] < 0.999
    each = kl_of_each(anchor.network(trained), anchor.network(pairs, "0/"), anchor.examples(2)[0])
    assert row["estimate"] == pytest.approx(each.mean().item(), rel=1e-3)
    assert row["estimate"] != pytest.approx(row["true_fsd"], rel=0.02)


def ends(**accuracies):
    return [{"strength": float(s[1:]), "accuracy": score} for s, score in accuracies.items()]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (ends(s1=60, s100=40), 9.33),  # 97% of the way to 10
        (ends(s1=60, s10=55), 100),
        (ends(s1=45, s10=40), 0.1),
        (ends(s1=60, s100=None), 10),
        (ends(s1=50, s10=40), None),
    ],
)
def test_the_next_strength_aims_just_above_the_target(rows, expected):
    assert matching_strength(rows, 50) == expected
