"""Nonlinear axes, read back from what is drawn."""

from itertools import pairwise

import pytest

from fsdbench.reports.render.scales import ratio_scale
from fsdbench.reports.render.theme import new_figure, themed


@pytest.mark.parametrize("inches", [2, 7])
@pytest.mark.parametrize("ratios", [[0.99, 1.03], [0.4, 16], [1 / 700, 1.4], [3e-9, 2e7]])
def test_ticks_enclose_the_ratios_and_stay_apart(ratios, inches):
    with themed():
        axes = new_figure(1, inches).subplots()
        ratio_scale(axes.xaxis, "Ratio", ratios, 0.08)
        axes.figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    ticks = axes.get_xticks()
    assert ticks[0] <= min(ratios) < max(ratios) <= ticks[-1]
    assert 1 in ticks
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))
