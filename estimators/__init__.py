"""Estimators of function space distance (FSD), behind one interface.

    summary = fit("bgln-d", anchor, data)
    loss = task_loss + strength * summary(model)

Names load on first use, so that importing `FsdError` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fsdbench.estimators.basics.errors import FarOffWarning, FsdError, NotFiniteWarning, Unsupported

if TYPE_CHECKING:
    from fsdbench.estimators.basics.plugins import load_plugin
    from fsdbench.estimators.core.catalog import available, create, register
    from fsdbench.estimators.core.drift import Drift
    from fsdbench.estimators.core.fitting import fit
    from fsdbench.estimators.core.interface import Context, Estimator, State
    from fsdbench.estimators.core.loading import load
    from fsdbench.estimators.core.penalty import Penalty
    from fsdbench.estimators.core.reference import Reliability
    from fsdbench.estimators.core.reliability import reliability
    from fsdbench.estimators.core.sampled import Probe, SampledEstimator
    from fsdbench.estimators.core.summary import Summary
    from fsdbench.estimators.core.together import estimate_together, total_nbytes
    from fsdbench.estimators.core.truth import drift, true_fsd
    from fsdbench.estimators.distances import OutputDistance, register_distance
    from fsdbench.estimators.influence.response import Influence
    from fsdbench.estimators.influence.scores import self_influence
    from fsdbench.estimators.inputs.batches import Batches
    from fsdbench.estimators.statistics.screening import screened
else:
    _HOMES = {
        "Batches": "inputs.batches",
        "Context": "core.interface",
        "Drift": "core.drift",
        "Penalty": "core.penalty",
        "drift": "core.truth",
        "Estimator": "core.interface",
        "Influence": "influence.response",
        "OutputDistance": "distances",
        "Probe": "core.sampled",
        "Reliability": "core.reference",
        "SampledEstimator": "core.sampled",
        "State": "core.interface",
        "Summary": "core.summary",
        "available": "core.catalog",
        "create": "core.catalog",
        "estimate_together": "core.together",
        "fit": "core.fitting",
        "load": "core.loading",
        "load_plugin": "basics.plugins",
        "register": "core.catalog",
        "register_distance": "distances",
        "reliability": "core.reliability",
        "screened": "statistics.screening",
        "self_influence": "influence.scores",
        "total_nbytes": "core.together",
        "true_fsd": "core.truth",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Batches",
    "Context",
    "Drift",
    "Estimator",
    "FarOffWarning",
    "FsdError",
    "Influence",
    "NotFiniteWarning",
    "OutputDistance",
    "Penalty",
    "Probe",
    "Reliability",
    "SampledEstimator",
    "State",
    "Summary",
    "Unsupported",
    "available",
    "create",
    "drift",
    "estimate_together",
    "fit",
    "load",
    "load_plugin",
    "register",
    "register_distance",
    "reliability",
    "screened",
    "self_influence",
    "total_nbytes",
    "true_fsd",
]
