"""Weighting made-up inputs, so that the anchor is as uncertain on them as on the data.

h is what `uncertainty` gives. In each bin of log h, a draw gets the weight exp(a + b log h) that
gives the bin the data's share and the data's mean h. The state:

    uncertainty/edges    (bins,)      where each begins. Any lower log h counts as the first edge
    uncertainty/lines    (bins, 2)    a and b, with log h measured from the bin's edge
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES, by_example, fingerprints
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.core.passes import measure_row_size
from fsdbench.estimators.core.sampled import Probe, choose_rows
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.sampling import chances_of, stratified
from fsdbench.estimators.statistics.uncertainty import hessian_varies, uncertainty

Uncertainties: TypeAlias = tuple[Tensor, Tensor]
"""h on each different example, and how often it occurs."""

MAX_BINS = 16
NBYTES = 3 * 4 * MAX_BINS

_OVERSAMPLING, _DOUBTFUL_SHARE = 3, 0.25
_TRIAL_NUMBERS, _LEAST_TRIALS, _MOST_TRIALS, _PIECE_VALUES = 2**25, 1024, 2**15, 2**22
_MIN_DRAWS, _MAX_SLOPE = 30, 2.0


@torch.no_grad()
def data_uncertainty(anchor: nn.Module, data: Batches, distance: Distance) -> Uncertainties | None:
    """Takes a pass of the anchor. None, without one, where the Hessian does not vary."""
    if not hessian_varies(forward(anchor, data.sample()), distance):
        return None
    parts = [(fingerprints(x), uncertainty(forward(anchor, x), distance)) for x, _ in data]
    values, copies = by_example(*(torch.cat(column) for column in zip(*parts, strict=True)))
    return values, copies.double()


def calibrate(wanted: Tensor, counts: Tensor, drawn: Tensor) -> State:
    """The state, from h on different examples, how much each of them counts, and h on draws.

    Bins are one unit wide, and are joined until each has ten examples and enough draws.
    """
    top = math.floor(float(wanted.topk(min(MIN_EXAMPLES, len(wanted))).values[-1].log()))
    floor, above, edges = top + 1 - MAX_BINS, math.inf, []
    wanted, drawn = (values.log().clamp_min(floor) for values in (wanted, drawn))

    def is_full(low: float, high: float) -> bool:
        examples, draws = (int(((low <= x) & (x < high)).sum()) for x in (wanted, drawn))
        return examples >= MIN_EXAMPLES and draws >= _MIN_DRAWS

    for edge in range(top, floor, -1):
        if is_full(edge, above) and is_full(floor, edge):
            edges.append(above := edge)
    edges = [floor, *reversed(edges)]
    lines = []
    for low, high in zip(edges, [*edges[1:], math.inf], strict=True):
        ours, theirs = ((low <= x) & (x < high) for x in (drawn, wanted))
        share = float(counts[theirs].sum() / counts.sum())
        mean = float(counts[theirs] @ (wanted[theirs] - low).exp() / counts[theirs].sum())
        slope = _slope(drawn[ours] - low, mean)
        total = (slope * (drawn[ours] - low)).logsumexp(0)
        lines.append([math.log(share * len(drawn)) - float(total), slope])
    state = {"uncertainty/edges": edges, "uncertainty/lines": lines}
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in state.items()}


def recalibrated(
    state: State, measure: Callable[[nn.Module], Tensor], old: nn.Module, new: nn.Module
) -> State:
    """For a new anchor. `measure` gives an anchor's h on fixed draws, which stand for the data."""
    if "uncertainty/lines" not in state:
        return state
    before, after = measure(old), measure(new)
    found = calibrate(after, calibrated_weights(state, before), after)
    return state | {name: tensor.to(state[name].device) for name, tensor in found.items()}


def weighted_probe(
    state: State, draw: Callable[[int], Probe], samples: int, context: Context, together: int = 1
) -> Probe:
    """What `draw` gives for this many rows, with weights if the state has them.

    Uneven weights would make a call noisy. So more rows are drawn than are needed, and each is kept
    with a chance that follows its weight, and in part its uncertainty too. So many neighbouring
    rows stay `together`.
    """
    if "uncertainty/lines" not in state:
        return draw(samples)
    groups = -(-samples // together)
    many = draw(_OVERSAMPLING * groups * together)
    doubts = _uncertainty_of(many, context)
    weights = calibrated_weights(state, doubts)
    sizes = favouring_doubt(weights, doubts, _DOUBTFUL_SHARE)
    chances = chances_of(sizes.view(-1, together).norm(dim=1), groups)
    weights /= _OVERSAMPLING * chances.repeat_interleave(together)
    weights = weights.to(wide(context.dtype)).to(context.device)
    firsts = together * stratified(chances, groups, context)
    rows = (firsts[:, None] + torch.arange(together, device=context.device)).flatten()
    if len(rows) > samples:
        rows = rows[choose_rows(len(rows), samples, context)]
    return replace(many, weights=weights, normalize=False).select(rows)


def drawn_uncertainty(
    draw: Callable[[int, Context], Probe], anchor: nn.Module, context: Context
) -> Tensor:
    """The anchor's h on many unweighted draws. One seed gives any anchor the same draws."""
    context = replace(context, stream="uncertainty")
    sample = draw(2, context).inputs
    total = max(_LEAST_TRIALS, affordable_draws(anchor, sample, _TRIAL_NUMBERS))
    rows = min(total, max(2, _PIECE_VALUES // sample[0].numel()))
    probes = (draw(rows, context) for _ in range(total // rows))
    return torch.cat([_uncertainty_of(probe, context) for probe in probes])


def affordable_draws(anchor: nn.Module, inputs: Tensor, numbers: int) -> int:
    """For how many inputs like these the anchor computes so many numbers, up to a limit."""
    return min(numbers // measure_row_size(anchor, inputs), _MOST_TRIALS)


def calibrated_weights(state: State, drawn: Tensor) -> Tensor:
    """From h on draws. They are 1 on average."""
    edges, lines = (state[f"uncertainty/{name}"].cpu().double() for name in ("edges", "lines"))
    logs = drawn.log().clamp_min(edges[0])
    bins = torch.searchsorted(edges, logs, right=True) - 1
    return (lines[bins, 0] + lines[bins, 1] * (logs - edges[bins])).exp()


def favouring_doubt(weights: Tensor, drawn: Tensor, share: float) -> Tensor:
    """Sizes to choose draws by. They follow the weights, and this share of them √h too.

    Near the anchor the uncertain draws matter most, and far from it all matter alike.
    """
    doubtful = weights * drawn.sqrt()
    return (weights / weights.sum()).lerp(doubtful / doubtful.sum(), share)


def _uncertainty_of(probe: Probe, context: Context) -> Tensor:
    outputs = probe.outputs if probe.head is None else probe.head(probe.outputs)
    return uncertainty(outputs, context.distance)


def _slope(logs: Tensor, mean: float) -> float:
    """The b with which exp(logs), weighted by exp(b logs), has this mean. By bisection."""
    low, high, values = -_MAX_SLOPE, _MAX_SLOPE, logs.exp()
    if not logs.diff().any():
        return 0.0
    for _ in range(20):
        middle = (low + high) / 2
        if (middle * logs).softmax(0) @ values < mean:
            low = middle
        else:
            high = middle
    return (low + high) / 2
