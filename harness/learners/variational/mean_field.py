"""Networks whose weights are independent Gaussians: q(θ) = Π N(θ_i; μ_i, σ_i²)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.interface import State
from fsdbench.estimators.networks.running import call_with, forward
from fsdbench.harness.training.loop import outputs_of

# Stands in for the variance of a missing bias: √v and log v have no gradient at 0.
_MIN_VARIANCE = 1e-12
# Examples times weight samples per pass, when predicting.
_CHUNK_ROWS = 2**14

Sampler: TypeAlias = Callable[[Tensor], Iterable[Tensor]]
"""From inputs to logits under fixed weight samples: (samples, rows, outputs), in chunks of rows."""


class Layer(NamedTuple):
    """A Linear layer's means and variances."""

    weight: Tensor
    bias: Tensor | None
    weight_variance: Tensor
    bias_variance: Tensor

    def moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs' mean μ_W a + μ_b and variance σ_W² a² + σ_b², given the inputs a."""
        mean = functional.linear(inputs, self.weight, self.bias)
        return mean, functional.linear(inputs.square(), self.weight_variance, self.bias_variance)


class MeanField(ABC):
    """μ and log σ², each as one vector, so that an operation on all weights is one kernel.

    They are copied from `state`. If that is empty, μ is `parameters` and log σ² is `log_variance`.
    """

    def __init__(self, parameters: Sequence[Tensor], state: State, log_variance: float) -> None:
        self._shapes = [parameter.shape for parameter in parameters]
        if state:
            mean, spread = state["mean"].clone(), state["log_variance"].clone()
        else:
            mean = torch.cat([parameter.detach().flatten() for parameter in parameters])
            spread = torch.full_like(mean, log_variance)
        self.mean, self.log_variance = mean.requires_grad_(), spread.requires_grad_()

    @abstractmethod
    def sample(self, inputs: Tensor, samples: int) -> Tensor:
        """Logits to train on: (samples, rows, outputs)."""

    @abstractmethod
    def sampler(self, samples: int) -> Sampler:
        """Logits to predict from. The randomness is drawn now, so they depend on inputs alone."""

    def parameters(self) -> list[Tensor]:
        return [self.mean, self.log_variance]

    def state(self) -> State:
        return {"mean": self.mean.detach(), "log_variance": self.log_variance.detach()}

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of the last axis, in the parameters' shapes."""
        parts = vector.split([shape.numel() for shape in self._shapes], -1)
        return [part.unflatten(-1, s or (1,)) for part, s in zip(parts, self._shapes, strict=True)]


class MeanFieldMlp(MeanField):
    """Linear layers with ReLUs between them.

    It samples each layer's outputs and not its weights (Kingma, Salimans and Welling, "Variational
    Dropout and the Local Reparameterization Trick"). Each example's logits have exactly the
    distribution that they have under weight samples.
    """

    def __init__(self, layers: Sequence[nn.Linear], state: State, log_variance: float) -> None:
        super().__init__([p for layer in layers for p in layer.parameters()], state, log_variance)
        self._biased = [layer.bias is not None for layer in layers]

    def layers(self) -> list[Layer]:
        parts = zip(self.split(self.mean), self.split(self.log_variance.exp()), strict=True)
        layers = []
        for biased in self._biased:
            weight, variance = next(parts)
            bias = next(parts) if biased else (None, weight.new_full((1,), _MIN_VARIANCE))
            layers.append(Layer(weight, bias[0], variance, bias[1]))
        return layers

    def sample(self, inputs: Tensor, samples: int) -> Tensor:
        return sample_logits(self.layers(), inputs, samples)

    @torch.no_grad()
    def sampler(self, samples: int) -> Sampler:
        layers = self.layers()
        noise = [self.mean.new_empty(samples, 1, len(layer.weight)).normal_() for layer in layers]
        rows = max(1, _CHUNK_ROWS // samples)
        return lambda inputs: (_propagate(layers, chunk, noise) for chunk in inputs.split(rows))


class MeanFieldNetwork(MeanField):
    """Any network without buffers, run on samples of all its weights. It is ours to overwrite."""

    def __init__(self, network: nn.Module, state: State, log_variance: float) -> None:
        super().__init__(list(network.parameters()), state, log_variance)
        self._network = network.train()

    def sample(self, inputs: Tensor, samples: int) -> Tensor:
        def run(parts: list[Tensor]) -> Tensor:
            named = zip(self._network.named_parameters(), parts, strict=True)
            given = {name: part.view(p.shape) for (name, p), part in named}
            return forward(lambda x: call_with(self._network, given, x), inputs)

        logits: Tensor = torch.vmap(run, randomness="different")(self.split(self._draw(samples)))
        return logits

    def sampler(self, samples: int) -> Sampler:
        seed = draw_seed()

        def logits(inputs: Tensor) -> Tensor:
            nn.utils.vector_to_parameters(self._draw(1)[0], self._network.parameters())
            return outputs_of(self._network, inputs)

        def run(inputs: Tensor) -> list[Tensor]:
            with private_randomness(seed, inputs.device):
                return [torch.stack([logits(inputs) for _ in range(samples)])]

        return run

    def _draw(self, samples: int) -> Tensor:
        noise = self.mean.new_empty(samples, len(self.mean)).normal_()
        return self.mean.addcmul((self.log_variance / 2).exp(), noise)


def sample_logits(layers: Sequence[Layer], inputs: Tensor, samples: int) -> Tensor:
    """(samples, rows, outputs), independent from row to row."""
    noise = (
        inputs.new_empty(samples, len(inputs), len(layer.weight)).normal_() for layer in layers
    )
    return _propagate(layers, inputs, noise)


def expected_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """E_q[−log p(y|x)], as a mean over samples and rows."""
    return functional.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits)))


@torch.no_grad()
def predict(sampler: Sampler, inputs: Tensor, head: slice) -> Tensor:
    """log E_q[p(y|x)], with the softmax over one head."""
    chunks = (logits[..., head].log_softmax(-1) for logits in sampler(inputs))
    return torch.cat([chunk.logsumexp(0) - math.log(len(chunk)) for chunk in chunks])


def draw_seed() -> int:
    """From the CPU's global generator, so that no device is waited for."""
    return int(torch.randint(2**62, (), device="cpu"))


def _propagate(layers: Sequence[Layer], inputs: Tensor, noise: Iterable[Tensor]) -> Tensor:
    values = inputs.flatten(1)
    for depth, (layer, normals) in enumerate(zip(layers, noise, strict=True)):
        mean, variance = layer.moments(values.relu() if depth else values)
        values = mean.addcmul(variance.sqrt(), normals)
    return values
