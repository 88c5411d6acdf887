"""Outputs of any shape and number, and picking from tuples and dicts."""

from collections import namedtuple

import oracles
import pytest
import torch
from expectations import BEYOND_CHAINS, PLAIN, assert_plain, expected, fit_small
from problems import NAMES, assert_same, labelled, mlp, moved
from torch import nn
from torch.utils.data import DataLoader, StackDataset
from zoo import Apply, labelled_noise

from fsdbench.estimators import FsdError, Unsupported, estimate_together, fit, load, true_fsd

ENDINGS = {"(N, 1)": nn.Identity(), "(N,)": nn.Flatten(0), "squeeze()": Apply(torch.squeeze)}


@pytest.mark.parametrize("rows", [1, 11, 513])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "name", ["exact", "ewc", "kfac", "ntk[size=513]", "laftr[size=513]", "bgln-d"]
)
def test_one_output_also_where_a_batch_has_one_row(name, ending, rows):
    anchor, data = mlp(2, 3, 1), labelled(12 if (name, rows) == ("bgln-d", 1) else rows, 2)
    model = moved(anchor)
    old, new = (nn.Sequential(network, ENDINGS[ending]) for network in (anchor, model))
    summary = fit(name, old, data)
    assert_same(summary(new), expected(summary, anchor, model, data), model)
    assert true_fsd(old, new, data) == pytest.approx(PLAIN["exact"](anchor, model, data[0]).item())


@pytest.mark.parametrize("name", ["coreset", "ntk", "laftr", "bgln-s"])
def test_a_squeeze_does_not_take_the_batch_axis_of_one_sample(name):
    anchor, data = mlp(4, 5, 3), labelled(12 if name == "bgln-s" else 1)
    model = moved(anchor)
    old, new = (nn.Sequential(net[0], Apply(torch.squeeze), *net[1:]) for net in (anchor, model))
    summary = fit(name, old, data, samples=1)
    assert_same(summary(new), expected(summary, anchor, model, data), model)


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_outputs_at_every_position(name, distance):
    anchor = mlp(2, 5, 4)
    assert_plain(name, anchor, moved(anchor), labelled_noise(10, 4, 2), distance=distance)


Outputs = namedtuple("Outputs", ["hidden", "logits"])
PACKINGS = {
    "tuple": (lambda h, z: (h, z), -1),
    "named tuple": (Outputs, "logits"),
    "dict": (lambda h, z: {"hidden": h, "logits": z}, "logits"),
}


class Packed(nn.Module):
    def __init__(self, network, packing):
        super().__init__()
        self.network, self.packing = network, packing

    def forward(self, x):
        hidden = self.network[:-1](x)
        return self.packing(hidden, self.network[-1](hidden))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", NAMES)
def test_keys_pick_from_batches_and_outputs_and_are_saved(name, packing, tmp_path):
    (pack, key), anchor, data = PACKINGS[packing], mlp(4, 5, 3), labelled(12)
    model = moved(anchor)
    loader = DataLoader(StackDataset(y=data[1], path=list("abcdefghijkl"), x=data[0]), 5)
    keys = {"input_key": "x", "label_key": "y", "output_key": key}
    old, new = Packed(anchor, pack), Packed(model, pack)
    fit_small(name, old, loader, **keys).save(tmp_path / "file")
    summary = load(tmp_path / "file", new)
    found = estimate_together([summary], new)[0]
    assert_same(found, expected(summary, anchor, model, data), model)
    truth = oracles.true_fsd(anchor, model, data[0]).item()
    assert true_fsd(old, new, loader, **keys) == pytest.approx(truth)


