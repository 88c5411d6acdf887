"""Normalization, modes, and parameters that are frozen, unused, shared or hidden."""

import copy
import gc

import layer_oracles
import oracles
import pytest
import torch
from expectations import BEYOND_CHAINS, PLAIN, assert_plain, expected, first_probe, fit_small
from problems import NAMES, assert_same, labelled, mlp, moved
from torch import nn
from zoo import Apply, settled

from fsdbench.estimators import FsdError, Unsupported, fit, true_fsd

OF_THE_STEP = ["weights", "layerwise", "ewc", "kfac", "ekfac", "ntk"]


def normalized(**options):
    layers = [nn.Linear(4, 5), nn.BatchNorm1d(5, **options), nn.ReLU(), nn.Dropout()]
    data = labelled(12)
    return settled(nn.Sequential(*layers, nn.Linear(5, 3)), data[0]), data


def snapshot(network):
    modes = [
        (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in network.modules()
    ]
    tensors = network.state_dict(keep_vars=True).values()
    return modes, [(id(t), t.tolist(), t.requires_grad, t.grad) for t in tensors]


@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_train_mode_is_computed_in_eval_mode_and_left_as_it_was(name):
    anchor, data = normalized()
    model = moved(anchor)
    for network in (anchor, model):
        network.train()[0].eval()
    before = snapshot(anchor), snapshot(model)
    summary = fit_small(name, anchor, data)
    found = summary(model)
    assert (snapshot(anchor), snapshot(model)) == before
    assert_same(found, expected(summary, anchor.eval(), model.eval(), data), model)


@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_an_error_in_the_middle_of_a_fit_leaves_no_trace(name):
    anchor, _ = normalized()
    inputs, labels = labelled(600)
    inputs[590] = torch.inf
    before = snapshot(anchor.train())
    with pytest.raises(FsdError, match="Row 590"):
        fit(name, anchor, (inputs, labels))
    assert snapshot(anchor) == before


@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_a_training_pass_before_the_backward_pass_leaves_the_gradient_right(name):
    anchor, data = normalized()
    model, summary = moved(anchor), fit_small(name, anchor, data)
    twin = copy.deepcopy(model)
    value = summary(model.train())
    model(data[0])
    value.backward()
    expected(summary, anchor, twin, data).backward()
    torch.testing.assert_close(model[1].weight.grad, twin[1].weight.grad)
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_only_a_batch_norm_scale_differs(name):
    anchor, data = normalized()
    assert_plain(name, anchor, moved(anchor, only=["1.weight"]), data)


@pytest.mark.parametrize("name", BEYOND_CHAINS)
def test_only_running_statistics_differ(name):
    anchor, data = normalized()
    model, twin = copy.deepcopy(anchor), copy.deepcopy(anchor)
    model.train()(3 * data[0] + 1)
    model.eval()
    # The twin has the anchor's statistics and the model's function, which is a line.
    ends = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, 5)
    with torch.no_grad():
        twin[1].weight *= (model[1](ends).diff(dim=0) / twin[1](ends).diff(dim=0))[0]
        twin[1].bias += (model[1](ends) - twin[1](ends))[0]
    summary = fit_small(name, anchor, data)
    plain = expected(summary, anchor, twin, data).item()
    assert summary(model).item() == pytest.approx(plain, rel=1e-9)
    assert plain > 1e-4


@pytest.mark.parametrize("name", OF_THE_STEP)
def test_a_changed_buffer_that_no_parameter_can_stand_for_is_refused(name):
    anchor, data = normalized(affine=False)
    model, summary = moved(anchor), fit(name, anchor, data)
    assert_same(summary(model), expected(summary, anchor, model, data), model)
    model[1].running_mean += 1
    with pytest.raises(Unsupported, match=r"'1\.running_mean' differs"):
        summary(model)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(4, track_running_stats=False), "layer '1' has no running statistics"),
        (Apply(lambda x: nn.functional.dropout(x)), "other outputs each time"),
        (Apply(lambda x: x - x.mean(0)), "rest of its batch"),
    ],
)
def test_outputs_that_are_no_function_of_the_example_are_refused(layer, message):
    anchor = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 3)).double()
    with pytest.raises(Unsupported, match=message):
        fit("coreset", anchor, labelled())
    with pytest.raises(Unsupported, match=message):
        true_fsd(anchor, moved(anchor), labelled())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_change_in_frozen_parameters_counts(name, bias):
    anchor, data = mlp(4, 5, 3, bias=bias), labelled(20)
    model = moved(anchor, only=["0.weight", "0.bias"])
    frozen = [copy.deepcopy(network) for network in (anchor, model)]
    for network in frozen:
        network[0].requires_grad_(False)
    summary = fit_small(name, frozen[0], data)
    plain = expected(summary, anchor, model, data).item()
    assert summary(frozen[1]).item() == pytest.approx(plain, rel=1e-9)
    assert plain > 0
    assert [p.requires_grad for p in frozen[0].parameters()] == [False] * (1 + bias) + [True] * (
        1 + bias
    )


class Heads(nn.Module):
    def __init__(self, network, spare_runs):
        super().__init__()
        self.network, self.spare, self.spare_runs = network, nn.Linear(4, 2).double(), spare_runs

    def forward(self, x):
        spare = self.spare(x).relu().sort().values if self.spare_runs else None
        return self.network(x), spare


@pytest.mark.parametrize("spare_runs", [False, True])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "weights"])
def test_an_unused_head_adds_nothing(name, spare_runs):
    anchor, data = Heads(mlp(4, 5, 3), spare_runs), labelled(20)
    model = moved(anchor)
    summary = fit_small(name, anchor, data, output_key=0)
    if spare_runs and name.startswith("bgln-s"):
        probe = first_probe(summary)
        masks = [probe.gates[1].slope]
        plain = layer_oracles.masked(anchor.network, model.network, probe.inputs, masks)
    else:
        plain = expected(summary, anchor.network, model.network, data)
    assert_same(summary(model), plain, model)


