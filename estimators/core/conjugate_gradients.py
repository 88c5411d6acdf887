"""The minimum of a convex quadratic that is known only by its gradient."""

from collections.abc import Callable, Iterator
from itertools import count

import torch
from torch import Tensor

_PROBES = 8
_NONLINEARITY = 1e-3


class Quadratic:
    """A function around `start`. If it is a quadratic, differences of its gradient give Hv.

    Args:
        gradient: From a point to the gradient there. Both are flat.
        start: A point.
    """

    def __init__(self, gradient: Callable[[Tensor], Tensor], start: Tensor) -> None:
        self._gradient, self._start, self._slope = gradient, start, gradient(start)
        self._reach = float(start.norm()) or 1.0
        self._generator = torch.Generator(start.device).manual_seed(0)

    def is_one(self) -> bool:
        """Whether the gradient is linear along a long random line."""
        signs = self._signs()
        near, far = self._product(signs), self._product(signs, -2)
        return bool((near - far).norm() <= _NONLINEARITY * near.norm() < torch.inf)

    def toward_minimum(self) -> Iterator[Tensor]:
        """The points of conjugate gradients, in one tensor, until only rounding is left.

        Each coordinate is scaled by the norm of its row of H, since curvatures span many orders of
        magnitude. A diagonal H then takes one step. What H does not see stays as it was.
        """
        scale = torch.zeros_like(self._start)
        for _ in range(_PROBES):
            scale = scale.hypot(self._product(self._signs()))
        scale /= _PROBES**0.5
        rounding = torch.finfo(scale.dtype).eps
        point, residual = self._start.clone(), -self._slope
        direction = torch.zeros_like(point)
        first = last = torch.inf
        for step in count():
            scaled = (residual / scale).where(scale > 0, 0)
            size = float((residual * scaled).sum())
            first = first if step else size
            if size <= (8 * rounding) ** 2 * first:
                return
            direction, last = scaled.add_(direction, alpha=size / last), size
            product = self._product(direction)
            curvature = float((direction * product).sum())
            # Rounding gives a flat direction a little curvature, of either sign.
            if not curvature > rounding * float((direction.square() * scale).sum()):
                return
            point.add_(direction, alpha=size / curvature)
            residual.sub_(product, alpha=size / curvature)
            yield point

    def _product(self, vector: Tensor, length: float = 1) -> Tensor:
        """Hv. The step is about as long as the point, so that rounding matters little."""
        factor = length * self._reach / float(vector.norm())
        return (self._gradient(self._start.add(vector, alpha=factor)) - self._slope) / factor

    def _signs(self) -> Tensor:
        return torch.empty_like(self._start).bernoulli_(generator=self._generator).mul_(2).sub_(1)
