"""Taking out of real-valued data whatever its statistics would give away.

A covariance is dominated by a row that lies far out or is often repeated. And where just one
example has a pixel on, that pixel's row of the covariance is the example.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.distinct import (
    MIN_EXAMPLES,
    FirstCopies,
    by_example,
    fingerprints,
    require_enough,
    to_merge,
)
from fsdbench.estimators.basics.errors import FarOffWarning, Unsupported, warn
from fsdbench.estimators.basics.precision import double, like, widened
from fsdbench.estimators.core.interface import Context
from fsdbench.estimators.inputs.batches import Batch, Batches
from fsdbench.estimators.statistics.reliability import MAX_FACTOR, Reference

_PIECE_VALUES = 2**21
_NOTICEABLE = 1.1


def screened(
    data: Batches,
    anchor: nn.Module,
    context: Context,
    *,
    by_class: bool = False,
    max_factor: float | None = MAX_FACTOR,
) -> Batches:
    """The data without anything that fewer than ten different examples decide.

    Far-out values are clipped, far-out rows are left out, and an example that is often repeated
    counts fewer times. Ordinary data stays as it is. It takes two passes.

    Args:
        data: What `summarize` was given. The inputs must be real numbers.
        anchor: Also from `summarize`. Small changes of it show how much of the FSD is lost.
        context: Also from `summarize`. Its random numbers are not used up.
        by_class: Whether this must hold within each class. Small classes are then merged, and the
            labels are numbered anew.
        max_factor: Data is refused if screening changes its true FSD by more. None: it never is.
    """
    result = Screened(data, by_class)
    if max_factor is None or not result.has_changed:
        return result
    whole = Reference.of(anchor, data, context)
    found = whole.compare_with(Reference.of(anchor, result, context, whole.models))
    if found is None or found.min_factor <= min(max_factor, _NOTICEABLE):
        return result
    fact = (
        f"A few unusual examples are left out, since statistics would give them away. That changes "
        f"the true FSD by a factor of {found.factor:.2f}, under small changes of the anchor."
    )
    if found.min_factor > max_factor:
        raise Unsupported(
            f"{fact} This is beyond max_factor={max_factor:g}. Use balanced, which stores such "
            "examples, or accept the error with max_factor=None."
        )
    warn(f"{fact} balanced has no such error, and stores examples.", FarOffWarning)
    return result


class Screened(Batches):
    """`screened` without its check, for an estimator that measures its whole error."""

    def __init__(self, data: Batches, by_class: bool = False) -> None:
        vars(self).update(vars(data))
        self._data = data
        self._groups = _Groups(data) if by_class else None
        self._filters = self._fit()
        while self._groups and self._groups.merge({g: f.kept for g, f in self._filters.items()}):
            self._filters = self._fit()
        filters = self._filters.values()
        require_enough(min(one.kept for one in filters))
        if sum(one.lost_rows for one in filters) > data.count() / 2:
            raise Unsupported(
                f"Most of what tells these examples apart is shared by fewer than {MIN_EXAMPLES} "
                "of them, so statistics would give them away. Use balanced, which stores examples."
            )
        self._count = sum(one.rows for one in filters)
        self.has_changed = any(one.lost_rows for one in filters)

    def __iter__(self) -> Iterator[Batch]:
        """A loader may give other rows in each pass, so `count` is that of the last."""
        copies, count = Counter[int](), 0
        for inputs, labels in self._data:
            groups = None if self._groups is None else self._groups.of(labels)
            rows = inputs.reshape(len(inputs), -1)
            kept = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
            for group, members in _members(groups, rows):
                if group in self._filters:
                    rows[members], kept[members] = self._filters[group](rows[members], copies)
            inputs, labels = rows.reshape(inputs.shape), labels if groups is None else groups
            if not kept.all():
                inputs, labels = inputs[kept], None if labels is None else labels[kept]
            if len(inputs):
                count += len(inputs)
                yield inputs, labels
        self._count = count

    def sample(self) -> Tensor:
        return next(iter(self))[0][:3].clone()

    def _fit(self) -> dict[int, "_Filter"]:
        columns: dict[int, _Columns] = defaultdict(_Columns)
        for group, rows in self._pieces():
            columns[group].read(rows)
        filters = {group: columns.pop(group).finish() for group in sorted(columns)}
        measured = defaultdict(list)
        for group, rows in self._pieces():
            if group in filters:
                measured[group].append(filters[group].measure(rows))
        for group, parts in measured.items():
            filters[group].settle(*(torch.cat(column) for column in zip(*parts, strict=True)))
        return filters

    def _pieces(self) -> Iterator[tuple[int, Tensor]]:
        for inputs, labels in self._data:
            groups = None if self._groups is None else self._groups.of(labels)
            rows = inputs.reshape(len(inputs), -1)
            yield from ((group, rows[members]) for group, members in _members(groups, rows))


def allowed_copies(squares: Tensor, counts: Tensor, dimensions: int) -> tuple[Tensor, float]:
    """How often each of some different examples may count, and the square beyond which it is never.

    An example weighs on a covariance by its copies times its squared distance from the centre. It
    may stand out from the others by what chance explains, or by as much as stays hidden in their
    noise: see Baik, Ben Arous and Péché, "Phase Transition of the Largest Eigenvalue for Nonnull
    Complex Sample Covariance Matrices".
    """
    count = len(squares)
    ordered, depth = (squares * counts).sqrt().sort().values, _depth(count)
    near, far = float(ordered[depth - 1]), float(ordered[-depth])
    hidden = float(ordered.clamp_max(far).square().mean()) * math.sqrt(count / dimensions)
    limit = max((far + _slack(count) * (far - near)) ** 2, (1.25 * far) ** 2, hidden)
    return counts.where(squares * counts <= limit, (limit / squares).floor().long()), limit


def value_range(batches: Iterable[Tensor], per_channel: bool) -> tuple[Tensor, Tensor]:
    """Of each input value, or each channel of images: the means of the ten extremes at each end."""
    first_copies, extremes = FirstCopies(), _Extremes()
    for inputs in batches:
        if len(rows := widened(inputs[first_copies(inputs)])):
            if per_channel:
                extremes.add(rows.amin((2, 3)), rows.amax((2, 3)))
            else:
                extremes.add(*[rows.reshape(len(rows), -1)] * 2)
            shape = (-1, 1, 1) if per_channel else inputs.shape[1:]
    # Measured from one of them, equal extremes keep their very value.
    low, high = (ten[0] + (ten - ten[0]).mean(0) for ten in (extremes.low, extremes.high))
    return low.reshape(shape), high.reshape(shape)


def _depth(count: int) -> int:
    """Which example, counted from the outside, is the first that is taken to be ordinary."""
    return max(1, min(MIN_EXAMPLES, count // 4))


def _slack(count: int) -> float:
    """How far beyond the ordinary examples one may lie, in widths of their range."""
    return 1.5 + 200 / count


class _Extremes:
    """Each column's ten least and ten greatest values, the most extreme first."""

    def __init__(self) -> None:
        self.low = self.high = torch.empty(0)

    def add(self, lows: Tensor, highs: Tensor) -> None:
        self.low, self.high = self._with(self.low, lows, False), self._with(self.high, highs, True)

    @staticmethod
    def _with(held: Tensor, rows: Tensor, largest: bool) -> Tensor:
        if len(held) < MIN_EXAMPLES:
            rows = torch.cat([held, rows]) if len(held) else rows
            return rows.topk(min(MIN_EXAMPLES, len(rows)), 0, largest).values
        changed = rows.amax(0) > held[-1] if largest else rows.amin(0) < held[-1]
        both = torch.cat([held[:, changed], rows[:, changed]])
        held[:, changed] = both.topk(MIN_EXAMPLES, 0, largest).values
        return held