def shared(how):
    network = mlp(4, 5, 5, 5, 3)
    if how == "tied":
        network[4].weight = network[2].weight
    else:
        network[4] = network[2]
    return network


@pytest.mark.parametrize("how", ["tied", "called twice"])
@pytest.mark.parametrize("name", NAMES)
def test_shared_parameters(name, how):
    anchor, data = shared(how), labelled(20)
    model = moved(anchor)
    before = snapshot(model)
    summary = fit_small(name, anchor, data)
    for _ in range(2):
        assert_same(summary(model, draw=0), expected(summary, anchor, model, data), model)
    assert {type(parameter) for parameter in summary.anchor.parameters()} == {nn.Parameter}
    assert snapshot(model) == before


@pytest.mark.parametrize("how", ["tied", "called twice"])
@pytest.mark.parametrize("name", ["coreset", "ntk", "laftr"])
def test_shared_parameters_in_several_passes(name, how, monkeypatch):
    monkeypatch.setattr("fsdbench.estimators.core.passes.WHOLE_LIMIT", 100)
    monkeypatch.setattr("fsdbench.estimators.core.passes.PASS_LIMIT", 100)
    anchor = shared(how)
    assert_plain(name, anchor, moved(anchor), labelled(8))


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "ntk"])
def test_a_change_that_autograd_cannot_see_is_refused(name):
    anchor, data = mlp(4, 5, 3).insert(2, Apply(torch.Tensor.detach)), labelled(8)
    summary, model = fit(name, anchor, data), moved(anchor, only=["3.weight"])
    assert summary(model).item() == pytest.approx(PLAIN[name](anchor, model, data[0]).item())
    with pytest.raises(Unsupported, match=r"'0\.bias' has changed"):
        summary(moved(anchor, only=["0.bias"]))


class Cut(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = mlp(4, 5), mlp(5, 3), middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


CUTS = {
    "one branch detached": lambda s: s + s.detach().tanh(),
    "one branch without grad": lambda s: s + torch.no_grad()(torch.tanh)(s),
    "straight through": lambda s: s + (s.tanh() - s).data,
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "ntk"])
def test_a_change_that_autograd_sees_in_part_is_refused(name, cut):
    anchor, (inputs, _) = Cut(CUTS[cut]), labelled(8)
    summary, model = fit(name, anchor, inputs), moved(anchor, only=["last.0.weight"])
    assert summary(model).item() == pytest.approx(PLAIN[name](anchor, model, inputs).item())
    with pytest.raises(Unsupported, match=r"'first\.0\.bias' has changed"):
        summary(moved(anchor, only=["first.0.bias"]))


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "ntk"])
def test_a_detach_that_changes_no_derivative_is_allowed(name):
    anchor = Cut(lambda s: (s - s.amax(1, keepdim=True).detach()).softmax(1))
    assert_plain(name, anchor, moved(anchor), labelled(8))


@pytest.mark.parametrize("name", ["ewc", "kfac", "ekfac", "ntk"])
def test_a_change_in_a_parameter_read_as_a_python_number_is_refused(name):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale.item()

    anchor = Scaled(4, 3)
    anchor.scale = nn.Parameter(torch.ones(()))
    with pytest.raises(Unsupported, match="'scale' has changed"):
        fit(name, anchor, labelled())(moved(anchor))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(2, 3, batch_first=True).double()

    def forward(self, x):
        return self.cell(x.reshape(-1, 2, 2))[0][:, -1]


def test_a_recurrent_layer():
    anchor, data = Recurrent(), labelled(4)
    for name in ("coreset", "ewc", "ntk"):
        assert_plain(name, anchor, moved(anchor), data)
    for name in ("kfac", "ekfac", "laftr", "bgln-s", "bgln-d"):
        with pytest.raises(Unsupported, match="lstm in layer 'cell'"):
            fit(name, anchor, data)


@pytest.mark.parametrize(
    "name", sorted(set(NAMES) - {"balanced", "coreset", "exact", "mixture", "synthetic"})
)
def test_the_first_parameter_that_differs_is_named(name):
    summary = fit(name, mlp(4, 5, 3), labelled())
    with pytest.raises(FsdError, match=r"lacks the anchor's '0\.weight'"):
        summary(nn.Sequential(mlp(4, 5, 3)))
    with pytest.raises(FsdError, match=r"'2\.weight' has shape \(1, 5\) in the model and \(3, 5\)"):
        summary(mlp(4, 5, 1))


@pytest.mark.parametrize("name", ["ewc", "ntk", "laftr", "bgln-s[reuse=2]", "bgln-d"])
def test_many_penalty_steps_hold_no_more_tensors(name):
    def held():
        gc.collect()
        return sum(isinstance(type(thing), torch._C._TensorMeta) for thing in gc.get_objects())

    anchor, data = mlp(4, 5, 3), labelled(10)
    with torch.no_grad():
        summary = fit(name, anchor, data)
    model, counts = moved(anchor), []
    start = oracles.true_fsd(anchor, model, data[0]).item()
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    for steps in (20, 330):
        for _ in range(steps):
            optimizer.zero_grad()
            summary(model).backward()
            optimizer.step()
        counts.append((held(), summary.working_nbytes))
    assert counts[0] == counts[1]
    assert oracles.true_fsd(anchor, model, data[0]).item() < start / 2
    assert {mode[1:] for net in (model, summary.anchor) for mode in snapshot(net)[0]} == {(0, 0)}
