"""`minimize` and `merge`, against closed forms and the true FSD."""

import copy
import gc
import math
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from devices import NoFloat64
from peft import LoraConfig, get_peft_model
from problems import NAMES, labelled, mlp, moved
from torch import nn
from torch.func import functional_call, jacrev
from transformers_zoo import gpt2

from fsdbench.estimators import Estimator, FsdError, fit, merge, minimize, register, true_fsd
from fsdbench.estimators.core import objective
from fsdbench.estimators.core.merging import mean_of_anchors

vector = nn.utils.parameters_to_vector


def experts(count=3, dtype=torch.float64, activation=nn.Tanh):
    """Each with inputs of its own, whose columns' scales span two decades."""
    base, scales = mlp(4, 5, 3, activation=activation), torch.logspace(-2, 0, 4)
    data = [
        (torch.randn(80, 4) @ torch.randn(4, 4) + torch.randn(4)) * scales for _ in range(count)
    ]
    return [moved(base).to(dtype) for _ in data], [inputs.to(dtype) for inputs in data]


def pruned(anchor, share=0.5):
    model = copy.deepcopy(anchor)
    for weight in (p.data for p in model.parameters() if p.ndim > 1):
        weight[weight.abs() <= weight.abs().quantile(share)] = 0
    return model


def fisher_diagonal(network, inputs):
    weights = dict(network.named_parameters())
    parts = jacrev(lambda w: functional_call(network, w, inputs))(weights).values()
    return torch.cat([part.double().square().sum(1).mean(0).flatten() for part in parts])


def moment(network, layer, inputs):
    rows = nn.functional.pad(network[:layer](inputs).detach().double(), (0, 1), value=1)
    return (rows.T @ rows / len(rows)).numpy()


def joined(layer):
    return torch.cat([layer.weight, layer.bias[:, None]], 1).detach().double().numpy()


PRECISIONS = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-2)]
)


@PRECISIONS
def test_ewc_gives_fisher_merging(dtype, tolerance):
    models, data = experts(dtype=dtype)
    strengths = [1, 2, 0.5]
    found = merge(*map(fit, ["ewc"] * 3, models, data), strengths=strengths)
    weights = (
        torch.stack(list(map(fisher_diagonal, models, data))) * torch.tensor(strengths)[:, None]
    )
    expected = (weights * torch.stack([vector(m.parameters()) for m in models])).sum(0)
    found = vector(found.parameters()).double()
    torch.testing.assert_close(found, expected / weights.sum(0), rtol=0, atol=tolerance / 100)


@PRECISIONS
def test_layerwise_gives_regmean(dtype, tolerance):
    models, data = experts(dtype=dtype)
    found = merge(*map(fit, ["layerwise"] * 3, models, data))
    for layer in (0, 2):
        moments = [moment(model, layer, inputs) for model, inputs in zip(models, data, strict=True)]
        pulls = sum(c @ joined(model[layer]).T for c, model in zip(moments, models, strict=True))
        expected = np.linalg.solve(sum(moments), pulls).T
        np.testing.assert_allclose(joined(found[layer]), expected, atol=tolerance)


def test_layerwise_repairs_each_row_by_least_squares_on_the_weights_that_are_left():
    (anchor,), (inputs,) = experts(1)
    model = pruned(anchor)
    kept = joined(model[0]) != 0
    found = minimize(model, fit("layerwise", anchor, inputs), keep_zeros=True)
    c, expected = moment(anchor, 0, inputs), np.zeros(kept.shape)
    for row, (mask, dense) in enumerate(zip(kept, joined(anchor[0]), strict=True)):
        expected[row, mask] = np.linalg.solve(c[mask][:, mask], (c @ dense)[mask])
    np.testing.assert_allclose(joined(model[0]), expected, atol=1e-8)
    assert found.lr is None


def test_weights_gives_the_weighted_average():
    models, data = experts(2)
    found = merge(*map(fit, ["weights"] * 2, models, data), strengths=[3, 1])
    first, second = (vector(model.parameters()) for model in models)
    torch.testing.assert_close(vector(found.parameters()), 0.75 * first + 0.25 * second)


