"""Frozen tensors that an anchor shares with the live model, in place of copies."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.networks.handling import tensors_of, version_of
from fsdbench.estimators.networks.modes import CALLS_BETWEEN_READS, MAX_STATISTIC

_WATCHED_VALUES = 64


def shareable(network: nn.Module) -> list[str]:
    """Small buffers are left out: they may be statistics, which training updates."""
    return [
        name
        for name, tensor in tensors_of(network).items()
        if not tensor.requires_grad and tensor.layout == torch.strided
        if isinstance(tensor, nn.Parameter) or tensor.numel() > MAX_STATISTIC
    ]


class Shared:
    """Notices that one of an anchor's tensors has changed.

    torch counts changes in place, but not those made through `.data`, as when an adapter is merged.
    So a few values of each are compared too: at each call on a CPU, and elsewhere now and then.
    """

    def __init__(self, anchor: nn.Module, names: Iterable[str]) -> None:
        tensors = tensors_of(anchor)
        self._marks = {
            name: (t := tensors[name], version_of(t), _some(t).clone()) for name in names
        }
        self._calls = 0

    def require_unchanged(self, thorough: bool = False) -> None:
        reads, self._calls = thorough or self._calls % CALLS_BETWEEN_READS == 0, self._calls + 1
        for name, (tensor, version, values) in self._marks.items():
            is_read = reads or tensor.is_cpu
            if version_of(tensor) != version or (is_read and not _some(tensor).equal(values)):
                raise FsdError(
                    f"{name!r} has changed, and the summary shares it with the model, so its "
                    "anchor is lost. Fit it again, or without share_frozen."
                )


def _some(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _WATCHED_VALUES | 1
    return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))
