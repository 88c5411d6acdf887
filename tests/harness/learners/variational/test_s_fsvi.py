import dataclasses
import itertools

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from fsdbench.datasets import Examples, load_dataset
from fsdbench.estimators import Unsupported
from fsdbench.estimators.core.interface import under
from fsdbench.estimators.statistics.examples import unpack
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners.interface import Scenario
from fsdbench.harness.learners.variational.mean_field import sample_logits
from fsdbench.harness.learners.variational.s_fsvi import Posterior, SFsvi

# By name: the network, and the prefixes of its Gaussian parameters.
NETWORKS = {
    "linear": (lambda k: [nn.Linear(3, k)], ("0",)),
    "deep": (
        lambda k: [
            *(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU()),
            *(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, k)),
        ],
        ("0", "2", "4", "6"),
    ),
    "last-layer": (lambda k: [nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, k)], ("2",)),
    "no-bias": (lambda k: [nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, k, bias=False)], ("2",)),
}


def scenario_of(layers, multi_head=False):
    def build():
        return nn.Sequential(*layers(8 if multi_head else 2)).double()

    return Scenario(build, 4, 2, multi_head, "cross-entropy", (3,), 0, torch.device("cpu"))


def examples(count=12):
    return Examples(torch.randn(count, 3).double(), torch.arange(count) % 2)


def learned(learner, scenario, counts):
    state = {}
    for task, count in enumerate(counts, 1):
        state = learner.learn(state, task, examples(count), scenario)
    return state


def dense(posterior, name, scenario, points, task):
    """The linearized outputs' distribution, from the whole Jacobian."""
    network, mean = scenario.build(), posterior.gaussian.mean
    shapes = {k: p.shape for k, p in network.named_parameters() if k.startswith(NETWORKS[name][1])}
    trunk = {} if posterior.trunk is None else dict(posterior.trunk.named_parameters())

    def outputs(vector):
        parts = vector.split([shape.numel() for shape in shapes.values()])
        given = {k: part.view(shapes[k]) for k, part in zip(shapes, parts, strict=True)}
        return torch.func.functional_call(network, trunk | given, points)[:, scenario.head(task)]

    jacobian = torch.func.jacrev(outputs)(mean)
    return Normal(outputs(mean), (jacobian**2 @ posterior.gaussian.log_variance.exp()).sqrt())


@pytest.mark.parametrize("task", [1, 3])
@pytest.mark.parametrize("multi_head", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_the_objective_and_its_gradient_match_dense_jacobians(name, multi_head, task):
    scenario, batch = scenario_of(NETWORKS[name][0], multi_head), examples(6)
    learner = SFsvi(0.7, 1, batch_size=6, size=5, contexts=3, first_contexts=4, log_variance=-2)
    state = learned(learner, scenario, [12] * (task - 1))
    old, new = Posterior(state, scenario, -2), Posterior(state, scenario, -2)
    for parameter in new.parameters():
        parameter.detach().add_(0.2 * torch.randn_like(parameter))
    if task == 1:
        drawn = next(learner.made_up_contexts(batch.inputs))
    else:
        drawn = next(learner.old_contexts(state, task, scenario))
    torch.manual_seed(1)
    loss = learner.objective(new, iter([drawn]), scenario.head(task))(batch)

    torch.manual_seed(1)
    features = batch.inputs if new.trunk is None else new.trunk(batch.inputs)
    logits = sample_logits(new.gaussian.layers(), features, 5)[..., scenario.head(task)]
    likelihood = logits.log_softmax(-1)[:, range(6), batch.labels].mean(0).sum()
    kl = 0
    for old_task, points in enumerate(drawn[0], 1):
        first = Normal(*torch.tensor([0, 1e-3**0.5], dtype=torch.float64))
        prior = first if task == 1 else dense(old, name, scenario, points, old_task)
        kl += kl_divergence(dense(new, name, scenario, points, old_task), prior).sum()
    kappa = (6 if name in ("linear", "deep") else 1) / (4 if task == 1 else 2 * 3)
    expected = (0.7 * kappa * kl - likelihood) / 6
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(value, new.parameters()) for value in (loss, expected)]
    torch.testing.assert_close(*gradients)


