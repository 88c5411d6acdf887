"""What kind of operation each torch function is, for estimators that must know.

A function that is not listed here is refused, never assumed to be linear.
"""

from torch import Tensor, nn

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.footprint import tensors_in
from fsdbench.estimators.tracing.calls import Call, batch_axes, name_set, trace

ACTIVATIONS = name_set(
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish prelu "
    "relu relu6 rrelu selu sigmoid silu softplus softshrink softsign tanh tanhshrink threshold"
)
"""Pointwise. Only `prelu` has a parameter."""

POINTWISE = name_set(
    "abs asinh atan clamp clamp_max clamp_min clip cos cosh div erf erfc exp expm1 idiv imul ipow "
    "itruediv log log1p max maximum min minimum mul pow rdiv reciprocal rmul rpow rsqrt rtruediv "
    "sin sinh special_erf special_expit special_ndtr sqrt square truediv"
)
"""Parts of activations that are written out, such as s·σ(s). They have other uses as well."""

DROPOUTS = name_set("alpha_dropout dropout dropout1d dropout2d dropout3d feature_alpha_dropout")
RESHAPES = name_set(
    "bfloat16 clone contiguous double flatten float half reshape reshape_as squeeze to type "
    "type_as unflatten unsqueeze view view_as"
)
"""These keep the values and their order."""

CONVOLUTIONS = name_set("conv1d conv2d conv3d")
NORMALIZATIONS = name_set("batch_norm group_norm instance_norm layer_norm rms_norm")

_LINEAR = RESHAPES | name_set(
    "T adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add avg_pool1d avg_pool2d "
    "avg_pool3d cat channel_shuffle chunk concat concatenate expand expand_as flip iadd "
    "interpolate isub mT masked_fill mean movedim narrow neg pad permute pixel_shuffle "
    "pixel_unshuffle radd repeat roll rsub select split stack sub sum swapaxes t transpose unbind "
    "unfold where"
)
_MATRIX_PRODUCTS = name_set("addmm baddbmm bmm einsum matmul mm")
_PRODUCTS = name_set("imul mul rmul")
_LINEAR_IN_EACH = (
    CONVOLUTIONS
    | _MATRIX_PRODUCTS
    | _PRODUCTS
    | name_set("conv_transpose1d conv_transpose2d conv_transpose3d linear")
)
_LINEAR_IN_FIRST = name_set("div gather getitem index_select itruediv truediv")

# These are not linear, and not pointwise. They act in each network separately (Algorithm 3).
_SEPARATE = NORMALIZATIONS | name_set(
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d amax local_response_norm "
    "log_softmax max_pool1d max_pool2d max_pool3d normalize softmax"
)
_ATTENTION = name_set("multi_head_attention_forward scaled_dot_product_attention")

# After these, a trace cannot tell what depends on the inputs.
_UNTRACEABLE = name_set("array numpy tolist")


def is_idle_dropout(call: Call) -> bool:
    training = call.argument(2, "training")
    return call.name in DROPOUTS and not (training or call.kwargs.get("train"))


def nonlinear_operands(call: Call) -> list[int]:
    """The arguments in which a `POINTWISE` call must be linearized, by position, keywords last.

    There are none where it is linear, is the same in both networks, or takes a weight.
    """
    if call.name not in POINTWISE or not isinstance(call.result, Tensor):
        return []
    live, learned = set(map(id, call.live)), set(map(id, call.learned))
    if not learned <= live or _is_linear(call, call.learned):
        return []
    if any(tensor.shape != call.result.shape for tensor in call.learned):
        return []
    return [
        i for i, value in enumerate((*call.args, *call.kwargs.values())) if id(value) in learned
    ]


def require_gateable(anchor: nn.Module, inputs: Tensor, relu_only: bool) -> None:
    """Refuse a network with a nonlinearity that gates would miss.

    Pooling and normalization act on each network separately. So does attention, unless `relu_only`.
    """
    traced = trace(anchor, inputs)
    needed = set(map(id, traced.leading_to_outputs()))
    for call, axis in zip(traced.calls, batch_axes(anchor, traced), strict=True):
        if call.name in ACTIVATIONS or (not relu_only and nonlinear_operands(call)):
            if not call.live:
                raise Unsupported(f"The network applies {call.where} to a weight, not to data.")
            if call.custom:
                raise Unsupported(
                    f"The network calls {call.where} within an autograd.Function, whose backward "
                    "pass would ignore the gate."
                )
            if relu_only and call.name != "relu":
                raise Unsupported(
                    f"Bernoulli gates stand for ReLUs only, but the network calls {call.where}. "
                    "laftr linearizes other activations."
                )
            if call.name in ACTIVATIONS and (axis is None or (relu_only and axis != 0)):
                raise Unsupported(
                    f"{call.where} gets shape {tuple(call.live[0].shape)} from "
                    f"{len(traced.inputs)} examples. "
                    f"Gates need the batch on {'the first' if relu_only else 'one'} axis."
                )
        elif call.live and id(call) in needed and not _needs_no_gate(call, relu_only):
            raise Unsupported(
                f"The network calls {call.where}, which is neither linear nor an activation "
                "that can be gated."
            )


def _needs_no_gate(call: Call, relu_only: bool) -> bool:
    # What the call must be linear in. On real examples, whatever no parameter has touched is the
    # same in both networks, as tokens and padding masks always are.
    operands = [tensor for tensor in call.live if tensor.is_floating_point()]
    if not relu_only:
        operands = [tensor for tensor in operands if any(tensor is t for t in call.learned)]
    if not operands and not call.learned:
        return call.name not in _UNTRACEABLE
    if call.name == "batch_norm":
        return not call.argument(5, "training")
    if call.name == "max":  # Along an axis, it is pooling.
        return isinstance(call.argument(1, "dim"), int)
    if call.name in _SEPARATE or _is_linear(call, operands):
        return True
    # As in squeeze-and-excitation. A product of equal shapes is part of an activation.
    scales = call.name in _PRODUCTS and len({tensor.shape for tensor in operands}) == 2
    return not relu_only and (call.name in _ATTENTION | _MATRIX_PRODUCTS or scales)


def _is_linear(call: Call, operands: list[Tensor]) -> bool:
    if call.name in _LINEAR_IN_EACH:
        return len(operands) <= 1
    if call.name in _LINEAR_IN_FIRST:
        rounds = call.kwargs.get("rounding_mode") is not None
        first = call.argument(0, "input")
        return not rounds and len(operands) <= 1 and all(tensor is first for tensor in operands)
    if call.name == "embedding":
        return call.argument(3, "max_norm") is None
    stays_real = all(tensor.is_floating_point() for tensor in tensors_in(call.result))
    return (call.name in _LINEAR and stays_real) or is_idle_dropout(call)
