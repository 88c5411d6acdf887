import math

import oracles
import pytest
import torch
from problems import NAMES, assert_same, labelled, mlp, moved, with_gradient
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn import functional

from fsdbench.estimators import (
    FsdError,
    OutputDistance,
    Unsupported,
    available,
    fit,
    load,
    register_distance,
    self_influence,
    true_fsd,
)
from fsdbench.estimators.distances import DISTANCES, Distance
from fsdbench.estimators.distances.euclidean import Euclidean

OF_LOGITS = ["kl", "probability", "bernoulli-kl"]
BUILT_IN = [("euclidean", 1), *((name, t) for name in OF_LOGITS for t in (1, 2.5))]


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


def test_values_against_torch_distributions():
    z0, z1 = 3 * torch.randn(2, 7, 2, 4, dtype=torch.float64)
    p, q = Categorical(logits=z0 / 2), Categorical(logits=z1 / 2)
    expected = {
        "kl": kl_divergence(p, q),
        "probability": (p.probs - q.probs) ** 2 / 2,
        "bernoulli-kl": kl_divergence(Bernoulli(logits=z0 / 2), Bernoulli(logits=z1 / 2)),
    }
    for name, terms in expected.items():
        distance = Distance(name, 2)
        torch.testing.assert_close(distance(z0, z1), terms.sum() / 7)
        found = distance.definition.pointwise(z0 / 2, z1 / 2)
        torch.testing.assert_close(found, terms.reshape(7, 2, -1).sum(-1))


def test_bernoulli_kl_of_one_logit_is_kl_of_two():
    z0, z1 = torch.randn(2, 9, dtype=torch.float64)
    expected = Distance("kl")(*(torch.stack([z, 0 * z], 1) for z in (z0, z1)))
    torch.testing.assert_close(Distance("bernoulli-kl")(z0, z1), expected)
    torch.testing.assert_close(Distance("bernoulli-kl")(z0[:, None], z1[:, None]), expected)


@pytest.mark.parametrize("name", OF_LOGITS)
def test_float32_keeps_a_tiny_distance(name):
    z0 = torch.randn(50, 5)
    z1 = z0 + 1e-4 * torch.randn(50, 5)
    expected = oracles.mean_rho(z0.double(), z1.double(), distance=name).item()
    assert Distance(name)(z0, z1).item() == pytest.approx(expected, rel=1e-3, abs=0)


@pytest.mark.parametrize(("name", "temperature"), BUILT_IN)
def test_hessians_against_autograd(name, temperature):
    outputs, vector = torch.randn(2, 3, 2, 4, dtype=torch.float64)
    expected = torch.stack(
        [oracles.output_hessian(z, distance=name, temperature=temperature) for z in outputs]
    )
    distance = Distance(name, temperature)
    root = torch.cat(list(distance.hessian_root(outputs, chunk=3))).flatten(2)
    torch.testing.assert_close(torch.einsum("kni,knj->nij", root, root), expected)
    product = distance.hessian_times(outputs, vector).flatten(1)
    torch.testing.assert_close(product, (expected @ vector.flatten(1)[..., None])[..., 0])
    chunks = distance.hessian_probes(outputs, 20_000, torch.Generator().manual_seed(0), 5_000)
    probes = torch.cat(list(chunks)).flatten(2)
    assert (torch.einsum("kni,knj->nij", probes, probes) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("name", "temperature"), BUILT_IN)
def test_kfac_with_probes_approaches_the_exact_factors(name, temperature):
    anchor, (inputs, _) = mlp(4, 5, 6), labelled(4000)
    model, settings = moved(anchor), {"distance": name, "temperature": temperature}
    expected = fit("kfac", anchor, inputs, **settings)(model).item()
    found = fit("kfac", anchor, inputs, probes=5, **settings)(model).item()
    assert found == pytest.approx(expected, rel=0.05)


def test_losses_against_torch():
    z, labels = torch.randn(5, 3, dtype=torch.float64), torch.rand(5, 3, dtype=torch.float64)
    expected = functional.binary_cross_entropy_with_logits(z, labels, reduction="none").sum(1)
    torch.testing.assert_close(Distance("bernoulli-kl").losses(z, labels), expected)


