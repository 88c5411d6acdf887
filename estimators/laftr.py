"""LAFTR: the linearized activation function trick (equations 6 to 9, Appendix D)."""

from dataclasses import dataclass

from torch import nn

from fsdbench.estimators.coreset import Coreset
from fsdbench.estimators.examples import unpack
from fsdbench.estimators.gating import record_gates
from fsdbench.estimators.interface import Cache, Context, State
from fsdbench.estimators.networks import forward
from fsdbench.estimators.operations import require_gateable
from fsdbench.estimators.passes import fits_at_once, row_size
from fsdbench.estimators.registry import register
from fsdbench.estimators.sampled import Probe


@register("laftr")
@dataclass(frozen=True)
class Laftr(Coreset):
    """Activations linearized around the anchor's, on stored examples."""

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        inputs = unpack(state)
        require_gateable(anchor, inputs[:3], relu_only=False)
        if fits_at_once(len(inputs), row_size(anchor, inputs, context)):
            return {"all": Probe(inputs, *record_gates(anchor, inputs))}
        return {"all": Probe(inputs, forward(anchor, inputs), gates_from=anchor)}
