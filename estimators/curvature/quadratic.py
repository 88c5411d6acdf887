"""Evaluating quadratic forms quickly, for one anchor or for several side by side."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Term


def quadratic_form(x: Tensor, right: Tensor, left: Tensor | None = None) -> Tensor:
    """⟨X, L X R⟩ for constant symmetric L and R, summed over leading axes. L defaults to I."""
    value: Tensor = _QuadraticForm.apply(x, right, left)[0]
    return value


def _sandwich(x: Tensor, right: Tensor, left: Tensor | None) -> Tensor:
    return x @ right if left is None else left @ (x @ right)


class _QuadraticForm(torch.autograd.Function):
    """The gradient is 2LXR, which the forward pass has at hand.

    LXR is returned as a second output, not stashed, so that higher derivatives are right too.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, right: Tensor, left: Tensor | None) -> tuple[Tensor, Tensor]:
        product = _sandwich(x, right, left)
        return (x * product).sum(), product

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[1], *inputs[1:])
        ctx.save_for_forward(output[1], *inputs[1:])

    @staticmethod
    def backward(ctx: Any, of_value: Tensor | None, of_product: Tensor | None) -> Any:
        product, right, left = ctx.saved_tensors
        gradient = None if of_value is None else 2 * of_value * product
        if of_product is not None:
            further = _sandwich(of_product, right, left)
            gradient = further if gradient is None else gradient + further
        return gradient, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        product, right, left = ctx.saved_tensors
        return 2 * (tangent * product).sum(), _sandwich(tangent, right, left)


def are_alike(terms: Sequence[Term]) -> bool:
    """Whether their states have the same shapes, and Δθ is all that can change."""
    forms = [{name: tensor.shape for name, tensor in term.state.items()} for term in terms]
    simple = (not (list(t.anchor.buffers()) or t.context.cache.get("detached")) for t in terms)
    return all(simple) and all(form == forms[0] for form in forms)


def stacked(tensors: Iterable[Tensor]) -> Tensor:
    return widened(torch.stack(list(tensors)))


def origins(terms: Sequence[Term]) -> dict[str, Tensor]:
    """Each parameter's θ₀, with the terms on a new first axis."""
    each = [dict(term.anchor.named_parameters()) for term in terms]
    return {name: stacked(anchor[name] for anchor in each) for name in each[0]}


def weights_of(terms: Sequence[Term], like: Tensor) -> Tensor:
    """Shaped to multiply a tensor that has the terms on its first axis."""
    return like.new_tensor([term.weight for term in terms]).reshape(-1, *[1] * (like.ndim - 1))
