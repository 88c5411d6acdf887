"""A network's weights as one vector, for learners that treat them all alike."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


def trainable(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
