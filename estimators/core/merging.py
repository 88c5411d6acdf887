"""One network for several anchors: the mean of their weights, and from there the least sum.

With `weights` that is the plain average, with `ewc` Fisher merging, with `layerwise` RegMean, and
with an estimator that runs both networks it is distillation.
"""

from collections.abc import Sequence

import torch
from torch import nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.minimizing import minimize
from fsdbench.estimators.core.objective import weighted_terms
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.networks.checks import tensor_difference
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.displacement import unequal
from fsdbench.estimators.networks.running import tensors_of
from fsdbench.estimators.networks.settings import described, differences


def merge(
    *summaries: Summary,
    steps: int | None = None,
    lr: float | None = None,
    strengths: Sequence[float] | None = None,
    progress: bool = True,
) -> nn.Module:
    """A new module, in eval mode, that acts like each summary's anchor on that anchor's data.

    Parameters that the models have in common and frozen, such as the base under adapters, stay so.

    Args:
        *summaries: One for each model. Their anchors must have one architecture.
        steps: As for `minimize`.
        lr: As for `minimize`.
        strengths: Each summary's weight, in the sum and in the mean that it starts from.
        progress: Whether to show a bar on standard error, if it takes long.
    """
    model = mean_of_anchors(summaries, strengths)
    if any(parameter.requires_grad for parameter in model.parameters()):
        minimize(model, *summaries, steps=steps, lr=lr, strengths=strengths, progress=progress)
    for parameter in _never_frozen(model, summaries):
        parameter.requires_grad_()
    return model


@torch.inference_mode(False)
@torch.no_grad()
def mean_of_anchors(
    summaries: Sequence[Summary], strengths: Sequence[float] | None = None
) -> nn.Module:
    """A new module, in which the parameters that `merge` trains need gradients.

    Those are the ones in which the anchors differ, and all that were not frozen if buffers do.
    """
    terms = weighted_terms(summaries, strengths)
    mean = frozen_copy(summaries[0].anchor)
    for number, summary in enumerate(summaries, 1):
        summary.guard.require_shared_unchanged()
        if number > 1 and (cause := _obstacle(mean, summary)):
            raise FsdError(f"Models 1 and {number} cannot be merged: {cause}.")
    total = sum(strength for _, strength in terms)
    each = [(tensors_of(summary.anchor), strength / total) for summary, strength in terms]
    buffers_differ = False
    for name, tensor in tensors_of(mean).items():
        if tensor.is_floating_point() and any(unequal(tensor, one[name]) for one, _ in each):
            tensor.copy_(torch.stack([share * widened(one[name]) for one, share in each]).sum(0))
            tensor.requires_grad_(isinstance(tensor, nn.Parameter))
            buffers_differ |= not tensor.requires_grad
    if buffers_differ:
        for parameter in _never_frozen(mean, summaries):
            parameter.requires_grad_()
    return mean


def _never_frozen(model: nn.Module, summaries: Sequence[Summary]) -> list[nn.Parameter]:
    frozen = {name for summary in summaries for name in summary.frozen}
    return [
        p for name, p in model.named_parameters() if p.is_floating_point() and name not in frozen
    ]


def _obstacle(first: nn.Module, summary: Summary) -> str | None:
    """Why `first`, whatever its weights, cannot stand for this summary's anchor."""
    if cause := tensor_difference(first, summary.anchor, "shape", "dtype", "device"):
        return cause
    ours, theirs = tensors_of(first), tensors_of(summary.anchor)
    settings = differences(described(first), described(summary.anchor))
    if summary.guard.signature is None:
        return f"their settings differ ({settings})" if settings else None
    real = {name: tensor for name, tensor in theirs.items() if tensor.is_floating_point()}
    if summary.guard.gives_anchors_outputs(first, real):
        return None
    for name, tensor in ours.items():
        if tensor.ndim and not tensor.is_floating_point() and unequal(tensor, theirs[name]):
            return f"{name!r} holds whole numbers that differ, and those have no mean"
    cause = settings or "they differ in their code, a hook, packed weights or the like"
    return f"with the same weights they give different outputs ({cause})"
