"""What a network does with each of its matrices, which decides how one without factors is taken."""

from collections import defaultdict

from torch import nn

from fsdbench.estimators.curvature.attention import attention_layers
from fsdbench.estimators.tracing.calls import Call, Trace, name_set
from fsdbench.estimators.tracing.operations import CONVOLUTIONS, NORMALIZATIONS

# How a table of tokens or positions comes into the activations.
_LOOKUPS = name_set("add cat concat embedding getitem iadd radd")
_ENTRYWISE = (
    _LOOKUPS | NORMALIZATIONS | name_set("imul mul rmul scaled_dot_product_attention sub where")
)
_LAYERS = CONVOLUTIONS | name_set("addmm embedding linear")


class Matrices:
    """The parameters with two long axes or more, by the calls in which they meet the data."""

    def __init__(self, anchor: nn.Module, traced: Trace) -> None:
        meetings = _meetings(anchor, traced)
        self.products = {
            name: multiplying[0].where
            for name, calls in meetings.items()
            if (multiplying := [call for call in calls if call.name not in _ENTRYWISE])
        }
        """Those that are more than a table, with a call that multiplies by each."""
        self.tied = {
            name
            for name, calls in meetings.items()
            if len(calls) > 1 and any(call.name in _LAYERS for call in calls)
        }
        """Those that serve a layer and something more."""
        has_table = any(call.name in _LOOKUPS for calls in meetings.values() for call in calls)
        self.takes_tokens = has_table or bool(attention_layers(anchor))
        """Whether there is an embedding, a table of positions or `nn.MultiheadAttention`."""


def _meetings(anchor: nn.Module, traced: Trace) -> dict[str, list[Call]]:
    """The calls that join the data with each matrix, or with what was computed from it alone."""
    sources = {id(p): {name} for name, p in anchor.named_parameters() if p.squeeze().ndim > 1}
    meetings = defaultdict(list)
    for call in traced.calls:
        names = {name for tensor in call.given for name in sources.get(id(tensor), ())}
        if call.live:
            for name in sorted(names):
                meetings[name].append(call)
        elif names:
            sources |= {id(tensor): names for tensor in call.changed}
    return meetings