def test_what_a_singular_quadratic_does_not_see_stays():
    models, data = experts(2, torch.float32)
    for inputs in data:
        inputs[:, 0], inputs[:, 1] = 0, inputs[:, 2]
    summaries = list(map(fit, ["layerwise"] * 2, models, data))
    start, found = mean_of_anchors(summaries), merge(*summaries)
    assert found[0].weight[:, 0].equal(start[0].weight[:, 0])
    assert (found[0].weight - start[0].weight).abs().max() < 50


def test_a_distant_minimum_of_an_expansion_is_not_taken(monkeypatch):
    """Two nearly parallel inputs, whose outputs only huge weights can both give."""
    models = [nn.Linear(2, 1, bias=False).double() for _ in range(2)]
    data = [torch.tensor([[1, tilt]]).double().repeat(4, 1) for tilt in (1, 1.001)]
    summaries = list(map(fit, ["kfac"] * 2, models, data))
    assert merge(*summaries, steps=30).weight.norm() < 10
    monkeypatch.setattr(type(summaries[0].estimator), "is_local", False)
    assert merge(*summaries, steps=30).weight.norm() > 100


@pytest.mark.parametrize("name", NAMES)
def test_every_estimator_lowers_its_estimate_and_is_left_as_it_was(name):
    anchor, data = mlp(4, 6, 3), labelled()
    summary, model = fit(name, anchor, data), moved(anchor).train()
    first = summary(model, draw=0).item()
    start, state = copy.deepcopy(model), torch.get_rng_state()
    found = minimize(model, summary, steps=15)
    assert found.after < found.before / 2
    assert true_fsd(anchor, model, data) < true_fsd(anchor, start, data)
    assert (summary.calls, summary(start, draw=0).item()) == (0, first)
    assert model.training
    assert torch.get_rng_state().equal(state)


def test_with_no_setting_a_merge_of_tasks_apart_is_far_better_than_the_average():
    base = mlp(4, 24, 3).float()
    models, data = [moved(base), moved(base)], [torch.randn(400, 4) + at for at in (-3, 3)]
    summaries = list(map(fit, ["mixture"] * 2, models, data))
    average, found = mean_of_anchors(summaries), merge(*summaries)
    for model, inputs in zip(models, data, strict=True):
        assert true_fsd(model, found, inputs) < true_fsd(model, average, inputs) / 20
    assert all(parameter.requires_grad for parameter in found.parameters())


def test_language_models_merge_with_no_data():
    models = [moved(base := gpt2(), 0.1), moved(base, 0.1)]
    summaries = [fit("self-sample", model, None, length=6, skip=0, samples=16) for model in models]
    average, found = mean_of_anchors(summaries), merge(*summaries, steps=30)
    assert type(found) is type(base)
    assert found.lm_head.weight is found.transformer.wte.weight
    judges = [fit("self-sample", model, None, length=6, skip=0, seed=9) for model in models]
    assert sum(judge(found) for judge in judges) < sum(judge(average) for judge in judges)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_the_rate_follows_the_scale_of_the_weights(scale):
    anchor, data = mlp(4, 6, 3), labelled()
    model, shares = moved(anchor, only=["0.weight"]), []
    model[2].requires_grad_(False)
    for factor in (1, scale):
        old, new = copy.deepcopy(anchor), copy.deepcopy(model)
        for parameter in (*old[0].parameters(), *new[0].parameters()):
            parameter.data *= factor
        found = minimize(new, fit("coreset", old, data), steps=60)
        shares.append(found.after / found.before)
    assert shares[0] < 0.1
    assert shares[1] == pytest.approx(shares[0], rel=0.1)


def test_before_and_after_are_the_true_values_for_exact():
    anchor, inputs = mlp(4, 6, 3), torch.randn(700, 4)
    before = true_fsd(anchor, model := moved(anchor), inputs)
    found = minimize(model, fit("exact", anchor, inputs), steps=10, lr=0.01, strengths=[3])
    assert (found.steps, found.lr) == (10, 0.01)
    assert found.before == pytest.approx(3 * before)
    assert found.after == pytest.approx(3 * true_fsd(anchor, model, inputs))


