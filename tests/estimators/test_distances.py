import math

import pytest
import torch
from problems import labelled, mlp, moved, with_gradient

from fsdbench.estimators import FsdError, Unsupported, fit, true_fsd
from fsdbench.estimators.distances import Distance


def test_euclidean_sums_every_axis_but_the_batch():
    assert Distance()(torch.zeros(5, 2, 3), torch.full((5, 2, 3), 2.0)) == 12


def test_kl_runs_from_the_anchor_and_skips_masked_classes():
    z0, z1 = torch.tensor([[0.5, 0.5, 0]]).log(), torch.tensor([[0.9, 0.1, 0]]).log()
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert Distance("kl")(z0, z1).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["coreset", "ewc", "kfac", "ntk", "laftr", "bgln-s"])
def test_kl_is_finite_on_confident_logits(name):
    anchor = mlp(4, 5, 3).float()
    with torch.no_grad():
        anchor[2].weight *= 300
    model = moved(anchor)
    assert (
        with_gradient(fit(name, anchor, labelled(), distance="kl")(model), model).isfinite().all()
    )


def test_outputs_are_never_broadcast():
    with pytest.raises(FsdError, match=r"\(5,\).*\(5, 1\)"):
        Distance()(torch.zeros(5), torch.zeros(5, 1))


def test_kl_on_one_output_is_refused_not_zero():
    with pytest.raises(Unsupported, match="two or more logits"):
        fit("ewc", mlp(4, 1), labelled(), distance="kl")
    with pytest.raises(Unsupported, match="two or more logits"):
        true_fsd(mlp(4, 1), mlp(4, 1), labelled(), distance="kl")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["euclid"], "Did you mean 'euclidean'"), (["kl", 0], "positive"), (["euclidean", 2], "only")],
)
def test_bad_distances(arguments, message):
    with pytest.raises(FsdError, match=message):
        Distance(*arguments)
