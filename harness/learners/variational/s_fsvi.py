"""S-FSVI, of Rudner, Bickford Smith, Feng, Teh and Gal, "Continual Learning via Sequential
Function-Space Variational Inference".

The weights are independent Gaussians. Linearized in them, output k at a context point x is a
Gaussian with mean m and variance v. Primes mark the previous posterior. For a batch of B examples
and n context points, the loss is 1/B times

    Σ_batch E_q[−log p(y|x)] + strength · κ Σ_{x,k} ½ [log(v′/v) + (v + (m − m′)²)/v′ − 1].

As in the authors' code, κ = B/n for an MLP, and 1/n where only the last layer is Gaussian. The
context points come from each old task's coreset, and k covers that task's head. At the first task
they are made up, with m′ = 0 and v′ = `prior_variance`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.running import checked_forward, evaluating, forward, placement
from fsdbench.estimators.statistics.examples import pack, unpack
from fsdbench.estimators.statistics.sampling import rank_within
from fsdbench.harness.learners.interface import (
    NETWORK,
    Learner,
    Predictor,
    Scenario,
    finish,
    prefixed,
    register_learner,
    weights,
)
from fsdbench.harness.learners.linear_layers import last_layer, mlp_layers
from fsdbench.harness.learners.variational.mean_field import (
    Layer,
    MeanFieldMlp,
    draw_seed,
    expected_loss,
    predict,
    sample_logits,
)
from fsdbench.harness.training.loop import outputs_of


class Moments(NamedTuple):
    """The outputs' means and variances at context points: (tasks, points, classes)."""

    mean: Tensor
    variance: Tensor


class Posterior:
    """Gaussian layers on top of a trunk of ordinary weights.

    In a plain MLP every layer is Gaussian, and there is no trunk. In any other network only the
    last layer is. The first log σ² are uniform within 1 of `log_variance`.
    """

    def __init__(self, state: State, scenario: Scenario, log_variance: float) -> None:
        network = scenario.build()
        self.trunk: nn.Module | None = None
        layers = mlp_layers(network, scenario.input_shape)
        if layers is None:
            layers, self.trunk = [_cut_last_layer(network, scenario)], network.train()
            if state:
                network.load_state_dict(under(NETWORK, state))
        self.gaussian = MeanFieldMlp(layers, state, log_variance)
        if not state:
            self.gaussian.log_variance.detach().uniform_(log_variance - 1, log_variance + 1)
        self._classes = scenario.classes if scenario.multi_head else layers[-1].out_features

    def parameters(self) -> list[Tensor]:
        ordinary = () if self.trunk is None else self.trunk.parameters()
        return [*self.gaussian.parameters(), *ordinary]

    def state(self) -> State:
        return self.gaussian.state() | ({} if self.trunk is None else weights(self.trunk))

    def dropouts(self) -> list[nn.Module]:
        modules = () if self.trunk is None else self.trunk.modules()
        return [module for module in modules if isinstance(module, nn.modules.dropout._DropoutNd)]

    def moments(self, layers: Sequence[Layer], points: Tensor, dropout: bool = False) -> Moments:
        """At `points` of shape (tasks, points, ...). The trunk is in eval mode, bar `dropout`."""
        features = points.flatten(0, 1)
        if self.trunk is not None:
            with evaluating(self.trunk, points.device):
                for module in self.dropouts():
                    module.training = dropout
                features = forward(self.trunk, features)
        return linearized(layers, features.reshape(*points.shape[:2], -1), self._classes)


def linearized(layers: Sequence[Layer], features: Tensor, classes: int) -> Moments:
    """m = f(x; μ) and v = Σ_i σ_i² (∂f/∂θ_i)², for features of shape (tasks, points, width).

    With several heads, task t's points get the outputs of head t. No Jacobian in the weights is
    formed. If a layer has inputs a, and g is ∂f/∂(its outputs), then

        v = Σ_layers (g²)ᵀ (σ_W² a² + σ_b²),  with elementwise squares.
    """
    *hidden, last = layers
    passed = []
    for layer in hidden:
        mean, variance = layer.moments(features)
        features = mean.relu()
        passed.append((features.detach().sign(), variance))
    mean, variance = last.moments(features)
    heads = last.weight.unflatten(0, (-1, 1, classes))
    if len(heads) > 1:
        heads = heads[: len(features)]
        mean, variance = (
            every.unflatten(2, (-1, classes)).diagonal(0, 0, 2).permute(2, 0, 1)
            for every in (mean, variance)
        )
    slopes = heads  # (tasks, points, classes, width), once they are broadcast.
    for depth, (gates, local) in reversed(list(enumerate(passed))):
        slopes = slopes * gates.unsqueeze(2)
        variance = variance + (slopes.square() @ local.unsqueeze(3)).squeeze(3)
        if depth:
            slopes = slopes @ hidden[depth].weight
    return Moments(mean, variance)


