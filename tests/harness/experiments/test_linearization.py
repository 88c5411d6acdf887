import copy

import pandas as pd
import pytest
import torch
from problems import mlp, moved
from torch import nn
from torch.nn import functional

from fsdbench.harness.experiments.linearization import layer_errors


def cnn(activation):
    layers = [nn.Conv2d(1, 3, 3), activation(), nn.Conv2d(3, 2, 3), activation(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, 3)).double()


@pytest.mark.parametrize("activation", [nn.Tanh, lambda: nn.ReLU(inplace=True)])
def test_linear_layers_add_no_error_to_linearized_activations(activation):
    model = moved(anchor := cnn(activation))
    inputs = torch.randn(9, 1, 6, 6).double()
    errors = {e.layer: e.error for e in layer_errors(anchor, model, inputs, "activations")}
    assert list(errors) == ["0", "1", "2", "3", "5", "outputs"]
    assert not errors["0"].any()
    assert errors["1"].abs().max() > 0.01
    torch.testing.assert_close(errors["2"], functional.conv2d(errors["1"], model[2].weight))
    torch.testing.assert_close(errors["5"], errors["3"].flatten(1) @ model[5].weight.T)


def test_linear_layers_do_add_error_to_linearized_parameters():
    model = moved(anchor := mlp(4, 5, 3, activation=nn.Identity))
    inputs = torch.randn(9, 4).double()
    first, second, _ = layer_errors(anchor, model, inputs, "parameters")
    torch.testing.assert_close(first.change, model[0](inputs) - anchor[0](inputs))
    torch.testing.assert_close(second.error, first.change @ (model[2].weight - anchor[2].weight).T)
    assert not layer_errors(anchor, model, inputs, "activations")[-1].error.any()


@pytest.mark.parametrize("linearized", ["activations", "parameters"])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU])
def test_the_error_is_second_order_for_a_smooth_activation(activation, linearized):
    far = moved(anchor := cnn(activation), scale=1)
    inputs, sizes = torch.randn(9, 1, 6, 6).double(), []
    for step in (1e-3, 1e-4):
        model = copy.deepcopy(anchor)
        for parameter, target in zip(model.parameters(), far.parameters(), strict=True):
            parameter.data.lerp_(target.data, step)
        sizes.append([e.error.norm() for e in layer_errors(anchor, model, inputs, linearized)[1:]])
    orders = (torch.tensor(sizes[0]) / torch.tensor(sizes[1])).log10()
    assert orders.tolist() == pytest.approx([2] * 5, abs=0.02)


def test_the_quick_profile_draws_both_figures_on_a_small_cnn(command, tmp_path):
    finished = command("run", "linearization", "--out", tmp_path, "--jobs", 1)
    assert finished.status == 0
    assert "turned-mnist-5k" in finished.out
    assert "To measure FSD" not in finished.out
    assert {"figure-4.pdf", "linearization.pdf"} <= {p.name for p in tmp_path.glob("figures/*")}
    page = (tmp_path / "index.html").read_text("utf-8")
    assert all(published in page for published in ("0.9636", "0.7919", "0.8642", "0.7171"))
    scores = pd.read_csv(tmp_path / "tables/linearization_scores.csv").set_index("layer")
    assert list(scores["relative_error"]["Conv2d network.0"]) == [0, 0]
    # The share of units that switch grows with the step, and so does the error of each.
    assert list(scores["order"]["ReLU network.1"]) == pytest.approx([1.5, 1.5], abs=0.15)
