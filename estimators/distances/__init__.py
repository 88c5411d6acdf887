"""Distances ρ between two networks' outputs (equation 1). Any module here may register one."""

from fsdbench.estimators.distances.interface import (
    DISTANCES,
    Distance,
    OutputDistance,
    register_distance,
)

__all__ = ["DISTANCES", "Distance", "OutputDistance", "register_distance"]
