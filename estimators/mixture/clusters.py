"""Splitting points into groups, none so small that its statistics would describe an example."""

import warnings

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from fsdbench.estimators.basics.distinct import MIN_EXAMPLES


def cluster(points: Tensor, classes: Tensor, count: int, seed: int) -> Tensor:
    """Each point's group, of at most `count`: k-means within each class, in proportion to its size.

    Groups are numbered class by class. With fewer groups than classes, the classes are ignored.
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
