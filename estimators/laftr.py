"""LAFTR: the linearized activation function trick (equations 6 to 9, Appendix D)."""

from dataclasses import dataclass

from torch import nn

from fsdbench.estimators.core.catalog import register
from fsdbench.estimators.core.interface import Cache, Context, State
from fsdbench.estimators.core.passes import fits_at_once, row_size
from fsdbench.estimators.core.sampled import Probe
from fsdbench.estimators.coreset import Coreset
from fsdbench.estimators.networks.handling import forward
from fsdbench.estimators.statistics.examples import unpack
from fsdbench.estimators.tracing.gating import record_gates
from fsdbench.estimators.tracing.operations import require_gateable


@register("laftr")
@dataclass(frozen=True)
class Laftr(Coreset):
    """Activations linearized around the anchor's, on stored examples."""

    version = 1
    blind_to_activations = True

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        inputs = unpack(state)
        require_gateable(anchor, inputs[:3], relu_only=False)
        if fits_at_once(len(inputs), row_size(anchor, inputs, context)):
            return {"all": Probe(inputs, *record_gates(anchor, inputs))}
        return {"all": Probe(inputs, forward(anchor, inputs), gates_from=anchor)}
