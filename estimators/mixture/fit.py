"""Fitting the mixture to a stream. `__init__.py` describes the model and its state."""

import warnings
from dataclasses import dataclass

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES, by_example
from fsdbench.estimators.basics.precision import add_to, double, double_zeros, like
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.sizes import Sizes, dequantize, quantize
from fsdbench.estimators.mixture.subspace import Frame, piece_rows, principal_axes, with_fixed_signs
from fsdbench.estimators.statistics.sampling import Classes, rank_within
from fsdbench.estimators.statistics.screening import allowed_copies

_MAX_COORDINATES = 2**25
"""Components are fitted to a random share of the rows, if all would have more coordinates."""


@dataclass(frozen=True)
class _Projection:
    """The data in the basis, and what the basis misses."""

    coordinates: Tensor  # (rows, q)
    classes: Tensor  # (rows,)
    missed: Tensor  # (rows,): the squared length of the residual
    variance: Tensor  # (d,): the residual's


def fit_mixture(data: Batches, classes: Classes, sizes: Sizes, context: Context) -> State:
    frame = Frame.of(data, context)
    axes = principal_axes(data, frame, sizes.basis, context)
    while True:
        state = quantize("basis", axes)
        # All else is fitted to the rounded basis, so its rounding costs next to nothing.
        basis = dequantize(state, "basis", frame.origin.dtype)
        projected = _project(data, classes, frame, basis, context)
        shared = _is_shared(projected.coordinates, identities(projected.coordinates))
        if shared.all() or not axes.any():
            break
        axes = axes[shared] if shared.any() else torch.zeros_like(axes[:1])
    lengths = basis.norm(dim=1).clamp_min(torch.finfo(basis.dtype).tiny)
    points = projected.coordinates * lengths
    groups = cluster(points, projected.classes, sizes.components, derive_seed(context.seed, "k"))
    kept = torch.cat([group[_ordinary(points[group])] for group in _members(groups)]).sort().values
    groups = merge_small(points[kept], groups[kept])
    counts, members = groups.bincount(), [kept[group] for group in _members(groups)]
    rank = min(sizes.rank, len(basis))
    rows = torch.stack([_component(points[group], rank) for group in members]) / lengths
    missed = torch.stack([projected.missed[group].mean() for group in members])
    residual = quantize("residual", projected.variance.sqrt())
    return (
        state
        | quantize("components", rows)
        | {name: value.to(basis.device) for name, value in residual.items()}
        | {
            "origin": frame.origin,
            "exponent": frame.exponent,
            "share": (counts / len(groups)).float(),
            "roughness": (missed / projected.missed.mean()).nan_to_num(0).sqrt().float(),
        }
    )


def _project(
    data: Batches, classes: Classes, frame: Frame, basis: Tensor, context: Context
) -> _Projection:
    """Least-squares coordinates, sorted, so that the order of the rows changes no component."""
    solver = torch.linalg.pinv(double(basis @ basis.T), hermitian=True, rtol=1e-9)
    solver = like(solver, basis)
    chance = _MAX_COORDINATES / (len(basis) * data.count())
    squares, held = double_zeros(basis, basis.shape[1]), []
    for inputs, labels in data:
        rows = piece_rows(inputs)
        class_pieces = classes.index(inputs, labels).split(rows)
        for piece, indices in zip(inputs.split(rows), class_pieces, strict=True):
            x = frame.measure(piece)
            coordinates = x @ basis.T @ solver
            missed = x.addmm_(coordinates, basis, alpha=-1).square_()
            add_to(squares, missed.sum(0))
            kept = torch.rand(len(x), generator=context.generator, device=x.device) < chance
            held.append((coordinates[kept], indices[kept], missed.sum(1)[kept]))
    coordinates, indices, missed = (torch.cat(column) for column in zip(*held, strict=True))
    order = coordinates[:, 0].argsort(stable=True)
    return _Projection(coordinates[order], indices[order], missed[order], squares / data.count())


def _members(groups: Tensor) -> tuple[Tensor, ...]:
    return tuple(groups.argsort(stable=True).split(groups.bincount().tolist()))


def _is_shared(coordinates: Tensor, names: Tensor) -> Tensor:
    """For each direction, whether its variance is many examples'.

    It is not if one example has over half of it, or nine have nine tenths.
    """
    squares = coordinates.new_zeros(int(names.max()) + 1, coordinates.shape[1])
    squares.index_add_(0, names, coordinates.square())
    most, total = squares.topk(min(MIN_EXAMPLES - 1, len(squares)), 0).values, squares.sum(0)
    return (most[0] < total / 2) & (most.sum(0) < 0.9 * total)


