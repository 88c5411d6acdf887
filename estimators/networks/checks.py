"""What must hold of two networks for the FSD between them to have a meaning."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.precision import double
from fsdbench.estimators.networks.running import checked_forward, forward, tensors_of

# Below this, an output may be a masked logit. Masks of −10⁴ are common.
MASKED = -9e3
_MAX_COMPARED = 2**18


@torch.no_grad()
def require_deterministic(
    network: nn.Module, inputs: Tensor, role: str, rebuilt: nn.Module | None = None
) -> None:
    """In eval mode, an example's outputs must follow from that example and the weights alone.

    `rebuilt` is a second build with the same `state_dict()`, from a caller that can make one. Such
    a caller also chooses the batch sizes, so a smaller batch is tried too.
    """
    for name, module in network.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise Unsupported(
                f"The {role}'s layer {name!r} has no running statistics, so even in eval mode an "
                "example's outputs depend on the rest of its batch."
            )
    outputs = thinned(checked_forward(network, inputs, role))
    rounding = torch.finfo(outputs.dtype).eps if outputs.is_floating_point() else 0
    share, count = max(1e-3, 4 * rounding), len(inputs)
    if differ(outputs, thinned(forward(network, inputs)), share):
        raise Unsupported(
            f"The {role} is random in eval mode: it gives other outputs each time. Does it draw "
            "noise, or call dropout without training=self.training?"
        )
    batches = [(row, inputs[[row] * count]) for row in {0, count - 1}]
    if rebuilt is not None:
        batches.append((0, inputs[: count // 2 + 1]))
    others = ((row, thinned(forward(network, batch))) for row, batch in batches)
    if any(differ(outputs[row], found[row], share) for row, found in others):
        raise Unsupported(
            f"The {role}'s outputs for one example depend on the rest of its batch. Does a "
            "layer take the first axis for time (batch_first=False), or reduce over it?"
        )
    # The same kernels run, so only their order of adding may differ, on a GPU.
    if rebuilt is not None and differ(
        outputs, thinned(forward(rebuilt, inputs)), min(share, 100 * rounding)
    ):
        raise Unsupported(
            f"Two builds of the {role} give different outputs with the same weights. It draws a "
            "little noise, or holds random tensors or layers that state_dict() lacks. Register "
            "those as buffers or modules."
        )


def thinned(outputs: Tensor) -> Tensor:
    """Every few classes, where a large vocabulary would make a mere check the peak of memory."""
    step = math.prod(outputs.shape[1:]) // _MAX_COMPARED + 1
    return outputs if step == 1 else outputs[..., ::step].clone()


def differ(first: Tensor, second: Tensor, share: float) -> bool:
    """By more than a share of their size. Masked logits would dwarf it, and do not count."""
    first, second = (double(values).nan_to_num(0, 0, 0) for values in (first, second))
    counted = (first > MASKED) | ((first - second).abs() > share * first.abs())
    return bool((first - second)[counted].norm() > share * first[counted].norm())


def require_same_shapes(anchor: Mapping[str, Tensor], model: Mapping[str, Tensor]) -> None:
    """Name the first tensor that the two networks do not have in common."""
    for name, expected in anchor.items():
        if name not in model:
            raise Unsupported(f"The model lacks the anchor's {name!r}.")
        if model[name].shape != expected.shape:
            raise Unsupported(
                f"{name!r} has shape {tuple(model[name].shape)} in the model "
                f"and {tuple(expected.shape)} in the anchor."
            )
    for name in model:
        if name not in anchor:
            raise Unsupported(f"The anchor lacks the model's {name!r}.")


def tensor_difference(first: nn.Module, second: nn.Module, *properties: str) -> str | None:
    """The first tensor that just one network has, or that differs in one of these properties."""
    ours, theirs = tensors_of(first), tensors_of(second)
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            return f"only the {'first' if name in ours else 'second'} has its own {name!r}"
        for kind in properties:
            one, other = (getattr(tensors[name], kind) for tensors in (ours, theirs))
            if one != other:
                one, other = (tuple(one), tuple(other)) if kind == "shape" else (one, other)
                return f"{name!r} has the {kind} {one} in the first and {other} in the second"
    return None


def require_comparable(anchor: nn.Module, model: nn.Module, remedy: str) -> None:
    """Both networks must have the same parameters, of one dtype and on one device.

    `remedy` says how to move the anchor. It is not offered where that would round the anchor.
    """
    require_module(model, "model")
    expected, given = dict(anchor.named_parameters()), dict(model.named_parameters())
    require_same_shapes(expected, given)
    for name, old in expected.items():
        new = given[name]
        if (new.dtype, new.device) != (old.dtype, old.device):
            if new.dtype != old.dtype and new.dtype.itemsize < 4:
                remedy = (
                    "Rounding the anchor alike would hide what rounding has changed. To measure "
                    f"the model's rounded weights, cast the model to {old.dtype}."
                )
            raise FsdError(
                f"{name!r} is {new.dtype} on {new.device} in the model "
                f"and {old.dtype} on {old.device} in the anchor. {remedy}"
            )


def require_module(network: object, role: str) -> None:
    if not isinstance(network, nn.Module):
        raise FsdError(f"The {role} must be a torch.nn.Module, not {type(network).__name__}.")


def require_finite(network: nn.Module, role: str) -> None:
    for name, parameter in network.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise FsdError(f"{name!r} has no shape yet. Run the {role} once, on any input.")
        # A sum is much quicker, but may overflow.
        if not parameter.detach().sum().isfinite() and not parameter.isfinite().all():
            raise FsdError(f"The {role}'s parameter {name!r} holds NaN or infinity.")


def require_whole(network: nn.Module, user: str) -> None:
    """Under FSDP or ZeRO, each process holds just a part of every parameter."""
    for name, parameter in network.named_parameters():
        marks = ("device_mesh", "ds_id", "_fsdp_flattened", "_is_flat_param")
        if any(hasattr(parameter, mark) for mark in marks):
            raise Unsupported(
                f"{name!r} is sharded, and {user} needs whole weights. Fit coreset before the "
                "model is sharded: it only runs the model."
            )