def test_no_row_that_judges_was_trained_on_and_none_is_trained_on_twice():
    anchor, seen = mlp(4, 6, 3), {True: [], False: []}
    summary, model = fit("mixture", anchor, labelled(), samples=7), moved(anchor)

    def note(_, given):
        if len(given[0]) == 7:
            seen[torch.is_grad_enabled()] += map(tuple, given[0].tolist())

    model.register_forward_pre_hook(note)
    minimize(model, summary, steps=40, lr=0.01)
    assert len(set(seen[True])) == len(seen[True]) == 40 * 7
    assert seen[False]
    assert not set(seen[True]) & set(seen[False])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("lr", [1e3, 1e300])
def test_a_rate_that_ruins_the_model_leaves_it_as_it_was(lr):
    anchor = mlp(4, 6, 3)
    start = copy.deepcopy(model := moved(anchor))
    found = minimize(model, fit("mixture", anchor, labelled()), steps=5, lr=lr)
    assert (found.after, found.steps) == (found.before, 0)
    torch.testing.assert_close(model.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_an_interruption_leaves_weights_and_gradients_as_they_were():
    anchor, passes = mlp(4, 6, 3), []
    start = copy.deepcopy(model := moved(anchor))
    gradient = model[0].weight.grad = torch.ones_like(model[0].weight)

    def interrupt(*_):
        passes.append(torch.is_grad_enabled())
        if sum(passes) > 9:
            raise KeyboardInterrupt

    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        minimize(model, fit("coreset", anchor, labelled()), lr=0.01)
    torch.testing.assert_close(model.state_dict(), start.state_dict(), rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()


def test_the_anchor_itself_needs_no_step():
    anchor = mlp(4, 6, 3)
    assert minimize(anchor, fit("ewc", anchor, labelled())).steps == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zeros_and_frozen_parameters_stay(dtype):
    anchor = mlp(4, 12, 3).float()
    summary = fit("mixture", anchor, labelled())
    start = copy.deepcopy(model := pruned(anchor).to(dtype))
    model[2].bias.requires_grad_(False)
    with torch.no_grad():
        found = minimize(model, summary, steps=30, keep_zeros=True)
    assert found.after < found.before / 2
    assert vector(model.parameters()).eq(0).equal(vector(start.parameters()).eq(0))
    assert model[2].bias.equal(start[2].bias)
    assert not model[2].bias.requires_grad


def test_steps_below_the_rounding_of_sixteen_bits_add_up():
    anchor = nn.Linear(1, 1, bias=False)
    anchor.weight.data.fill_(1.25)
    model = copy.deepcopy(anchor).bfloat16()
    model.weight.data.fill_(1)
    minimize(model, fit("exact", anchor, torch.randn(9, 1)), steps=200, lr=1e-3)
    assert model.weight.item() == pytest.approx(1.1, abs=0.02)


def test_a_merge_of_adapters_trains_just_them():
    base, settings = mlp(4, 6, 3), LoraConfig(target_modules=["0"], init_lora_weights=False)
    models = [get_peft_model(copy.deepcopy(base), settings) for _ in range(2)]
    summaries = [fit("coreset", model, labelled()) for model in models]
    average, found = mean_of_anchors(summaries), merge(*summaries, steps=15)
    for (name, new), old in zip(found.named_parameters(), average.parameters(), strict=True):
        assert new.requires_grad == ("lora" in name) == (not new.equal(old))
    assert found.base_model.model[2].weight.equal(base[2].weight)


def test_a_new_adapter_is_trained_beside_zeros_that_stay():
    anchor = mlp(4, 6, 3)
    model = get_peft_model(pruned(anchor), LoraConfig(target_modules=["0"]))
    found = minimize(model, fit("coreset", anchor, labelled()), steps=15, keep_zeros=True)
    assert found.after < found.before


def test_models_that_differ_only_in_their_statistics_are_trained_too():
    base = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, momentum=1), nn.ReLU(), nn.Linear(8, 2))
    base[0].requires_grad_(False)
    models, data = (
        [copy.deepcopy(base) for _ in range(2)],
        [torch.randn(50, 4) + s for s in (-2, 2)],
    )
    for model, inputs in zip(models, data, strict=True):
        model(inputs)
    summaries = list(map(fit, ["exact"] * 2, models, data))
    average, found = mean_of_anchors(summaries), merge(*summaries, steps=60)
    assert sum(one(found) for one in summaries) < sum(one(average) for one in summaries) / 2
    assert found[0].weight.equal(base[0].weight)