def twice_kl(new: Moments, old: Moments) -> Tensor:
    """Σ [log(v′/v) + (v + (m − m′)²)/v′ − 1], where primes mark `old`."""
    ratio = new.variance / old.variance
    terms = (ratio - ratio.log()).addcdiv((new.mean - old.mean).square(), old.variance)
    return (terms - 1).sum()


def _cut_last_layer(network: nn.Module, scenario: Scenario) -> nn.Linear:
    """Afterwards the network returns that layer's inputs."""
    dtype, device = placement(network)
    probe = torch.zeros(2, *scenario.input_shape, dtype=dtype, device=device)
    name = last_layer(network, probe, "S-FSVI")
    layer = network.get_submodule(name)
    assert isinstance(layer, nn.Linear)
    network.set_submodule(name, nn.Identity())
    try:
        with evaluating(network, device):
            checked_forward(network, probe, "network")
    except (AttributeError, FsdError) as error:
        raise Unsupported(
            f"S-FSVI takes the last layer {name!r} out, and the network fails without it."
        ) from error
    return layer


Contexts: TypeAlias = Iterator[tuple[Tensor, Moments, int | None]]
"""For each step: points (tasks, points, ...), the prior there, and the dropout's seed, if any."""

_STEPS_PER_DRAW = 64


