"""Several summaries at once, as in continual learning (equation 2)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.core.passes import fits_at_once, row_size
from fsdbench.estimators.core.sampled import Probe, shares_passes
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.networks.handling import evaluating, placement, tensors_of
from fsdbench.estimators.tracing.gating import join_gates


def estimate_together(summaries: Sequence[Summary], model: nn.Module) -> Tensor:
    """`summary(model)` for each summary, as a vector. Sampled ones share a forward pass."""
    if not summaries:
        raise FsdError("estimate_together needs at least one summary.")
    values: dict[int, Tensor] = {}
    groups: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
    sizes: dict[int, int] = {}
    with evaluating(model, placement(summaries[0].anchor)[1]):
        for index, summary in enumerate(summaries):
            estimator = summary.estimator
            if shares_passes(estimator):
                context = summary.context_for(model, None)
                anchor = summary.selection.view(summary.anchor)
                probe = estimator.probe(summary.state, anchor, context)
                sizes[index] = row_size(anchor, probe.inputs, context)
                summary.calls += 1
                groups[summary.selection, form_of(probe)][index] = probe
            else:
                values[index] = summary(model)
        for group in groups.values():
            first, probes = next(iter(group)), list(group.values())
            view, size = summaries[first].selection.view(model), sizes[first]
            rows = [len(probe.inputs) for probe in probes]
            if fits_at_once(sum(rows), size):
                outputs = list(join_probes(probes).run(view).split(rows))
            else:
                outputs = [probe.run_in_passes(view, size) for probe in probes]
            for (index, probe), own in zip(group.items(), outputs, strict=True):
                values[index] = summaries[index].distance(probe.outputs, own)
    return torch.stack([values[index] for index in range(len(summaries))])


def total_nbytes(summaries: Iterable[Summary]) -> int:
    """All that must be kept for these summaries. Equal anchors count once."""
    anchors, states = {}, 0
    for summary in summaries:
        anchors[checksum(tensors_of(summary.anchor))] = summary.anchor_nbytes
        states += summary.nbytes - summary.anchor_nbytes
    return states + sum(anchors.values())


def form_of(probe: Probe) -> Hashable:
    """Probes of one form can be joined."""
    gates = tuple((g.slope.shape[1:], g.offset is None, g.axis, g.site) for g in probe.gates or ())
    return probe.inputs.shape[1:], probe.inputs.dtype, gates, probe.gates_from


def join_probes(probes: list[Probe]) -> Probe:
    return Probe(
        torch.cat([probe.inputs for probe in probes]),
        torch.cat([probe.outputs for probe in probes]),
        None if probes[0].gates is None else join_gates([probe.gates or () for probe in probes]),
        probes[0].gates_from,
    )
