"""The precision of sums, statistics and small differences.

Half precision suits a network's weights, but none of these. Sums are taken in float64, and go to
the CPU for that if their device has no float64, as Apple's MPS has none.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# torch's `fp32_precision` switches. One that is "none" follows the "all" above it.
_SWITCHES = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def wide(dtype: torch.dtype) -> torch.dtype:
    """float32 for the 16-bit types; float32 and float64 stay as they are."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


@contextmanager
def full_precision() -> Iterator[None]:
    """Within it, float32 products keep all their bits. Afterwards torch's switches are as before.

    By default a GPU convolves with 10 bits, which swamps a small distance. torch has an older and
    a newer set of switches for this, and raises on reading the older while the two disagree.
    """
    cudnn, newer = torch.backends.cudnn, {}
    algorithms = cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    for switch in _SWITCHES:
        newer[switch] = torch._C._get_fp32_precision_getter(*switch)
        torch._C._set_fp32_precision_setter(*switch, "none")
    matmul = torch.get_float32_matmul_precision()
    try:
        convolutions = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the newer switches, which are now off.
        convolutions = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = algorithms
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = convolutions
        for switch, value in newer.items():
            torch._C._set_fp32_precision_setter(*switch, value)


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
