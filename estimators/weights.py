"""The control that ignores the data."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context, Estimator, State, register
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.displacement import displacement


@register("weights")
@dataclass(frozen=True)
class Weights(Estimator):
    """Control: half the squared distance between the weights."""

    version = 1
    call_cost = 0.3
    keeps_examples = False
    inputs_only = True
    blind_to_activations = True

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return {}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        steps = displacement(anchor, model).values()
        return torch.stack([widened(step).square().sum() for step in steps]).sum() / 2
