"""Nonlinear axes. Each says what it is, and has as many ticks as fit, from end to end."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, Locator, NullLocator
from numpy.typing import ArrayLike

from fsdbench.reports.render import text

# The rounder a ratio, the sooner it gets a tick.
_RATIOS = (2, 10, 1.1, 100, 1.01, 1.5, 5, 1.2, 1.05, 1e3, 3, 30, 1.02, 20, 50, 300, 1e4, 1e6)
# In points: a tick label's letter, its height, and the space between two labels.
_LETTER, _LINE, _GAP = 4.2, 7, 4


class _FittingTicks(Locator):
    """Takes the candidates in their order, and leaves out any whose label would touch another."""

    def __init__(self, axis: Axis, candidates: Sequence[float]) -> None:
        self._axis, self._candidates = axis, candidates

    def __call__(self) -> list[float]:
        axis, is_across = self._axis, self._axis is self._axis.axes.xaxis
        low, high = axis.get_view_interval()
        inside = [tick for tick in self._candidates if low <= tick <= high]
        start, stop, *places = axis.get_transform().transform(np.array([low, high, *inside]))
        pixels = axis.axes.bbox.width if is_across else axis.axes.bbox.height
        points = 72 * pixels / axis.axes.figure.dpi / (stop - start)
        taken: dict[float, tuple[float, float]] = {}
        for tick, place in zip(inside, places, strict=True):
            size = _LETTER * len(axis.get_major_formatter()(tick)) if is_across else _LINE
            if all(abs(place - at) * points >= (size + by) / 2 + _GAP for at, by in taken.values()):
                taken[tick] = place, size
        return sorted(taken)


def ratio_scale(axis: Axis, label: str, ratios: ArrayLike, linear_within: float) -> None:
    """Linear in log(ratio) up to `linear_within`, and compressed beyond. It always shows 1."""

    def stretched(values: ArrayLike) -> np.ndarray:
        return np.asarray(np.arcsinh(np.log(np.maximum(values, 1e-300)) / linear_within))

    def unstretched(places: ArrayLike) -> np.ndarray:
        return np.asarray(np.exp(np.clip(linear_within * np.sinh(places), -690, 690)))

    def round_above(ratio: float) -> float:
        larger = (tick for tick in (1, *_RATIOS) if tick >= ratio)
        return min(larger, default=10.0 ** math.ceil(math.log10(ratio)))

    shown = np.append(_positive(ratios), [1, 1.1])
    ends = [1 / round_above(1 / shown.min()), round_above(shown.max())]
    _set_scale(axis, "function", functions=(stretched, unstretched))
    margins = 0.02 * np.ptp(stretched(ends)) * np.array([-1, 1])
    ticks = [1, *ends, *(tick for ratio in _RATIOS for tick in (ratio, 1 / ratio))]
    limits = unstretched(stretched(ends) + margins)
    _finish(axis, label, limits, [tick for tick in ticks if ends[0] <= tick <= ends[1]], _ratio)


def log_scale(axis: Axis, label: str, values: ArrayLike, show: Callable[[float], str]) -> None:
    """Over a decade at least, since a narrower axis would make a trifle look like a lead."""
    shown = _positive(values)
    low, high = (shown.min(), shown.max()) if len(shown) else (1, 1)
    stretch = max(1, 10 * low / high) ** 0.5
    ticks = _round_numbers(low / stretch, high * stretch)
    _set_scale(axis, "log")
    _finish(axis, f"{label} (log scale)", (min(ticks) / 1.15, max(ticks) * 1.15), ticks, show)


def bytes_scale(axis: Axis, label: str, sizes: ArrayLike) -> None:
    """Logarithmic, with a place for an estimator that stores nothing but the anchor."""
    log_scale(axis, label, sizes, _bytes)
    if (np.asarray(sizes) == 0).any():
        low, high = axis.get_view_interval()
        _set_scale(axis, "symlog", linthresh=low, linscale=0.7)
        ticks = [0, *_round_numbers(low * 1.2, high / 1.2)]
        _finish(axis, f"{label} (log scale, and 0)", (-0.25 * low, high), ticks, _bytes)


def _round_numbers(low: float, high: float) -> list[float]:
    """The nearest that enclose the range, then the powers of ten, then those in between."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    digits = (1,) if high > 300 * low else (1, 3)
    ticks = [float(f"{digit}e{power}") for digit in digits for power in powers]
    ends = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return [*ends, *(tick for tick in ticks if ends[0] < tick < ends[1])]


def _positive(values: ArrayLike) -> np.ndarray:
    numbers = np.ravel(np.asarray(values, float))
    return np.extract(np.isfinite(numbers) & (numbers > 0), numbers)


def _set_scale(axis: Axis, name: str, **options: object) -> None:
    (Axes.set_xscale if axis is axis.axes.xaxis else Axes.set_yscale)(axis.axes, name, **options)


def _finish(
    axis: Axis, label: str, limits: ArrayLike, ticks: Sequence[float], show: Callable[[float], str]
) -> None:
    axis.axes.set(**{"xlim" if axis is axis.axes.xaxis else "ylim": limits})
    axis.set_label_text(label)
    axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
    axis.set(major_locator=_FittingTicks(axis, ticks), minor_locator=NullLocator())


def _ratio(value: float) -> str:
    return f"{value:g}" if value >= 1 else f"1/{1 / value:g}"


def _bytes(size: float) -> str:
    number, _, unit = text.nbytes(size).partition(" ")
    return f"{float(number):g} {unit}"
