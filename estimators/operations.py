"""What kind of operation each torch function is, for estimators that must know.

A function that is not listed here is refused, never assumed to be linear.
"""

from torch import Tensor, nn

from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.footprint import tensors_in
from fsdbench.estimators.tracing import Call, name_set, trace

ACTIVATIONS = name_set(
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu "
    "sigmoid silu softplus softsign tanh"
)
"""Pointwise, with no parameters."""

DROPOUTS = name_set("alpha_dropout dropout dropout1d dropout2d dropout3d")
RESHAPES = name_set(
    "clone contiguous double flatten float reshape squeeze to type_as unflatten unsqueeze view"
)
"""These keep the values and their order."""

_LINEAR = RESHAPES | name_set(
    "T adaptive_avg_pool1d adaptive_avg_pool2d add avg_pool1d avg_pool2d cat chunk concat expand "
    "iadd isub mT mean neg pad permute radd rsub split stack sub sum t transpose"
)
_LINEAR_IN_EACH = name_set("addmm conv1d conv2d conv3d einsum imul linear matmul mm mul rmul")
_LINEAR_IN_FIRST = name_set("div getitem itruediv truediv")
_POOLING = name_set("adaptive_max_pool1d adaptive_max_pool2d max_pool1d max_pool2d")
_NORMALIZING = name_set("group_norm layer_norm log_softmax softmax")


def is_idle_dropout(call: Call) -> bool:
    training = call.argument(2, "training")
    return call.name in DROPOUTS and not (training or call.kwargs.get("train"))


def require_gateable(anchor: nn.Module, inputs: Tensor, relu_only: bool) -> None:
    """Refuse a network with a nonlinearity that gates would miss.

    Pooling acts on each network separately. So do normalizations, unless `relu_only`.
    """
    for call in trace(anchor, inputs).calls:
        if call.name in ACTIVATIONS:
            if not call.live:
                raise Unsupported(f"The network applies {call.where} to a weight, not to data.")
            if relu_only and call.name != "relu":
                raise Unsupported(
                    f"Bernoulli gates stand for ReLUs only, but the network calls {call.where}. "
                    "laftr linearizes other activations."
                )
        elif call.live and not (
            _is_linear(call)
            or call.name in _POOLING
            or (call.name in _NORMALIZING and not relu_only)
        ):
            raise Unsupported(
                f"The network calls {call.where}, which is neither linear nor an activation "
                "that can be gated."
            )


def _is_linear(call: Call) -> bool:
    if call.name in _LINEAR_IN_EACH:
        return len(call.live) == 1
    if call.name in _LINEAR_IN_FIRST:
        rounds = call.kwargs.get("rounding_mode") is not None
        return len(call.live) == 1 and call.live[0] is call.argument(0, "input") and not rounds
    if call.name == "batch_norm":
        return not call.argument(5, "training")
    stays_real = all(tensor.is_floating_point() for tensor in tensors_in(call.result))
    return (call.name in _LINEAR and stays_real) or is_idle_dropout(call)