@register_learner("s-fsvi")
@dataclass(frozen=True)
class SFsvi(Learner):
    """Sequential function-space variational inference, with context points from a coreset."""

    version = 1
    later_options = ("first_strength",)
    bayesian = True
    step_cost = 5
    old_task_cost = 0.5

    lr: float = 5e-4
    size: Count = 40
    """The coreset's examples of each task."""
    per_class: bool = False
    """Whether the coreset takes equally many of each class."""
    contexts: Count = 40
    """The points of each old task in each step, or its whole coreset if that is smaller."""
    second_contexts: Count | None = None
    """In place of `contexts` at the second task."""
    context_dropout: bool = False
    """Whether dropout is on at context points. Both posteriors then get the same masks."""
    samples: Count = 5
    """Draws of the weights in each step."""
    prediction_samples: Count = 5
    log_variance: float = -9.0
    """The weights' log σ² start uniform within 1 of this."""
    prior_variance: PositiveFloat = 1e-3
    """The prior variance of the outputs, at the first task."""
    first_contexts: Count = 40
    """The points in each step of the first task."""
    first_points: Literal["uniform", "mixed"] = "uniform"
    """Uniform over the range of the data, or half examples and half images of one colour."""
    first_strength: NonNegativeFloat | None = None
    """In place of `strength` at the first task, which a search's trials can then share."""
    box: PositiveFloat | None = None
    """If set, every value of a uniform point lies within ±box, and at later tasks each old task has
    `first_contexts` such points beside its coreset's. This keeps the uncertainty far from data."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        scenario.require_classes("S-FSVI")
        if not examples.inputs.is_floating_point():
            raise Unsupported("S-FSVI draws its first context points as real numbers, not tokens.")
        if scenario.trained:
            return scenario.trained
        posterior, learner = Posterior(state, scenario, self.log_variance), self
        if task == 1:
            if self.first_points == "mixed" and posterior.dropouts() and not self.context_dropout:
                raise Unsupported(
                    "With first_points=mixed, S-FSVI needs context_dropout=true on this network. "
                    "Otherwise it learns to classify only while its dropout is on."
                )
            contexts = self.made_up_contexts(examples.inputs)
            if self.first_strength is not None:
                learner = dataclasses.replace(self, strength=self.first_strength)
        else:
            contexts = self.old_contexts(state, task, scenario)
        kept = prefixed(f"coreset/{task}/", pack(examples.inputs[self._coreset(examples.labels)]))
        loss = learner.objective(posterior, contexts, scenario.head(task))
        # Where the trunk normalizes batches, it gets no batch of one.
        steps = self.descend(
            posterior.parameters(),
            loss,
            examples,
            task,
            scenario,
            network=posterior.trunk,
            resumable=task == 1,
        )
        finish(steps)
        return state | posterior.state() | kept

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor:
        posterior = Posterior(state, scenario, self.log_variance)
        sampler, trunk = posterior.gaussian.sampler(self.prediction_samples), posterior.trunk
        return lambda task, inputs: predict(
            sampler, inputs if trunk is None else outputs_of(trunk, inputs), scenario.head(task)
        )

    def datapoints(self, state: State) -> int:
        stored = under("coreset/", state).items()
        return sum(len(rows) for name, rows in stored if not name.endswith("/levels"))

    def step_costs(
        self, tasks: int, build: Callable[[], nn.Module], shape: tuple[int, ...]
    ) -> list[float]:
        """A trunk runs once on the batch and once on the context points, whatever the `samples`."""
        if mlp_layers(build(), shape) is not None:
            return super().step_costs(tasks, build, shape)
        later = [self._contexts_at(task) * (task - 1) for task in range(2, tasks + 1)]
        return [1 + points / self.batch_size for points in (self.first_contexts, *later)]

    def objective(
        self, posterior: Posterior, contexts: Contexts, head: slice
    ) -> Callable[[Examples], Tensor]:
        """The loss of a batch. Each call takes the next context points."""
        trunk = posterior.trunk

        def loss(batch: Examples) -> Tensor:
            layers = posterior.gaussian.layers()
            features = batch.inputs if trunk is None else forward(trunk, batch.inputs)
            logits = sample_logits(layers, features, self.samples)[..., head]
            points, prior, seed = next(contexts)
            with _masks(seed, points.device):
                moments = posterior.moments(layers, points, seed is not None)
            divisor = 2 * points.shape[:2].numel() * (1 if trunk is None else self.batch_size)
            fit = expected_loss(logits, batch.labels)
            return fit.add(twice_kl(moments, prior), alpha=self.strength / divisor)

        return loss

    def made_up_contexts(self, inputs: Tensor) -> Contexts:
        """For the first task, whose examples are `inputs`."""
        low, high = (-self.box, self.box) if self.box else map(float, inputs.aminmax())
        prior = Moments(inputs.new_zeros(()), inputs.new_full((), self.prior_variance))
        count, shape = self.first_contexts, inputs.shape[1:]
        while True:
            if self.first_points == "uniform":
                points = inputs.new_empty(count, *shape).uniform_(low, high)
            else:
                real = inputs[torch.randint(len(inputs), (count // 2,), device=inputs.device)]
                colour = (shape[0] if len(shape) > 2 else 1, *[1] * (len(shape) - 1))
                plain = inputs.new_empty(count - len(real), *colour).uniform_(low, high)
                points = torch.cat([real, plain.expand(-1, *shape)])
            yield points[None], prior, draw_seed() if self.context_dropout else None

    def old_contexts(self, state: State, task: int, scenario: Scenario) -> Contexts:
        """For a later task, with the posterior in `state` as the prior."""
        previous = Posterior(state, scenario, self.log_variance)
        with torch.no_grad():
            layers = previous.gaussian.layers()

        @torch.no_grad()
        def prior_at(points: Tensor, seed: int | None = None) -> Moments:
            with _masks(seed, points.device):
                return previous.moments(layers, points, seed is not None)

        coresets = [unpack(under(f"coreset/{old}/", state)) for old in range(1, task)]
        # A task with fewer examples than the others repeats them, so that all weigh the same.
        places = torch.arange(max(map(len, coresets)), device=scenario.device)
        stored = torch.stack([coreset[places % len(coreset)] for coreset in coresets])
        count = self._contexts_at(task)
        if self.box is None and not self.context_dropout:
            priors = [prior_at(chunk) for chunk in stored.split(count, 1)]
            known = [torch.cat(parts, 1) for parts in zip(*priors, strict=True)]
            for points, mean, variance in _subsets(count, stored, *known):
                yield points, Moments(mean, variance), None
        for (points,) in _subsets(count, stored):
            if self.box is not None:
                far = stored.new_empty(task - 1, self.first_contexts, *stored.shape[2:])
                points = torch.cat([points, far.uniform_(-self.box, self.box)], 1)
            seed = draw_seed() if self.context_dropout else None
            yield points, prior_at(points, seed), seed

    def _contexts_at(self, task: int) -> int:
        return min(self.size, (self.second_contexts if task == 2 else None) or self.contexts)

    def _coreset(self, labels: Tensor) -> Tensor:
        rows = torch.randperm(len(labels), device=labels.device)
        if self.per_class:
            rows = rows[rank_within(labels[rows]).argsort(stable=True)]
        return rows[: self.size]


def _subsets(count: int, *tables: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Without end: `count` random points of each task, the same of each (tasks, points, ...)."""
    (tasks, size), device = tables[0].shape[:2], tables[0].device
    while count >= size:
        yield tables
    flat = [table.flatten(0, 1) for table in tables]
    starts = torch.arange(0, tasks * size, size, device=device)[:, None]
    while True:
        keys = torch.rand(_STEPS_PER_DRAW, tasks, size, device=device)
        for rows in keys.argsort()[..., :count] + starts:
            yield tuple(table[rows] for table in flat)


def _masks(seed: int | None, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else private_randomness(seed, device)