@pytest.mark.parametrize("name", ["ntk", "bgln-d"])
def test_a_gain_that_only_the_approximation_sees_is_not_taken(name, monkeypatch):
    base = mlp(8, 32, 3).float()
    models, data = (
        [copy.deepcopy(base) for _ in range(2)],
        [torch.randn(200, 8) + s for s in (-1, 1)],
    )
    for first, model, inputs in zip((0, 3), models, data, strict=True):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(100):
            optimizer.zero_grad()
            (model(inputs) - inputs[:, first : first + 3].sin()).square().mean().backward()
            optimizer.step()
    summaries = list(map(fit, [name] * 2, models, data))

    def truth(model):
        return sum(map(true_fsd, models, [model] * 2, data))

    start = truth(mean_of_anchors(summaries))
    assert truth(merge(*summaries, steps=300, lr=0.15)) <= start
    monkeypatch.setattr(type(summaries[0].estimator), "inputs_for_check", lambda *_: None)
    assert truth(merge(*summaries, steps=300, lr=0.15)) > start


def test_running_statistics_are_averaged():
    models = [nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for _ in range(2)]
    for passes, model in enumerate(models, 1):
        for _ in range(passes):
            model(torch.randn(9, 4))
    found = merge(*(fit("ewc", model, torch.randn(20, 4)) for model in models), steps=3)
    expected = (models[0][1].running_var + models[1][1].running_var) / 2
    torch.testing.assert_close(found[1].running_var, expected)


def test_it_holds_the_activations_of_one_summary_at_a_time():
    models, data = experts()
    model, outputs, most = moved(models[0]), [], []

    def count(_, given, output):
        if torch.is_grad_enabled() and len(output) == 80:
            gc.collect(0)
            most.append(sum(earlier() is not None for earlier in outputs))
            outputs.append(weakref.ref(output))

    model[1].register_forward_hook(count)  # Tanh keeps its output for the backward pass.
    minimize(model, *map(fit, ["coreset"] * 3, models, data), steps=2, lr=0.01)
    assert most == [0] * 6


@pytest.mark.parametrize(
    ("name", "limit", "rows"),
    [
        ("mixture", 2**24, 128),
        ("mixture", 1, 4),
        ("mixture[samples=50]", 1, 50),
        ("exact", 2**24, 256),
        ("coreset[size=30]", 2**24, 30),
    ],
)
def test_a_step_has_the_rows_that_were_asked_for_or_that_suit(name, limit, rows, monkeypatch):
    monkeypatch.setattr(objective, "PASS_LIMIT", limit)
    anchor, seen = mlp(4, 6, 3), []
    summary, model = fit(name, anchor, torch.randn(300, 4)), moved(anchor)
    model.register_forward_hook(lambda *call: seen.append((call[2].requires_grad, len(call[2]))))
    minimize(model, summary, steps=1, lr=0.01)
    assert [count for trains, count in seen if trains][-1] == rows


