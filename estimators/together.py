"""Several summaries at once, as in continual learning (equation 2)."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor, nn

from fsdbench.estimators.archive import checksum
from fsdbench.estimators.errors import FsdError
from fsdbench.estimators.gating import Gate
from fsdbench.estimators.networks import evaluating, placement, tensors_of
from fsdbench.estimators.sampled import Probe, SampledEstimator
from fsdbench.estimators.summary import Summary


def estimate_together(summaries: Sequence[Summary], model: nn.Module) -> Tensor:
    """`summary(model)` for each summary, as a vector. Sampled ones share a forward pass."""
    if not summaries:
        raise FsdError("estimate_together needs at least one summary.")
    values: dict[int, Tensor] = {}
    groups: dict[Hashable, dict[int, Probe]] = defaultdict(dict)
    with evaluating(model, placement(summaries[0].anchor)[1]):
        for index, summary in enumerate(summaries):
            estimator = summary.estimator
            plain = type(estimator).estimate is SampledEstimator.estimate
            if isinstance(estimator, SampledEstimator) and plain:
                context = summary.context_for(model, None)
                probe = estimator.probe(summary.state, summary.anchor, context)
                summary.calls += 1
                groups[_form(probe)][index] = probe
            else:
                values[index] = summary(model)
        for group in groups.values():
            probes = list(group.values())
            outputs = _join(probes).run(model).split([len(probe.inputs) for probe in probes])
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


def _form(probe: Probe) -> Hashable:
    """Probes of one form can be joined."""
    gates = tuple((gate.slope.shape[1:], gate.offset is None) for gate in probe.gates or ())
    return probe.inputs.shape[1:], probe.inputs.dtype, gates


def _join(probes: list[Probe]) -> Probe:
    gates = []
    for layer in zip(*(probe.gates or () for probe in probes), strict=True):
        offsets = [gate.offset for gate in layer if gate.offset is not None]
        slope = torch.cat([gate.slope for gate in layer])
        gates.append(Gate(slope, torch.cat(offsets) if offsets else None))
    return Probe(
        torch.cat([probe.inputs for probe in probes]),
        torch.cat([probe.outputs for probe in probes]),
        None if probes[0].gates is None else tuple(gates),
    )
