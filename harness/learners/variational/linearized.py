"""S-FSVI's posterior, and the Gaussian over outputs that linearizing it in the weights gives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError, Unsupported
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.running import checked_forward, forward, placement
from fsdbench.harness.learners.interface import NETWORK, Scenario, weights
from fsdbench.harness.learners.linear_layers import last_layer, mlp_layers
from fsdbench.harness.learners.variational.mean_field import Layer, MeanFieldMlp


class Moments(NamedTuple):
    """Of outputs at context points: (tasks, points, classes)."""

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

    def moments(self, layers: Sequence[Layer], points: Tensor, dropout: bool = False) -> Moments:
        """At `points` of shape (tasks, points, ...). The trunk is in eval mode, bar `dropout`."""
        features = points.flatten(0, 1)
        if self.trunk is not None:
            with evaluating(self.trunk, points.device):
                for module in self.trunk.modules():
                    if isinstance(module, nn.modules.dropout._DropoutNd):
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
