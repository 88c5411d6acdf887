"""Several anchors side by side, for sums of estimates that take a few batched products."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Term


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
