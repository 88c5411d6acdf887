"""Changed buffers, for estimators that are functions of Δθ and would not see them.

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
from fsdbench.estimators.networks.modes import CALLS_BETWEEN_READS, original_of

_STANDARD = {nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward, nn.InstanceNorm2d.forward}

_FOUND_EQUAL = WeakTensorKeyDictionary()
"""For an anchor's buffer: the model's that was equal to it, its version, and the calls since."""


def absorb_buffers(steps: dict[str, Tensor], anchor: nn.Module, model: nn.Module) -> None:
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

    torch counts changes in place. Those made through `.data` show only at the next reading.
    """
    if new.is_cpu or torch._C._are_functorch_transforms_active():
        return unequal(old, new)
    old, source = original_of(old), original_of(new)
    if source.is_inference():  # It has no count.
        return unequal(old, new)
    known, version, calls = _FOUND_EQUAL.pop(old, (lambda: None, 0, 0))
    if known() is not source or version != source._version or calls == CALLS_BETWEEN_READS:
        if unequal(old, new):
            return True
        calls = 0
    _FOUND_EQUAL[old] = weakref.ref(source), source._version, calls + 1
    return False


def unequal(old: Tensor, new: Tensor) -> bool:
    """Under `vmap`, whether any of the models differs."""
    if old.shape != new.shape:
        return True
    if old.layout != torch.strided:
        return unequal(old.to_dense(), new.to_dense())
    found = ((old != new) & ~(old.isnan() & new.isnan())).any()
    return bool(torch.func.debug_unwrap(found).any())