def test_contexts_are_distinct_points_of_their_own_tasks_coreset():
    scenario = scenario_of(NETWORKS["linear"][0])
    learner = SFsvi(epochs=1, size=6, contexts=2, second_contexts=50)
    state = learned(learner, scenario, [12, 12, 3])
    steps = itertools.islice(learner.old_contexts(state, 4, scenario), 70)
    points = torch.stack([points for points, _, _ in steps], 1)
    assert points.shape == (3, 70, 2, 3)
    assert (points[:2, :, 0] != points[:2, :, 1]).all()
    for task, seen in enumerate(points, 1):
        stored = unpack(under(f"coreset/{task}/", state))
        assert torch.equal(seen.flatten(0, 1).unique(dim=0), stored.unique(dim=0))
    assert next(learner.old_contexts(state, 2, scenario))[0].shape == (1, 6, 3)


def test_the_first_contexts():
    images = 2 + 3 * torch.rand(9, 3, 4, 4)
    images[:, :, 0] = 2  # The range is that of all values, not each pixel's own.
    uniform = next(SFsvi(first_contexts=200).made_up_contexts(images))[0][0, :, :, 0]
    assert [float(end) for end in uniform.aminmax()] == pytest.approx([2, 5], abs=0.05)
    real, plain = next(SFsvi(first_points="mixed").made_up_contexts(images))[0][0].split(20)
    assert (real[:, None] == images).flatten(2).all(2).any(1).all()
    assert (plain == plain[..., :1, :1]).all()
    assert len(plain.unique()) == 20 * 3


@pytest.mark.parametrize("dropout", [False, True])
def test_the_penalty_starts_at_zero_with_dropout_and_batch_norm(dropout):
    scenario = scenario_of(
        lambda k: [nn.Linear(3, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, k)]
    )
    learner = SFsvi(epochs=1, context_dropout=dropout)
    state = learned(learner, scenario, [12])
    contexts = learner.old_contexts(state, 2, scenario)
    assert torch.equal(next(contexts)[1].mean, next(contexts)[1].mean) != dropout
    values, batch = [], examples()
    for strength in (0, 1e6):
        posterior = Posterior(state, scenario, -9)
        posterior.trunk[1].momentum = 0
        loss = dataclasses.replace(learner, strength=strength).objective(
            posterior, contexts, slice(None)
        )
        torch.manual_seed(1)
        values.append(loss(batch))
    torch.testing.assert_close(*values)


def test_the_first_prior_must_not_be_met_by_telling_whether_dropout_is_on():
    scenario = scenario_of(lambda k: [nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, k)])
    with pytest.raises(Unsupported, match="context_dropout=true"):
        learned(SFsvi(epochs=1, first_points="mixed"), scenario, [12])
    assert learned(SFsvi(epochs=1, first_points="mixed", context_dropout=True), scenario, [12])


def test_a_coreset_drawn_per_class_has_the_rare_class():
    labels = (torch.arange(200) < 5).long()
    data = Examples(labels[:, None].expand(-1, 3).double(), labels)
    learner = SFsvi(epochs=1, size=10, per_class=True)
    state = learner.learn({}, 1, data, scenario_of(NETWORKS["linear"][0]))
    assert sorted(unpack(under("coreset/1/", state))[:, 0].tolist()) == [0] * 5 + [1] * 5


@pytest.mark.parametrize(("name", "numbers"), [("linear", 2 * 8), ("last-layer", 20 + 2 * 12)])
def test_bytes(name, numbers):
    scenario, learner, state = scenario_of(NETWORKS[name][0]), SFsvi(epochs=1, size=10), {}
    for task in (1, 2):
        two_levels = Examples(torch.randint(2, (30, 3)).double(), torch.arange(30) % 2)
        state = learner.learn(state, task, two_levels, scenario)
    assert sum(tensor.nbytes for tensor in state.values()) == 8 * numbers + 2 * (10 * 3 + 2 * 8)
    assert learner.datapoints(state) == 20


def test_refusals():
    with pytest.raises(Unsupported, match="ends in a trainable Linear"):
        SFsvi().learn({}, 1, examples(), scenario_of(lambda k: [nn.Linear(3, k), nn.Tanh()]))
    tokens = Examples(torch.ones(4, 3).long(), torch.ones(4).long())
    with pytest.raises(Unsupported, match="tokens"):
        SFsvi().learn({}, 1, tokens, scenario_of(NETWORKS["linear"][0]))


def test_it_keeps_old_tasks_in_a_single_head():
    run = ContinualSetup(
        load_dataset("toy-plane", "unused"), Architecture.named("mlp-2x100"), 0, tasks=3
    )

    def worst(strength):
        learner = SFsvi(strength, 40, 1e-2, 200, size=10, samples=1, prior_variance=10)
        *_, (_, rows) = run.stages(learner)
        return min(row["accuracy"] for row in rows)

    assert worst(0.01) > 95
    assert worst(0) < 70
