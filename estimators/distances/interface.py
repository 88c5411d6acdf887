"""What a distance implements, and the distances by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, TypeVar

from torch import Tensor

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

    def _total(self, anchor_outputs: Tensor, outputs: Tensor) -> Tensor:
        """The sum of `pointwise`, in one reduction."""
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
