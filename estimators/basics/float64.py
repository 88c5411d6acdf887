"""Sums in float64, also for a device that has none, such as Apple's MPS: those go to the CPU."""

import torch
from torch import Tensor


def float64_device(device: torch.device) -> torch.device | str:
    """Where to compute in float64 for tensors that are on `device`."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return "cpu"
    return device


def double(tensor: Tensor) -> Tensor:
    """In float64, on `float64_device`. Bring a result back with `.to(dtype).to(device)`."""
    return tensor.to(float64_device(tensor.device)).double()


def double_zeros(like: Tensor, *shape: int) -> Tensor:
    """Zeros to which `double(like)` can be added."""
    return torch.zeros(shape, dtype=torch.float64, device=float64_device(like.device))


def add_to(total: Tensor, term: Tensor) -> None:
    """Add to a sum that `double_zeros` began."""
    total += term.to(total.device)