def test_a_plugin_that_is_not_quadratic_reaches_its_minimum_too():
    @register("absolute")
    @dataclass(frozen=True)
    class Absolute(Estimator):
        def summarize(self, anchor, data, context):
            return {}

        def estimate(self, state, anchor, model, context):
            return (vector(model.parameters()) - vector(anchor.parameters())).abs().sum()

    models, data = experts()
    found = merge(*map(fit, ["absolute"] * 3, models, data), steps=200)
    median = torch.stack([vector(model.parameters()) for model in models]).median(0).values
    torch.testing.assert_close(vector(found.parameters()), median, rtol=0, atol=0.01)


def test_on_a_device_without_float64():
    models, data = experts(2, torch.float32)
    expected = vector(merge(*map(fit, ["ewc"] * 2, models, data)).parameters())
    with NoFloat64():
        found = vector(merge(*map(fit, ["ewc"] * 2, models, data)).parameters()).tolist()
    assert found == pytest.approx(expected.tolist(), abs=1e-5)


class Picking(nn.Linear):
    def __init__(self, order):
        super().__init__(4, 3)
        self.register_buffer("order", torch.tensor(order))

    def forward(self, inputs):
        return super().forward(inputs[:, self.order])


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (
            mlp(4, 6, 3),
            mlp(4, 7, 3),
            r"'0.weight' has the shape \(6, 4\) in the first and \(7, 4\)",
        ),
        (mlp(4, 6, 3), mlp(4, 6, 3, bias=False), "only the first has its own '0.bias'"),
        (mlp(4, 6, 3), mlp(4, 6, 3).float(), "float64 in the first and torch.float32"),
        (mlp(4, 6, 3), mlp(4, 6, 3, activation=nn.Tanh), "different outputs.*Tanh"),
        (Picking([0, 1, 2, 3]), Picking([1, 0, 3, 2]), "'order' holds whole numbers"),
    ],
)
def test_models_that_cannot_be_merged(first, second, cause):
    summaries = [fit("coreset", model, torch.randn(40, 4)) for model in (first, first, second)]
    with pytest.raises(FsdError, match=f"Models 1 and 3 cannot be merged.*{cause}"):
        merge(*summaries)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"steps": 0}, "steps must be"),
        ({"lr": -1}, "lr must be"),
        ({"strengths": [1, 1]}, "a number for each"),
        ({"strengths": {1: 1}}, "a number for each"),
        ({"strengths": 2}, "a number for each"),
        ({"strengths": [math.nan]}, "A strength must be"),
        ({"strengths": [0]}, "all strengths are 0"),
    ],
)
def test_wrong_settings(settings, cause):
    anchor = mlp(4, 3)
    summary = fit("ewc", anchor, labelled())
    with pytest.raises(FsdError, match=cause):
        minimize(moved(anchor), summary, **settings)
    with pytest.raises(FsdError, match=cause):
        merge(summary, fit("ewc", moved(anchor), labelled()), **doubled(settings))


def doubled(settings):
    strengths = settings.get("strengths")
    return {"strengths": 2 * strengths} if isinstance(strengths, list) else settings


def test_wrong_calls():
    anchor = mlp(4, 6, 3)
    anchor[0].requires_grad_(False)
    summary = fit("coreset", anchor, labelled(), share_frozen=True)
    with pytest.raises(FsdError, match="at least one summary"):
        merge()
    with pytest.raises(FsdError, match="each as an argument, not a list"):
        merge([summary, summary])
    with pytest.raises(FsdError, match="'weight' has no shape yet"):
        minimize(nn.LazyLinear(3), summary)
    with pytest.raises(FsdError, match="No parameter"):
        minimize(moved(anchor).requires_grad_(False), summary)
    with pytest.raises(FsdError, match=r"shares '0\.weight' with an anchor"):
        minimize(anchor.requires_grad_(), summary)
    with pytest.raises(FsdError, match="fails on a summary's inputs"):
        minimize(mlp(7, 3), summary)
    with torch.inference_mode(), pytest.raises(FsdError, match="inference_mode"):
        minimize(mlp(4, 3), summary)
    idle = moved(anchor).requires_grad_(False)
    idle.unused = nn.Parameter(torch.ones(2).double())
    with pytest.raises(FsdError, match="do not depend on any parameter"):
        minimize(idle, summary)
