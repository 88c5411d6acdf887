"""How far a summary can be trusted on the user's data."""

from collections.abc import Sequence

import torch
from torch import nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.reference import Reference, Reliability
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.inputs.batches import Batches, Data
from fsdbench.estimators.inputs.inspection import inspect_like
from fsdbench.estimators.inputs.selection import Key, Keys
from fsdbench.estimators.networks.modes import evaluating

_CALLS = 16


def reliability(
    summary: Summary,
    data: Data,
    *,
    models: Sequence[nn.Module] | None = None,
    rows: int | None = None,
    input_key: Keys | None = None,
    label_key: Key | None = None,
) -> Reliability:
    """Compare a summary's estimates with the true FSD. The summary's later calls are unaffected.

    Args:
        summary: Of any estimator.
        data: What it was fitted to, in any form that `fit` takes.
        models: The networks to compare with the anchor. None: five small changes of the anchor.
        rows: How many examples the truth is taken from. None: up to 8,192, fewer if they are large.
        input_key: As in `fit`.
        label_key: As in `fit`.
    """
    if not isinstance(summary, Summary):
        raise FsdError(f"reliability takes what fit returned, not a {type(summary).__name__}.")
    rows = checked("rows", Count | None, rows)
    anchor = summary.anchor
    context = summary.context_for(anchor, 0)
    for model in models or ():
        summary.context_for(model, 0)
    batches = Batches(data, context.dtype, context.device, input_key=input_key, label_key=label_key)
    with (
        torch.inference_mode(False),
        evaluating(anchor, context.device),
        private_randomness(0, context.device),
    ):
        layout = inspect_like(summary.selection, anchor, batches, summary.distance)
        found = Reference.of(
            anchor, layout.batches, context, models, rows, layout.selection
        ).compare(
            lambda model: [float(summary(model, draw=k)) / summary.scale for k in range(_CALLS)]
        )
    if found is None:
        raise FsdError("No model has a positive, finite true FSD on this data.")
    truths, estimates = ([v * summary.scale for v in vs] for vs in (found.truths, found.estimates))
    return Reliability(truths, estimates, found.errors)
