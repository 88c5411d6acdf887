"""Several summaries at once, as in continual learning (equation 2)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.core.interface import Sum, Term
from fsdbench.estimators.core.passes import fits_at_once, row_size
from fsdbench.estimators.core.sampled import Probe, join_probes, joinable_groups, shares_passes
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.handling import tensors_of
from fsdbench.estimators.networks.modes import evaluating


def estimate_together(summaries: Sequence[Summary], model: nn.Module) -> Tensor:
    """`summary(model)` for each summary, as a vector. Sampled ones share a forward pass.

    Args:
        summaries: One or more, from `fit` or `load`.
        model: The network to compare with each of their anchors.
    """
    if not summaries:
        raise FsdError("estimate_together needs at least one summary.")
    values: dict[int, Tensor] = {}
    probes: dict[tuple[Selection, nn.Module], dict[int, Probe]] = defaultdict(dict)
    sizes: dict[int, int] = {}
    survey = summaries[0]._survey(model)
    with evaluating(survey.model, summaries[0]._context.device, survey.modules):
        for index, summary in enumerate(summaries):
            estimator = summary.estimator
            if not shares_passes(estimator):
                values[index] = summary(model)
                continue
            context = summary._context_for(survey := summary._survey(model, survey), None)
            anchor = summary.selection.view(summary.anchor)
            with summary._running_anchor():
                probe = estimator.probe(summary.state, anchor, context)
            sizes[index] = row_size(anchor, probe.inputs, context)
            summary.calls += 1
            probes[summary.selection, summary._inner(model)][index] = probe
        for group in chain.from_iterable(map(joinable_groups, probes.values())):
            first, members = next(iter(group)), list(group.values())
            survey = summaries[first]._survey(model, survey)
            view, size = summaries[first]._view(survey), sizes[first]
            rows = [len(probe.inputs) for probe in members]
            together = members[0].head is None and fits_at_once(sum(rows), size)
            outputs = iter(join_probes(members).run(view).split(rows) if together else ())
            for index, probe in group.items():
                summary = summaries[index]
                if together:
                    value = summary.distance(probe.outputs, next(outputs), probe.weights)
                else:
                    value = probe.distance(view, size, summary.distance)
                values[index] = summary._finished(value, model)
    return torch.stack([values[index] for index in range(len(summaries))])


def combined(summaries: Sequence[Summary], weights: Sequence[float]) -> Sum | None:
    """The estimator's `combine`, unless a subclass has since changed what it estimates."""
    estimator = summaries[0].estimator
    kinds = (vars(kind) for kind in type(estimator).__mro__)
    if "combine" not in next(kind for kind in kinds if {"combine", "estimate"} & kind.keys()):
        return None
    terms = [
        Term(
            summary.state,
            summary.anchor,
            summary.context_for(summary.anchor, 0),
            weight * summary.scale,
        )
        for summary, weight in zip(summaries, weights, strict=True)
    ]
    with torch.no_grad():
        return estimator.combine(terms)


def total_nbytes(summaries: Iterable[Summary]) -> int:
    """All that must be kept for these summaries. Equal anchors count once.

    Args:
        summaries: From `fit` or `load`.
    """
    anchors, states = {}, 0
    for summary in summaries:
        anchors[checksum(tensors_of(summary.anchor))] = summary.anchor_nbytes
        states += summary.nbytes - summary.anchor_nbytes
    return states + sum(anchors.values())
