"""The proximal Bregman response function (PBRF) of equation 12, and self-influence from it:

    θ₋ = argmin D(θ, θ₀) + ½λ‖θ − θ₀‖² − ℓ(z; θ)/N,        score(z) = ℓ(z; θ₋) − ℓ(z; θ₀).

The minimum is sought by T steps of SGD from θ₀. D is the loss's Bregman divergence on the outputs:
`kl` for cross-entropy, say.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, is_interruption
from fsdbench.estimators.basics.precision import double
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.passes import measure_row_size
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import call_with, forward, placement

Proximity: TypeAlias = Callable[[nn.Module, int], Tensor]
"""D for a network, at the step of that number."""

# Parameters and activations of the problems that are solved at once. A CPU gains nothing from more.
_MAX_NUMBERS = {"cpu": 2**23, "cuda": 2**29}
_USUAL_ROWS = 128
# A loss that grows by this factor has run away. For a linear model, that is a leverage of 0.99.
_RUNAWAY = 1e4
# Of the weights' size: far above float32's rounding, and far below where gates switch.
_CHAIN_SCALE = 1e-3


class Influence(NamedTuple):
    scores: Tensor
    """One for each example, in float64 on the CPU. NaN where the solve diverged."""
    diverged: Tensor


class Copies:
    """Many copies of one network, each displaced by a step of its own, run side by side."""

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


@dataclass(frozen=True)
class Response:
    anchor: nn.Module
    """θ₀, in eval mode."""
    penalty: Proximity | None
    count: int
    """N, the size of the training set."""
    distance: str
    damping: float
    lr: float
    steps: int
    selection: Selection = field(default_factory=Selection)

    def solve(self, inputs: Tensor, labels: Tensor, together: int | None = None) -> Influence:
        """An optimization for each example. All see the same draws, so `together` changes none."""
        size = together or self._batch_size(inputs)
        parts = map(self._remove, inputs.split(size), labels.split(size))
        scores = torch.cat(list(parts)).cpu()
        return Influence(scores, scores.isnan())

    def first_order(self, inputs: Tensor, labels: Tensor, chains: int, seed: int) -> Influence:
        """The limit of `solve` for a small removed weight, for any number of examples at one cost.

        That limit is gᵀMg/N, with g the example's gradient, M = η Σₜ Aᵗ over T steps, and
        A = I − η(∇²D + λ). A chain v ← Av + √(2η) ξ has the covariance 2(I + A)⁻¹M after T/2 steps,
        and a last quarter step without noise takes that to M. So (gᵀv)²/N estimates the score, with
        a relative deviation of √(2/chains), and one forward pass gives gᵀv for all examples.
        """
        before = double(self._outputs(self.anchor, inputs)).requires_grad_()
        (slopes,) = torch.autograd.grad(self._losses(before, labels).sum(), before)
        weights = torch.cat([parameter.flatten() for parameter in self.anchor.parameters()])
        scale = _CHAIN_SCALE * (float(double(weights).square().mean().sqrt()) or 1)
        scale /= math.sqrt(self.lr * self.steps)
        total = slopes.new_zeros(len(inputs))
        for numbers in torch.arange(chains).split(self._batch_size(inputs)):
            copies = self._diffuse(numbers.tolist(), scale, seed)
            if copies is None:
                total += math.nan
                break
            rows = max(2, _USUAL_ROWS * 8 // len(numbers))
            with torch.no_grad():
                after = [
                    copies.evaluate(partial(self._as_tuple, piece))[0]
                    for piece in inputs.split(rows)
                ]
                changes = (double(torch.cat(after, 1)) - before) * slopes / scale
            total += changes.reshape(len(numbers), len(inputs), -1).sum(2).square().sum(0)
        scores = (total / (chains * self.count)).nan_to_num(math.nan, math.nan).cpu()
        return Influence(scores, scores.isnan())

    def losses(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Each example's ℓ(z; θ₀)."""
        return self._losses(self._outputs(self.anchor, inputs), labels)

    def _remove(self, inputs: Tensor, labels: Tensor) -> Tensor:
        copies = Copies(self.anchor, len(inputs))

        def terms(step: int, network: nn.Module, row: Tensor) -> tuple[Tensor, Tensor]:
            return self._penalty(step, network)[0], self._outputs(network, row[None])[0]

        paid = gained = torch.zeros((), dtype=torch.float64)
        for step in range(self.steps + 1):
            penalties, outputs = copies.evaluate(partial(terms, step), inputs)
            losses = self._losses(outputs, labels)
            penalties = penalties.to(losses.device)
            if step == 0:
                self._require_gradient(penalties)
                start = losses.detach()
                sizes = outputs.detach().reshape(len(inputs), -1).nan_to_num(0, 0, 0).square()
                rounding = 10 * torch.finfo(outputs.dtype).eps * (1 + double(sizes.sum(1)))
            rise = losses.detach() - start
            if step >= 3 * self.steps // 4:
                paid, gained = paid + penalties.detach(), gained + rise / self.count
            if step < self.steps:
                copies.descend(penalties - losses / self.count, self.lr, self.damping)
        # Near its end, a stable descent pays up to half of what it gains. Oscillation costs more.
        stable = paid <= 2 * gained + self.steps * rounding
        sound = rise.isfinite() & stable & (rise <= _RUNAWAY * (start + rounding))
        return rise.where(sound, math.nan)

    def _diffuse(self, numbers: list[int], scale: float, seed: int) -> Copies | None:
        """The chains of these numbers, at `scale` times v. None if any has diverged."""
        copies, device = Copies(self.anchor, len(numbers)), placement(self.anchor)[1]
        generators = [
            torch.Generator(device).manual_seed(derive_seed(seed, "chain", number))
            for number in numbers
        ]
        steps = math.ceil(self.steps / 2)
        lr = self.lr * self.steps / (2 * steps)
        noise = [torch.empty_like(step[0], dtype=torch.float32) for step in copies.steps]
        for step in range(1, steps + 1):
            for moved, buffer in zip(copies.steps, noise, strict=True):
                for row, generator in zip(moved, generators, strict=True):
                    row.add_(buffer.normal_(generator=generator), alpha=scale * math.sqrt(2 * lr))
            rate = lr if step < steps else lr / 4
            if self.penalty is None:
                for moved in copies.steps:
                    moved.mul_(1 - rate * self.damping)
                continue
            (penalties,) = copies.evaluate(partial(self._penalty, step))
            self._require_gradient(penalties)
            copies.descend(penalties, rate, self.damping)
        # With no penalty, the squared length would be `free`. A stable chain stays below that.
        length = sum(moved.reshape(len(numbers), -1).square().sum(1) for moved in copies.steps)
        parameters = sum(buffer.numel() for buffer in noise)
        free = scale**2 * 2 * lr * steps * (parameters + 10 * math.sqrt(parameters) + 30)
        return copies if torch.as_tensor(length <= 1.05 * free).all() else None

    def _penalty(self, step: int, network: nn.Module) -> tuple[Tensor]:
        if self.penalty is None:
            return (torch.zeros((), device=placement(network)[1]),)
        return (self.penalty(network, step),)

    def _require_gradient(self, penalties: Tensor) -> None:
        if self.penalty is not None and not penalties.requires_grad:
            raise FsdError("The estimate has no gradient, so it cannot serve as a penalty.")

    def _outputs(self, network: nn.Module, inputs: Tensor) -> Tensor:
        return forward(self.selection.view(network), inputs)

    def _as_tuple(self, inputs: Tensor, network: nn.Module) -> tuple[Tensor]:
        return (self._outputs(network, inputs),)

    def _losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return Distance(self.distance).losses(outputs, labels)

    def _batch_size(self, inputs: Tensor) -> int:
        """How many problems to solve at once."""
        numbers = 3 * sum(parameter.numel() for parameter in self.anchor.parameters())
        numbers += _USUAL_ROWS * measure_row_size(self.selection.view(self.anchor), inputs)
        return max(1, _MAX_NUMBERS.get(inputs.device.type, _MAX_NUMBERS["cpu"]) // numbers)
