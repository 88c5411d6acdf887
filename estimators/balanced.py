"""Ours: a few stored examples, chosen and weighted so that they respond as all the data does.

A sample of the data runs through eight small changes of the anchor. An example's *response* to one
is its distance, over the mean distance. Examples that respond strongly are chosen more often, and
swaps then bring these weighted means near the sample's:

- each response, and the anchor's outputs;
- products of how the outputs move under different changes. These make up the response to any
  mixture of the changes, so the balance holds for far more than eight.

The state is that of a coreset, with `weights`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.basics.progress import report
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.heads import compact_outputs
from fsdbench.estimators.core.interface import Context, State, register
from fsdbench.estimators.core.passes import PASS_LIMIT, measure_row_size
from fsdbench.estimators.coreset import AugmentedExamples
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.changes import Changes, SmallChanges
from fsdbench.estimators.statistics.examples import pack
from fsdbench.estimators.statistics.sampling import balanced_sample, priority_sample

# Their sizes differ widely, since under `kl` other examples respond to a small one.
_CHANGES: Changes = (
    *(("step", size) for size in (0.01, 0.03, 0.2, 0.3, 0.7, 0.9)),
    ("noise", 0.01),
    ("shrink", 0.1),
)
# The sample has so many rows for each that is kept: the most, unless it would be above one of the
# limits on rows, on input values, and on the numbers that the anchor computes in a pass.
_LEAST_CHOICE, _MOST_CHOICE = 4, 32
_MAX_ROWS, _MAX_VALUES, _MAX_NUMBERS = 2**14, 2**25, 2**30
_EVEN_SHARE = 0.2
"""Of the chances. Far from the anchor, examples matter that hardly respond near it."""
# Outputs are projected on a few random directions, at a few positions.
_DIRECTIONS, _POSITIONS, _PRODUCTS = 16, 32, 512


@register("balanced")
@dataclass(frozen=True)
class Balanced(AugmentedExamples):
    """Both real networks on stored examples, chosen and weighted to stand for all the data."""

    version = 1
    fit_cost = 1

    size: Count = 200

    @torch.no_grad()
    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        first = data.sample()
        row_size = measure_row_size(anchor, first)
        limit = min(_MAX_ROWS, _MAX_VALUES // first[0].numel(), _MAX_NUMBERS // row_size)
        rows = min(_MOST_CHOICE * self.size, max(_LEAST_CHOICE * self.size, limit))
        sample = priority_sample(data, rows, context)
        inputs, weights = sample.inputs, sample.shares
        if len(inputs) > self.size:
            models = SmallChanges(
                anchor, sample.typical, context, _CHANGES, trial_rows=len(inputs) // 16
            )
            sizes, features = _features(models, inputs, weights, row_size, context)
            generator = torch.Generator().manual_seed(derive_seed(context.seed, "balance"))
            kept, weights = balanced_sample(features, weights, sizes, self.size, generator)
            inputs = inputs[kept.to(inputs.device)]
        return pack(inputs) | {"weights": (weights / weights.mean()).float()}


def _features(
    models: SmallChanges, inputs: Tensor, shares: Tensor, row_size: int, context: Context
) -> tuple[Tensor, Tensor]:
    """Each row's size and what is to be balanced, on the CPU."""
    kept, head = compact_outputs(models.anchor, inputs)
    step = max(2, PASS_LIMIT // row_size)
    responses, moves, levels = [], [], []
    for number, model in enumerate(models):
        report("changes", number, len(_CHANGES))
        parts, directions = [], None
        for rows, old in zip(inputs.split(step), kept.split(step), strict=True):
            old, new = map(_by_position, (old if head is None else head(old), forward(model, rows)))
            if directions is None:
                directions = context.normal(old.shape[-1], _DIRECTIONS).to(old)
            parts.append(_response(old, new, directions, context.distance))
            if number == 0:
                levels.append((old.nan_to_num(0, 0, 0).mean(1) @ directions).cpu().double())
        response, move = (torch.cat(column) for column in zip(*parts, strict=True))
        if 0 < (mean := float(shares @ response)) < math.inf:
            responses.append(response / mean)
            moves.append((move / math.sqrt(mean)).float())
    ones = torch.ones_like(shares)[:, None]
    if not responses:  # The network has no weights that could be changed.
        return ones[:, 0], ones
    each = torch.stack(responses, 1)
    sizes = ones[:, 0].lerp(each.mean(1), 1 - _EVEN_SHARE)
    level = torch.cat(levels) - shares @ torch.cat(levels)
    scatter = (shares @ (each - 1).square()).mean() / (shares @ level.square()).sum()
    level *= scatter.nan_to_num(0, 0, 0).sqrt()
    products = 2 * _products(torch.cat(moves, 2) / math.sqrt(len(moves)), context)
    return sizes, torch.cat([ones, each / math.sqrt(len(moves)), level, products], 1).float()


def _by_position(outputs: Tensor) -> Tensor:
    """(rows, positions, classes)."""
    return widened(outputs).reshape(len(outputs), -1, outputs.shape[-1] if outputs.ndim > 1 else 1)


def _response(
    old: Tensor, new: Tensor, directions: Tensor, distance: Distance
) -> tuple[Tensor, Tensor]:
    """Each row's distance; and at some positions, a vector whose square is the distance there."""
    values = distance.at_positions(old, new).nan_to_num(0, 0, 0).clamp_min(0)
    stride = -(-old.shape[1] // _POSITIONS)
    with torch.enable_grad():
        moved = new[:, ::stride].clone().requires_grad_()
        (gradient,) = torch.autograd.grad(distance(old[:, ::stride], moved), moved)
    move = gradient @ directions
    move *= (stride * values[:, ::stride, None]).sqrt() / move.norm(dim=2, keepdim=True)
    return values.sum(1).cpu().double(), move.nan_to_num(0, 0, 0).cpu()


def _products(moves: Tensor, context: Context) -> Tensor:
    """A random sketch of each row's Σ m mᵀ over its positions."""
    left, right = context.normal(2, moves.shape[-1], _PRODUCTS).cpu().float()
    pieces = moves.split(max(1, 2**12 // moves.shape[1]))
    return torch.cat([((m @ left) * (m @ right)).sum(1) for m in pieces]) / math.sqrt(_PRODUCTS)
