"""Δθ = θ₁ − θ₀, for estimators that are functions of it, and would not see a changed buffer.

In eval mode a batch normalization is γ(x − μ)/σ + β. So the model's layer computes exactly what the
anchor's would, with its own μ₀ and σ₀, if it had the parameters

    γ = γ₁σ₀/σ₁    and    β = β₁ + γ₁(μ₀ − μ₁)/σ₁.

Δθ is measured to those. A change in any other buffer has no such form, and is refused.
"""

import weakref
from collections import Counter

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakTensorKeyDictionary

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.networks.running import original_of

_STANDARD = {nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward, nn.InstanceNorm2d.forward}

_FOUND_EQUAL = WeakTensorKeyDictionary()
"""For an anchor's buffer: the model's that was equal to it, and its version then."""


def _absorb_buffers(steps: dict[str, Tensor], anchor: nn.Module, model: nn.Module) -> None:
    """Add the effect of changed running statistics to `steps`, which holds θ₁ − θ₀."""
    old, new = dict(anchor.named_buffers()), dict(model.named_buffers())
    moved = dict(model.named_parameters())
    owners = Counter(id(p) for module in anchor.modules() for p in module.parameters(recurse=False))
    for layer, module in anchor.named_modules():
        if not isinstance(module, _NormBase):
            continue
        weight, bias, mean, variance, counter = (
            f"{layer}.{name}".removeprefix(".")
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        )
        old.pop(counter, None)
        if (
            type(module).forward in _STANDARD
            and {weight, bias} <= steps.keys()
            and {mean, variance} <= old.keys() & new.keys()
            and owners[id(module.weight)] == owners[id(module.bias)] == 1
        ):
            spread = (widened(new[variance]) + module.eps).sqrt()
            stretch = (widened(old.pop(variance)) + module.eps).sqrt() / spread - 1
            shift = (widened(old.pop(mean)) - new[mean]) / spread
            steps[weight] = steps[weight] + (moved[weight] * stretch).to(steps[weight].dtype)
            steps[bias] = steps[bias] + (moved[weight] * shift).to(steps[bias].dtype)
    for name, buffer in old.items():
        if name not in new or _has_changed(buffer, new[name]):
            raise Unsupported(
                f"The buffer {name!r} differs from the anchor's, and this estimator sees "
                "parameters only. Use one that runs the model, such as coreset or laftr, or copy "
                "the anchor's buffer into the model if it has no effect on the outputs."
            )


def _has_changed(old: Tensor, new: Tensor) -> bool:
    """Comparing values waits for an accelerator, so there an untouched buffer is seldom read.

    torch counts changes in place. Those through `.data` show only after `compare_buffers_again`.
    """
    if new.is_cpu or torch._C._are_functorch_transforms_active():
        return unequal(old, new)
    old, source = original_of(old), original_of(new)
    if source.is_inference():  # It has no count.
        return unequal(old, new)
    known, version = _FOUND_EQUAL.pop(old, (lambda: None, 0))
    if (known() is not source or version != source._version) and unequal(old, new):
        return True
    _FOUND_EQUAL[old] = weakref.ref(source), source._version
    return False


def compare_buffers_again(anchor: nn.Module) -> None:
    """The next `displacement` from this anchor reads every buffer, touched or not."""
    for buffer in anchor.buffers():
        _FOUND_EQUAL.pop(original_of(buffer), None)


def unequal(old: Tensor, new: Tensor) -> bool:
    """Under `vmap`, whether any of the models differs."""
    if old.shape != new.shape:
        return True
    if old.layout != torch.strided:
        return unequal(old.to_dense(), new.to_dense())
    found = ((old != new) & ~(old.isnan() & new.isnan())).any()
    return bool(torch.func.debug_unwrap(found).any())


def displacement(anchor: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """Δθ = θ₁ − θ₀ by name, differentiable in the model's parameters.

    Changed running statistics count as the change of scale and bias that has the same effect.
    Any other changed buffer is `Unsupported`.
    """
    moved = dict(model.named_parameters())
    steps = {name: moved[name] - origin for name, origin in anchor.named_parameters()}
    if any(module._buffers for module in anchor.modules()):
        _absorb_buffers(steps, anchor, model)
    return steps
