"""The control that ignores the data."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.interface import Context, Estimator, State
from fsdbench.estimators.networks import displacement
from fsdbench.estimators.precision import widened
from fsdbench.estimators.registry import register


@register("weights")
@dataclass(frozen=True)
class Weights(Estimator):
    """Control: half the squared distance between the weights."""

    keeps_examples = False
    inputs_only = True

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return {}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model).values()
        return torch.stack([widened(step).square().sum() for step in steps]).sum() / 2
