"""Sums in float64, also for a device that has none, such as Apple's MPS: those go to the CPU."""

import torch
from torch import Tensor


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def float64_device(device: torch.device) -> torch.device | str:
    """Where to compute in float64 for tensors that are on `device`."""
    return device if has_float64(device) else "cpu"


def double(tensor: Tensor) -> Tensor:
    """In float64, on `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


def like(tensor: Tensor, example: Tensor) -> Tensor:
    """A result from float64, in the example's dtype and on its device."""
    return tensor.to(example.dtype).to(example.device)


def double_zeros(example: Tensor, *shape: int) -> Tensor:
    """Zeros to which `double(example)` can be added."""
    return torch.zeros(shape, dtype=torch.float64, device=float64_device(example.device))


def add_to(total: Tensor, term: Tensor) -> None:
    """Add to a sum that `double_zeros` began."""
    total += term.to(total.device)
