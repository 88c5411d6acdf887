"""Estimators of function space distance (FSD), behind one interface.

    summary = fit("bgln-d", anchor, data)
    loss = task_loss + strength * summary(model)

Names load on first use, so that importing `FsdError` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fsdbench.estimators.errors import FsdError, Unsupported

if TYPE_CHECKING:
    from fsdbench.estimators.batches import Batches
    from fsdbench.estimators.discovery import available, create, load_plugin
    from fsdbench.estimators.fitting import fit
    from fsdbench.estimators.influence import self_influence
    from fsdbench.estimators.interface import Context, Estimator, State
    from fsdbench.estimators.registry import register
    from fsdbench.estimators.response import Influence
    from fsdbench.estimators.sampled import Probe, SampledEstimator
    from fsdbench.estimators.summary import Summary, load
    from fsdbench.estimators.together import estimate_together, total_nbytes
    from fsdbench.estimators.truth import true_fsd
else:
    _HOMES = {
        "Batches": "batches",
        "Context": "interface",
        "Estimator": "interface",
        "Influence": "response",
        "Probe": "sampled",
        "SampledEstimator": "sampled",
        "State": "interface",
        "Summary": "summary",
        "available": "discovery",
        "create": "discovery",
        "estimate_together": "together",
        "fit": "fitting",
        "load": "summary",
        "load_plugin": "discovery",
        "register": "registry",
        "self_influence": "influence",
        "total_nbytes": "together",
        "true_fsd": "truth",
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
    "Estimator",
    "FsdError",
    "Influence",
    "Probe",
    "SampledEstimator",
    "State",
    "Summary",
    "Unsupported",
    "available",
    "create",
    "estimate_together",
    "fit",
    "load",
    "load_plugin",
    "register",
    "self_influence",
    "total_nbytes",
    "true_fsd",
]