def test_influence_under_bernoulli_kl_is_that_of_two_logits():
    one, two, (inputs, _) = mlp(4, 5, 1), mlp(4, 5, 1), labelled(20)
    two.load_state_dict(one.state_dict())
    two.append(torch.nn.ConstantPad1d((1, 0), 0))
    examples = inputs[:4], torch.tensor([0, 1, 1, 0])
    found = self_influence(fit("exact", one, inputs, distance="bernoulli-kl"), examples, steps=5)
    expected = self_influence(fit("exact", two, inputs, distance="kl"), examples, steps=5)
    assert (expected.scores > 0).all()
    torch.testing.assert_close(found.scores, expected.scores)


def test_built_ins_declare_their_versions():
    kinds = [*DISTANCES.available().values(), *(available()[name] for name in NAMES)]
    assert [kind for kind in kinds if "version" not in vars(kind)] == []


@pytest.fixture
def add_distance():
    before = set(DISTANCES.available())

    def add(pointwise, base=OutputDistance):
        register_distance("mine")(type("Mine", (base,), {"pointwise": staticmethod(pointwise)}))

    yield add
    for name in set(DISTANCES) - before:
        del DISTANCES[name]


def squares(z0, z1):
    return ((z1 - z0) ** 2).sum(-1)


@pytest.mark.parametrize("base", [OutputDistance, Euclidean])
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("weights", "layerwise")])
def test_a_distance_with_only_pointwise_is_right_or_refused(add_distance, name, base):
    add_distance(squares, base)
    anchor, data = mlp(4, 6, 3), labelled()
    if name in ("ewc", "kfac", "ekfac") or name.startswith("bgln-d"):
        with pytest.raises(Unsupported, match=r"Hessian|Euclidean"):
            fit(name, anchor, data, distance="mine")
    else:
        model = moved(anchor)
        found = fit(name, anchor, data, distance="mine")(model)
        assert_same(found, 2 * fit(name, anchor, data)(model), model)


def test_influence_refuses_a_distance_without_a_loss():
    summary = fit("exact", mlp(4, 3), labelled(), distance="probability")
    with pytest.raises(Unsupported, match="has no loss"):
        self_influence(summary, labelled())


@pytest.mark.parametrize("axes", [(), (0,), (0, 1)])
def test_pointwise_must_reduce_just_the_last_axis(add_distance, axes):
    add_distance(lambda z0, z1: (z1 - z0).sum(axes) if axes else z1 - z0)
    with pytest.raises(FsdError, match="just the last axis"):
        Distance("mine")(torch.zeros(5, 3), torch.ones(5, 3))


def test_loading_needs_the_distance_to_be_registered(add_distance, tmp_path):
    add_distance(squares)
    anchor, path = mlp(4, 3), tmp_path / "summary"
    summary, model = fit("coreset", anchor, labelled(), distance="mine"), moved(anchor)
    summary.save(path)
    assert load(path, anchor)(model) == summary(model)
    del DISTANCES["mine"]
    with pytest.raises(FsdError, match=r"Unknown distance 'mine'.*plugin"):
        load(path, anchor)


@pytest.mark.parametrize("step", [1e-4, 1])
def test_kl_over_a_vocabulary_has_the_value_and_derivatives_of_double_precision(step):
    z0 = 3 * torch.randn(3, 40, 5000, dtype=torch.float32)
    z1 = (z0 + step * torch.randn_like(z0)).requires_grad_()
    z0[..., 0] = z1.data[..., 0] = -torch.inf
    p, q = ((z.double()[..., 1:] / 2).log_softmax(-1) for z in (z0, z1))
    values = Distance("kl", 2.0)(z0, z1), (p.exp() * (p - q)).sum() / 3
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-4)
    slopes = [torch.autograd.grad(value, z1, create_graph=True)[0] for value in values]
    assert (slopes[0] - slopes[1]).norm() < 1e-2 * slopes[1].norm()
    bends = [torch.autograd.grad(slope[..., 1].sum(), z1)[0] for slope in slopes]
    assert (bends[0] - bends[1]).norm() < 1e-4 * bends[1].norm()
