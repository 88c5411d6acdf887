"""Many copies of one network, each displaced from it by a step of its own, run side by side."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.handling import call_with


class Copies:
    def __init__(self, network: nn.Module, count: int) -> None:
        self._holder = _Holder(frozen_copy(network))
        self._origins = {
            name: parameter.detach()
            for name, parameter in self._holder.named_parameters()
            if parameter.is_floating_point()
        }
        self._count, self._can_vmap = count, count > 1
        self.steps = [origin.new_zeros(count, *origin.shape) for origin in self._origins.values()]
        """Δθ, with the copies on the first axis. Kept apart from θ₀, which would round it."""

    def evaluate(
        self, function: Callable[..., tuple[Tensor, ...]], *batched: Tensor
    ) -> tuple[Tensor, ...]:
        """`function(copy, *its row of each tensor)` for every copy, stacked."""
        moved = zip(self._origins.items(), self.steps, strict=True)
        self._parameters = {
            name: (origin + step).requires_grad_() for (name, origin), step in moved
        }

        def one(parameters: dict[str, Tensor], *rows: Tensor) -> Any:
            return call_with(self._holder, parameters, function, *rows)

        if self._can_vmap:
            try:
                return tuple(torch.vmap(one, randomness="same")(self._parameters, *batched))
            except RuntimeError as error:
                if is_interruption(error):
                    raise
                # Recurrent layers, and branches on a tensor's values. The loop repeats real faults.
                self._can_vmap = False
        apart = {name: _unbind(stack) for name, stack in self._parameters.items()}
        results = [
            one({name: each[index] for name, each in apart.items()}, *(t[index] for t in batched))
            for index in range(self._count)
        ]
        return tuple(torch.stack(column) for column in zip(*results, strict=True))

    def descend(self, objective: Tensor, lr: float, damping: float) -> None:
        """A gradient step on the last evaluation's `objective`, plus ½ damping ‖Δθ‖²."""
        gradients = torch.autograd.grad(
            objective.sum(), list(self._parameters.values()), allow_unused=True
        )
        for step, gradient in zip(self.steps, gradients, strict=True):
            step.mul_(1 - lr * damping)
            if gradient is not None:
                step.sub_(gradient, alpha=lr)


def _unbind(stack: Tensor) -> tuple[Tensor, ...]:
    """The gradient of `unbind` is a copy, which a lone network can do without."""
    return (stack.squeeze(0),) if len(stack) == 1 else stack.unbind()


class _Holder(nn.Module):
    """Lets `call_with` swap the network's parameters while any function of it runs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., Any], *rows: Tensor) -> Any:
        return function(self.network, *rows)
