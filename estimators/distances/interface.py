"""What a distance implements, the distances by name, and what is applied around every one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.precision import double, wide, widened
from fsdbench.estimators.basics.registry import Registry


class OutputDistance(ABC):
    """ρ(z₀, z₁) at one position. Only `pointwise` is required.

    Every method gets outputs in float32 or float64, with the classes on the last axis, and
    already divided by the temperature.
    """

    version: ClassVar[int] = 1
    """Of a built-in distance: raise it when its numbers change. A plugin needs none."""

    activation: ClassVar[Literal["softmax", "sigmoid"] | None] = None
    """What it applies to the outputs, if it expects logits. Then it takes a temperature."""

    float64_value: ClassVar[bool] = True
    """Whether to recompute the value in float64, as its terms may cancel near the anchor."""

    half_squared_error: ClassVar[bool] = False
    """Whether it is ½‖z₁ − z₀‖², whose mean follows from two moments and whose Hessian is I."""

    @abstractmethod
    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """The distance at each position: the last axis is reduced, and no other.

        Args:
            anchor_outputs: z₀, of shape (examples, ..., classes).
            outputs: z₁, of the same shape.
        """

    def hessian_root(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        """Rv, where RRᵀ is the Hessian in z₁ at z₁ = z₀. `ewc` and `kfac` need it.

        Args:
            outputs: z₀.
            vectors: v, of shape (count, *outputs.shape).
        """
        raise NotImplementedError

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The terms of the loss whose Bregman divergence this is. `self_influence` needs it.

        Args:
            outputs: z₁.
            labels: One for each position if `activation` is a softmax, else one for each output.
        """
        raise NotImplementedError

    # Shortcuts. Each gives what the methods above would, at less cost.

    def _mean(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """The sum of `pointwise` over the number of examples, in as few operations as can be."""
        raise NotImplementedError

    def _values(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """`pointwise` without a gradient, which lets it work in place."""
        raise NotImplementedError

    def _gradient(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """Of `pointwise`, in z₁."""
        raise NotImplementedError

    def _hessian_times(self, outputs: Tensor, vector: Tensor) -> Tensor:
        raise NotImplementedError

    def _add_hessians(self, total: Tensor, rows: Tensor, divisor: float) -> None:
        """Add each row's Hessian over `divisor`. It saves `kfac` its probes in the last layer."""
        raise NotImplementedError


DISTANCES: Registry[type[OutputDistance]] = Registry(
    "distance", group="fsdbench.distances", package="fsdbench.estimators.distances"
)

Kind = TypeVar("Kind", bound=type[OutputDistance])


def register_distance(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that adds a distance.

    Args:
        name: What `fit` and `--distance` call it.
    """
    return DISTANCES.class_decorator(name, OutputDistance)


# The training losses whose outputs are logits that this activation can take.
_LOSSES = {"softmax": ["cross-entropy"], "sigmoid": ["cross-entropy", "binary"]}
LARGE_VOCABULARY = 2**12


def positions_at_once(outputs: Tensor) -> int:
    """Positions to compare at once. On a CPU, more would leave its cache."""
    return max(1, (2**18 if outputs.is_cpu else 2**24) // outputs.shape[-1])


class _WithGradient(torch.autograd.Function):
    """Distances that were computed elsewhere, as a function of the model's outputs."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, old: Tensor, new: Tensor, definition: Any) -> Tensor:
        ctx.save_for_backward(old, new)
        ctx.definition = definition
        return values.to(new.device, copy=True)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        old, new = ctx.saved_tensors
        step = positions_at_once(new)
        chunks = zip(old.split(step), new.split(step), upstream[0].split(step), strict=True)
        parts = [ctx.definition._gradient(z0, z1) * scale[:, None] for z0, z1, scale in chunks]
        return None, None, torch.cat(parts), None


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values.reshape(len(weights), -1) * weights.to(values)[:, None]).sum() / len(weights)


def are_probabilities(outputs: Tensor) -> bool:
    if outputs.min() < 0:
        return False
    slack = max(1e-4, 2 * torch.finfo(outputs.dtype).eps)
    return bool((widened(outputs).sum(-1) - 1).abs().max() <= slack)


@dataclass(frozen=True)
class Distance:
    """A registered distance, summed within an example and averaged over the batch.

    Args:
        name: The distance's name.
        temperature: Divides both networks' outputs, for a distance that expects logits.
    """

    name: str = "euclidean"
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, int | float) or not 0 < self.temperature < math.inf:
            raise FsdError(f"The temperature must be a positive number, not {self.temperature!r}.")
        if self.definition.activation is None and self.temperature != 1:
            raise FsdError(f"A temperature applies only to distances of logits, not {self.name!r}.")

    @cached_property
    def definition(self) -> OutputDistance:
        return DISTANCES.find(self.name)()

    def provides(self, member: str) -> bool:
        """Whether the definition has this optional member. A new `pointwise` inherits none."""
        for kind in type(self.definition).__mro__:
            if member in vars(kind) or "pointwise" in vars(kind):
                return kind is not OutputDistance and bool(vars(kind).get(member))
        return False

    def __call__(
        self, anchor_outputs: Tensor, outputs: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """The mean over the examples, each multiplied by its weight if there are any."""
        self.require_alike(anchor_outputs, outputs)
        z0, z1, dtype = anchor_outputs, outputs, outputs.dtype
        if not dtype == z0.dtype == torch.float32:  # Even an idle cast shows in a small step.
            dtype = torch.promote_types(dtype, torch.float32)
            z0, z1 = z0.to(dtype), z1.to(dtype)
        if dtype == torch.float32 and self._has_vocabulary(z0, z1):
            return self._mean_in_chunks(z0, z1, weights)
        value = self._mean(z0, z1, weights)
        if dtype == torch.float64 or not self.definition.float64_value:
            return value
        # The gradient is first-order near the anchor, and keeps the cheaper precision.
        precise = self._mean(double(z0.detach()), double(z1.detach()), weights)
        correction = (precise - value.detach().to(precise.device)).nan_to_num(0, 0, 0)
        return value + correction.to(dtype).to(value.device)

    def per_example(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """The terms of the mean that a call gives, in float64 on the CPU."""
        z0, z1 = (self._arranged(z.cpu().double()) for z in (anchor_outputs, outputs))
        return self.definition.pointwise(z0, z1).reshape(len(z0), -1).sum(1)

    def pointwise(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """A value for each row of classes."""
        return self._pointwise(self._tempered(anchor_outputs), self._tempered(outputs))

    def at_positions(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """`pointwise` without a gradient, which can be quicker."""
        compare = self.definition._values if self.provides("_values") else self._pointwise
        return compare(self._tempered(anchor_outputs), self._tempered(outputs))

    def require_alike(self, anchor_outputs: Tensor, outputs: Tensor) -> None:
        if anchor_outputs.shape != outputs.shape:
            raise FsdError(
                f"The anchor's outputs have shape {tuple(anchor_outputs.shape)} "
                f"and the model's have shape {tuple(outputs.shape)}."
            )
        self.require_outputs(outputs)

    def _mean(self, z0: Tensor, z1: Tensor, weights: Tensor | None) -> Tensor:
        z0, z1 = self._arranged(z0), self._arranged(z1)
        if weights is not None:
            return _weighted_mean(self._pointwise(z0, z1), weights)
        if self._has_mean:
            return self.definition._mean(z0, z1)
        return self._pointwise(z0, z1).sum() / z0.shape[0]

    @cached_property
    def _has_mean(self) -> bool:
        return self.provides("_mean")

    def _has_vocabulary(self, z0: Tensor, z1: Tensor) -> bool:
        if z1.ndim < 2 or z1.shape[-1] < LARGE_VOCABULARY or not z1.numel():
            return False
        is_plain = not z0.requires_grad and not torch._C._are_functorch_transforms_active()
        return is_plain and self.provides("_gradient")

    def _mean_in_chunks(self, z0: Tensor, z1: Tensor, weights: Tensor | None) -> Tensor:
        """The value in float64, a few positions at a time, and the gradient in closed form."""
        old, new = self._tempered(z0).flatten(0, -2), self._tempered(z1).flatten(0, -2)
        step = positions_at_once(new)
        pairs = zip(old.split(step), new.detach().split(step), strict=True)
        values = torch.cat([self._pointwise(*map(double, pair)) for pair in pairs])
        attached: Tensor = _WithGradient.apply(values.to(new.dtype), old, new, self.definition)
        return attached.sum() / len(z0) if weights is None else _weighted_mean(attached, weights)

    def _pointwise(self, z0: Tensor, z1: Tensor) -> Tensor:
        values = self.definition.pointwise(z0, z1)
        if (shape := getattr(values, "shape", None)) != z0.shape[:-1]:
            raise FsdError(
                f"{self.name}: pointwise must reduce just the last axis of {z0.shape}, "
                f"but its result has shape {shape}."
            )
        return values

    def _arranged(self, outputs: Tensor) -> Tensor:
        """As the definition takes them. A lone axis is the batch, not the classes."""
        return self._tempered(outputs[:, None] if outputs.ndim == 1 else outputs)

    def _tempered(self, values: Tensor) -> Tensor:
        return values if self.temperature == 1 else values / self.temperature

    def require_outputs(self, outputs: Tensor) -> None:
        """Refuse outputs whose softmax is the same whatever the model."""
        if self.definition.activation == "softmax" and (outputs.ndim < 2 or outputs.shape[-1] < 2):
            raise Unsupported(
                f"The {self.name!r} distance needs two or more logits on the last axis, but the "
                f"outputs have shape {tuple(outputs.shape)}. Use 'euclidean' or 'bernoulli-kl'."
            )

    def require_logits(self, outputs: Tensor) -> None:
        """`require_outputs`, and an error for probabilities."""
        self.require_outputs(outputs)
        if self.definition.activation == "softmax" and are_probabilities(outputs):
            raise FsdError(
                f"The network's outputs are probabilities, and {self.name!r} applies a second "
                "softmax. Have it return logits or log-probabilities."
            )

    def require_trained_by(self, loss: str) -> None:
        if (activation := self.definition.activation) and loss not in _LOSSES[activation]:
            raise Unsupported(
                f"The {self.name!r} distance compares scores of classes, which the {loss} loss "
                "does not train. Use 'euclidean'."
            )

    def hessian_root(self, outputs: Tensor, chunk: int = 32) -> Iterator[Tensor]:
        """Vectors vₖ with Σₖ vₖvₖᵀ = H, each example's Hessian of ρ in z₁ at z₁ = z₀ = `outputs`.

        Each chunk has shape (at most `chunk`, *outputs.shape).
        """
        positions = torch.arange(outputs[0].numel(), device=outputs.device)
        for ks in positions.split(chunk):
            basis = (ks[:, None] == positions).to(wide(outputs.dtype))
            basis = basis.reshape(len(ks), 1, *outputs.shape[1:])
            yield self.root_times(outputs, basis.expand(len(ks), *outputs.shape))

    def hessian_probes(
        self, outputs: Tensor, count: int, generator: torch.Generator, chunk: int = 32
    ) -> Iterator[Tensor]:
        """`count` random vectors with E[Σ vvᵀ] = H, in chunks like those of `hessian_root`.

        Each is Σₖ ±vₖ/√count, with new signs for every example (Hutchinson's estimator).
        """
        for start in range(0, count, chunk):
            shape = (min(chunk, count - start), *outputs.shape)
            bits = torch.randint(2, shape, generator=generator, device=outputs.device)
            signs = (2 * bits - 1).to(wide(outputs.dtype)) / math.sqrt(count)
            yield self.root_times(outputs, signs)

    def root_times(self, outputs: Tensor, vectors: Tensor) -> Tensor:
        """Rv for vectors of shape (count, *outputs.shape), where RRᵀ = H."""
        z0 = self._arranged(widened(outputs))
        product = self.definition.hessian_root(z0, vectors.reshape(len(vectors), *z0.shape))
        return self._tempered(product).reshape(vectors.shape).to(outputs.dtype)

    def hessian_times(self, outputs: Tensor, vector: Tensor) -> Tensor:
        """Hv for a vector of the outputs' shape."""
        if self.provides("_hessian_times") and self.temperature == 1:
            return self.definition._hessian_times(outputs, vector)
        root = partial(self.root_times, outputs)
        return root(torch.func.vjp(root, vector[None])[1](vector[None])[0])[0]

    def add_hessians(self, total: Tensor, outputs: Tensor) -> None:
        """Add the Hessian at every position to `total`, if it `provides` that shortcut."""
        rows = self._tempered(outputs.flatten(0, -2))
        self.definition._add_hessians(total, rows, self.temperature**2)

    def label_shape(self, outputs: Tensor) -> torch.Size:
        return outputs.shape[:-1] if self.definition.activation == "softmax" else outputs.shape

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each example's loss, in float64: the one that has this distance as its divergence."""
        z = self._arranged(double(outputs))
        labels = labels.to(z.device).reshape(self.label_shape(z))
        if (
            self.definition.activation == "softmax"
        ):  # A negative class marks a position without one.
            terms = self.definition.loss(z, labels.clamp_min(0)).reshape(labels.shape)
            terms = terms.where(labels >= 0, 0)
        else:
            terms = self.definition.loss(z, labels)
        return terms.reshape(len(z), -1).sum(1)
