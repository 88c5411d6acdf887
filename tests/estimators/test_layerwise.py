"""The scale of `layerwise`, and the changes that it must not miss."""

import oracles
import pytest
import torch
from problems import assert_same, labelled, mlp, moved
from torch import nn
from zoo import Apply, labelled_noise

from fsdbench.estimators import Unsupported, fit

LONE = {
    "linear": (lambda: nn.Linear(4, 3), lambda: labelled_noise(6, 5, 4)[0]),
    "convolution": (lambda: nn.Conv1d(4, 6, 2, groups=2), lambda: labelled_noise(6, 4, 5)[0]),
    "normalization": (lambda: nn.LayerNorm([5, 4]), lambda: labelled_noise(6, 5, 4)[0]),
    "embedding": (lambda: nn.Embedding(5, 3), lambda: torch.randint(4, (6, 5))),
}


@pytest.mark.parametrize("kind", LONE)
def test_it_is_the_true_fsd_of_a_lone_layer(kind):
    anchor, inputs = (make() for make in LONE[kind])
    model = moved(anchor.double())
    expected = oracles.true_fsd(anchor, model, inputs)
    assert_same(fit("layerwise", anchor, inputs)(model), expected, model)


def test_a_detached_layer_counts_like_any_other():
    plain, (inputs, _) = mlp(4, 5, 3), labelled()
    anchor = nn.Sequential(plain[0], Apply(lambda s: s.relu().detach()), plain[2])
    model = moved(anchor, only=["0.weight"])
    expected = oracles.true_fsd(anchor[0], model[0], inputs)
    assert_same(fit("layerwise", anchor, inputs)(model), expected, model)


def test_a_layer_behind_zeros_counts_at_the_real_positions():
    anchor = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3)).double()
    nn.init.zeros_(anchor[1].weight)
    model, (x, _) = moved(anchor, only=["0.weight"]), labelled_noise(6, 5, 4)
    data = x, (torch.arange(5) < 3).repeat(6, 1)
    found = fit("layerwise", anchor, data, input_key=0, mask_key=1)(model)
    assert_same(found, oracles.true_fsd(anchor[0], model[0], x[:, :3]), model)


def test_a_change_in_a_matrix_outside_the_layers_is_refused():
    anchor = nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.Linear(5, 2)).double()
    inputs, _ = labelled_noise(6, 2, 4)
    summary, model = fit("layerwise", anchor, inputs), moved(anchor)
    with pytest.raises(Unsupported, match=r"'0\.weight' has changed.*ewc or coreset"):
        summary(model)
    assert_same(
        fit("coreset", anchor, inputs)(model), oracles.true_fsd(anchor, model, inputs), model
    )
    assert fit("ewc", anchor, inputs)(model) > 0
    model = moved(anchor, only=["1.weight"])
    assert summary(model).item() == pytest.approx(oracles.true_fsd(anchor, model, inputs).item())


def test_a_use_outside_the_layers_adds_to_the_layers_term():
    class Reused(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.bias.sum()

    anchor, (inputs, _) = Reused(4, 3).double(), labelled()
    model = moved(anchor, only=["bias"])
    expected = (model.bias - anchor.bias).square().sum().item()
    assert fit("layerwise", anchor, inputs)(model).item() == pytest.approx(expected)