def _members(groups: Tensor | None, rows: Tensor) -> Iterator[tuple[int, Tensor | slice]]:
    """Each group's rows, so few at a time that copies of them stay small."""
    step = max(1, _PIECE_VALUES // rows.shape[1])
    if groups is None:
        yield from ((0, slice(start, start + step)) for start in range(0, len(rows), step))
        return
    for group in groups[groups >= 0].unique().tolist():
        yield from ((group, piece) for piece in (groups == group).nonzero()[:, 0].split(step))


class _Groups:
    """The classes, of which small ones are merged."""

    def __init__(self, data: Batches) -> None:
        seen = {label for _, labels in data for label in _classes(labels).unique().tolist()}
        self._labels = torch.tensor(sorted(seen))
        self._groups = torch.arange(len(seen))

    def of(self, labels: Tensor | None) -> Tensor:
        """−1 for a class that the first pass did not have."""
        classes = _classes(labels)
        places = torch.searchsorted(self._labels[:-1], classes.cpu())
        return self._groups[places].where(self._labels[places] == classes.cpu(), -1).to(classes)

    def merge(self, sizes: dict[int, int]) -> bool:
        """Whether any were too small."""
        small, target = to_merge(sizes)
        for group in small:
            self._groups[self._groups == group] = target
        return bool(small)


def _classes(labels: Tensor | None) -> Tensor:
    need = "Class-wise statistics need one whole-number label per example"
    if labels is None:
        raise Unsupported(f"{need}, and the data has no labels. Pass (inputs, labels).")
    if labels[0].numel() != 1:
        raise Unsupported(f"{need}, not labels of shape {tuple(labels.shape[1:])}.")
    labels = labels.flatten()
    if labels.is_floating_point() and (odd := labels[labels.frac() != 0]).numel():
        raise Unsupported(f"{need}, but one label is {float(odd[0])}.")
    return labels.long()


class _Columns(_Extremes):
    """The first pass: each column's extremes and centre, over the different examples."""

    def __init__(self) -> None:
        super().__init__()
        self._first_copies, self._count = FirstCopies(), 0
        self._waiting: list[Tensor] = []
        self._total: Tensor | int = 0

    def read(self, rows: Tensor) -> None:
        self._waiting.append(widened(rows[self._first_copies(rows)]))
        if sum(map(len, self._waiting)) >= 4 * MIN_EXAMPLES:  # Enough to tell what is ordinary.
            self._take()

    def finish(self) -> "_Filter":
        self._take()
        low, high = self._ordinary()
        # A column that is the same in all but a few examples loses those.
        deep = max(1, min(MIN_EXAMPLES, self._count // 2)) - 1
        is_constant = self.low[deep] == self.high[deep]
        low, high = (ends.where(~is_constant, self.low[deep]) for ends in (low, high))
        centre = like(torch.as_tensor(self._total / self._count), low).clamp(low, high)
        return _Filter(low, high, _slack(self._count) * (high - low), centre)

    def _take(self) -> None:
        if sum(map(len, self._waiting)):
            rows, self._waiting = torch.cat(self._waiting), []
            self._count += len(rows)
            self.add(rows, rows)
            self._total += double(rows.clamp_(*self._ordinary()).sum(0))

    def _ordinary(self) -> tuple[Tensor, Tensor]:
        return self.low[_depth(self._count) - 1], self.high[_depth(self._count) - 1]


@dataclass
class _Filter:
    """For one group. The second pass, which `measure` and `settle` make, finds the far rows."""

    low: Tensor
    high: Tensor
    margin: Tensor
    """A value that lies further outside these two becomes the nearer of them."""
    centre: Tensor
    limit: float = math.inf
    """Of a row's squared distance from the centre, with each column in units of its range."""
    caps: dict[int, int] = field(default_factory=dict)
    """By fingerprint: how many copies of a repeated example count."""
    rows: int = 0
    kept: int = 0
    """Different examples."""
    lost_rows: float = 0
    """A row that has changed counts in proportion."""

    def __call__(self, rows: Tensor, copies: Counter[int]) -> tuple[Tensor, Tensor]:
        """The clipped rows, and which of them stay. `copies` counts the repeats of one pass."""
        clipped = self._clipped(rows)
        kept = self._squares(rows) <= self.limit
        if self.caps:
            for place, name in enumerate(fingerprints(rows).tolist()):
                if name in self.caps:
                    copies[name] += 1
                    kept[place] &= copies[name] <= self.caps[name]
        return clipped.to(rows.dtype), kept.to(rows.device)

    def measure(self, rows: Tensor) -> tuple[Tensor, ...]:
        clipped = self._clipped(rows)
        whole, change = (_squared_lengths(rows - other) for other in (self.centre, clipped))
        return fingerprints(rows), self._squares(rows), whole, change

    def settle(self, names: Tensor, squares: Tensor, whole: Tensor, change: Tensor) -> None:
        each, counts = by_example(names, squares)
        names, places = names.unique(return_inverse=True)
        dimensions = max(1, int((self.high > self.low).sum()))
        allowed, self.limit = allowed_copies(each, counts, dimensions)
        capped = (allowed > 0) & (allowed < counts)
        self.caps = dict(zip(names[capped].tolist(), allowed[capped].tolist(), strict=True))
        staying = (allowed / counts)[places]
        lost = 1 - staying * (1 - (change / whole).nan_to_num(0).clamp_max(1))
        self.rows, self.kept = int(allowed.sum()), int(allowed.count_nonzero())
        self.lost_rows = float(lost.sum())

    def _clipped(self, rows: Tensor) -> Tensor:
        rows = widened(rows)
        inside = rows.clamp(self.low, self.high)
        return rows.where((rows - inside).abs_() <= self.margin, inside)

    def _squares(self, rows: Tensor) -> Tensor:
        width = self.high - self.low
        bounded = widened(rows).clamp(self.low - self.margin, self.high + self.margin)
        return _squared_lengths(bounded.sub_(self.centre).div_(width.where(width > 0, 1)))


def _squared_lengths(rows: Tensor) -> Tensor:
    """In float64 on the CPU. Where the squares overflow, as large as they can be."""
    lengths: Tensor = rows.norm(dim=1).nan_to_num().cpu().double()
    return lengths.clamp_max(1e100).square()
