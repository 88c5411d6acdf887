"""Refusing activation checkpointing.

A checkpointed block runs again in the backward pass. By then its gates are gone and the model is
back in train mode, so the penalty's gradient would be that of another function.
"""

import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import Unsupported
from fsdbench.estimators.networks.handling import forward
from fsdbench.estimators.tracing.calls import entered_layers


def require_no_checkpoints(anchor: nn.Module, inputs: Tensor) -> None:
    with torch.enable_grad(), entered_layers(anchor) as layers, _Watcher(layers):
        forward(anchor, inputs)


class _Watcher(TorchFunctionMode):
    def __init__(self, layers: list[str]) -> None:
        super().__init__()
        self._layers = layers

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.checkpoint" in callers:
            part = f"Layer {self._layers[-1]!r}" if self._layers[-1] else "The network"
            raise Unsupported(
                f"{part} uses torch.utils.checkpoint, which would give the penalty a wrong "
                "gradient. Switch that off, or use it only if self.training."
            )
        return func(*args, **(kwargs or {}))