class TwoInputs(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, values, counts):
        return self.network(torch.cat([values, counts.to(values.dtype)], 1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
@pytest.mark.parametrize("by", ["name", "position"])
@pytest.mark.parametrize("name", PLAIN)
def test_several_inputs(name, by, dtype):
    anchor, values, counts = mlp(4, 5, 3), labelled(8, 3)[0], torch.randint(4, (8, 1)).to(dtype)
    model = moved(anchor)
    data, key = (counts, values), [1, 0]
    if by == "name":
        data, key = {"counts": counts, "values": values}, ["values", "counts"]
    found = fit(name, TwoInputs(anchor), data, input_key=key)(TwoInputs(model))
    assert_same(found, PLAIN[name](anchor, model, torch.cat([values, counts], 1)), model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"dicts with the keys \['x'\].*input_key"),
        ({"input_key": "image"}, r"input_key asks for 'image'.*\['x'\]"),
        ({"input_key": "x", "label_key": "y"}, "label_key asks for 'y'"),
        ({"input_key": "x", "output_key": "z"}, "output_key asks for 'z'"),
        ({"input_key": len}, "must be a name or a position"),
    ],
)
def test_a_missing_or_wrong_key_is_named(keys, message):
    with pytest.raises(FsdError, match=message):
        fit("coreset", Packed(mlp(4, 5, 3), PACKINGS["dict"][0]), {"x": labelled()[0]}, **keys)


def test_logits_need_no_key_and_other_outputs_do():
    inputs, network = labelled()[0], Packed(mlp(4, 5, 3), PACKINGS["dict"][0])
    assert fit("coreset", network, inputs).selection.output_key == "logits"
    network.register_forward_hook(lambda _, __, outputs: {"scores": outputs["logits"]})
    with pytest.raises(FsdError, match=r"\['scores'\].*output_key"):
        fit("coreset", network, inputs)


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac"])
def test_ten_thousand_outputs_take_a_few_seeded_probes(name):
    anchor, (inputs, _), columns = mlp(3, 4, 10_000, activation=nn.Tanh), labelled(20, 3), []
    model = moved(anchor, 0)
    with torch.no_grad():
        model[0].bias[1] += 1e-6
    anchor.register_forward_hook(
        lambda _, x, z: z.register_hook(columns.append) and None if z.requires_grad else None
    )
    with pytest.warns(UserWarning, match="10,000 outputs.*32 random probes"):
        found = fit(name, anchor, inputs)(model).item()
    assert 0 < len(columns) <= 32
    anchor._forward_hooks.clear()
    assert found == pytest.approx(oracles.true_fsd(anchor, model, inputs).item(), rel=0.2, abs=0)
    assert fit(name, anchor, inputs, probes=32)(model).item() == found
    assert fit(name, anchor, inputs, probes=32, seed=1)(model).item() != found


@pytest.mark.parametrize("distance", [{}, {"distance": "kl", "temperature": 2.0}])
@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac"])
def test_probes_are_unbiased(name, distance):
    """Every copy of a row has probes of its own, so the copies average them."""
    anchor, (inputs, _) = mlp(3, 4, 5).insert(1, nn.LayerNorm(4).double()), labelled(4, 3)
    model = moved(anchor)
    plain = PLAIN[name](anchor, model, inputs, **distance).item()
    found = fit(name, anchor, inputs.repeat(5000, 1), probes=2, **distance)(model).item()
    assert 1e-9 < abs(found / plain - 1) < 0.02
    assert_same(
        fit(name, anchor, inputs, probes=5, **distance)(model),
        PLAIN[name](anchor, model, inputs, **distance),
        model,
    )


@pytest.mark.parametrize("name", ["kfac", "ekfac"])
def test_a_matrix_whose_factor_cannot_fit_takes_the_diagonal(name):
    anchor, inputs = mlp(30_000, 2), torch.randn(2, 30_000).double()
    model = moved(anchor)
    assert_same(fit(name, anchor, inputs)(model), oracles.ewc(anchor, model, inputs), model)


def test_a_second_moment_that_cannot_fit_is_refused():
    with pytest.raises(Unsupported, match=r"'0\.weight' would take 7,200,480,008 bytes"):
        fit("layerwise", mlp(30_000, 2), torch.zeros(2, 30_000))