def _ordinary(points: Tensor) -> Tensor:
    """Which members may shape a component. One from a class of its own may lie far out."""
    names = identities(points)
    squares = (points - points.median(0).values).square().sum(1).cpu().double()
    allowed = allowed_copies(*by_example(names.cpu(), squares), points.shape[1])[0]
    return rank_within(names) < allowed.to(names.device)[names]


def _component(points: Tensor, rank: int) -> Tensor:
    """(2 + rank, q): the mean, the standard deviations that the factors leave, and the factors.

    Factors beyond half the number of points stay zero: with more, they would span the points.
    So do those that a few points make up.
    """
    mean = points.mean(0)
    centred = double(points - mean) / len(points) ** 0.5
    used = min(rank, len(points) // 2)
    factors = centred.new_zeros(rank, centred.shape[1])
    if used and len(points) < centred.shape[1]:
        factors[:used] = torch.linalg.eigh(centred @ centred.T)[1][:, -used:].T.flip(0) @ centred
    elif used:
        variances, axes = torch.linalg.eigh(centred.T @ centred)
        factors[:used] = (axes * variances.clamp_min(0).sqrt())[:, -used:].T.flip(0)
    if used:
        coordinates = like(centred @ factors.T, points)
        factors[~_is_shared(coordinates, identities(points)).to(factors.device)] = 0
    left = (centred.square().sum(0) - factors.square().sum(0)).clamp_min(0).sqrt()
    return torch.cat([mean[None], like(torch.cat([left[None], with_fixed_signs(factors)]), mean)])


def cluster(points: Tensor, classes: Tensor, count: int, seed: int) -> Tensor:
    """Each point's group, of at most `count`: k-means within each class, in proportion to its size.

    Groups are numbered class by class. With fewer groups than classes, the classes are ignored.
    No group is so small that its statistics would describe an example.
    """
    classes = classes.unique(return_inverse=True)[1]
    if count <= int(classes.max()):
        classes = torch.zeros_like(classes)
    groups, start = torch.empty_like(classes), 0
    for index, quota in enumerate(_apportion(classes.bincount(), count)):
        members = classes == index
        groups[members] = start + _k_means(points[members], quota, seed)
        start += quota
    return merge_small(points, groups)


def identities(points: Tensor) -> Tensor:
    """A number for each point, the same for repeats of one example."""
    # Equal rows may round differently at different places in a batch.
    grid = 1e-4 * points.abs().max().clamp_min(torch.finfo(points.dtype).tiny)
    found: Tensor = (points[:, :32] / grid).round().unique(dim=0, return_inverse=True)[1]
    return found


def _apportion(sizes: Tensor, count: int) -> list[int]:
    """One group for each class, and the rest in proportion."""
    shares = sizes.cumsum(0).cpu().double() / int(sizes.sum())
    edges = (shares * (count - len(sizes))).round().long()
    quotas: list[int] = (1 + edges.diff(prepend=edges.new_zeros(1))).tolist()
    return quotas


def _k_means(points: Tensor, count: int, seed: int) -> Tensor:
    count = min(count, len(points) // MIN_EXAMPLES)
    if count < 2:
        return points.new_zeros(len(points), dtype=torch.int64)
    from sklearn.cluster import KMeans  # Slow to import, and loading a summary does not need it.

    # On several threads the sums come in any order, and a seed would not give one result.
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        means = KMeans(count, n_init=1, max_iter=30, random_state=seed % 2**32)
        return torch.from_numpy(means.fit_predict(points.cpu().numpy())).to(points.device).long()


def merge_small(points: Tensor, groups: Tensor) -> Tensor:
    """The smallest group joins the one with the nearest centre, until none is too small."""
    groups = groups.unique(return_inverse=True)[1]
    rows = groups.bincount().to(points.dtype)
    sums = points.new_zeros(len(rows), points.shape[1]).index_add_(0, groups, points)
    ids = identities(points)
    pairs = torch.stack([groups, ids], 1).unique(dim=0)
    sizes = pairs[:, 0].bincount().float()
    for _ in range(len(rows) - 1):
        small = int(sizes.argmin())
        if sizes[small] >= MIN_EXAMPLES:
            break
        sizes[small] = torch.inf
        distances = (sums / rows[:, None] - sums[small] / rows[small]).norm(dim=1)
        near = int(distances.masked_fill(sizes.isinf(), torch.inf).argmin())
        groups[groups == small] = near
        sums[near] += sums[small]
        rows[near] += rows[small]
        sizes[near] = len(ids[groups == near].unique())
    merged: Tensor = groups.unique(return_inverse=True)[1]
    return merged
