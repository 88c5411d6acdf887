"""LAFTR: the linearized activation function trick (equations 6 to 9, Appendix D)."""

from dataclasses import dataclass

from torch import nn

from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import Cache, Context, State, register
from fsdbench.estimators.core.passes import fits_at_once, row_size
from fsdbench.estimators.core.sampled import Probe
from fsdbench.estimators.coreset import StoredExamples
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.examples import choose_coreset, pack, unpack
from fsdbench.estimators.tracing.gating import record_gates
from fsdbench.estimators.tracing.operations import require_gateable


@register("laftr")
@dataclass(frozen=True)
class Laftr(StoredExamples):
    """Activations linearized around the anchor's, on stored examples."""

    version = 1
    blind_to_activations = True

    size: Count = 200

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return pack(choose_coreset(data, self.size, context))

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        inputs = unpack(state)
        require_gateable(anchor, inputs[:3], relu_only=False)
        if fits_at_once(len(inputs), row_size(anchor, inputs, context)):
            return {"all": Probe(inputs, *record_gates(anchor, inputs))}
        return {"all": Probe(inputs, forward(anchor, inputs), gates_from=anchor)}
