"""NTK: the network linearized in its parameters, ρ(z₀, z₀ + JΔθ)."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.examples import choose_coreset, choose_rows, pack, unpack
from fsdbench.estimators.interface import Cache, Context, Estimator, State
from fsdbench.estimators.networks import displacement
from fsdbench.estimators.options import require_positive
from fsdbench.estimators.registry import register


@register("ntk")
@dataclass(frozen=True)
class Ntk(Estimator):
    """The network linearized in its parameters, on stored examples."""

    keeps_examples = True
    inputs_only = True

    size: int = 200
    samples: int | None = None
    """Stored examples per call. None: all of them."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "samples")

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return pack(choose_coreset(data, self.size, context))

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        """Also refuses a network without forward derivatives early."""
        inputs = unpack(state)
        with warnings.catch_warnings():
            # torch's forward mode sets itself up on first use, with a deprecated call of its own.
            warnings.filterwarnings("ignore", ".*torch.jit.script")
            try:
                _linearize(anchor, inputs[:3], displacement(anchor, anchor))
            except (NotImplementedError, RuntimeError) as error:
                raise Unsupported(f"ntk cannot linearize the network: {error}") from error
        return {"inputs": inputs}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        inputs = context.cache["inputs"]
        if self.samples is not None and self.samples < len(inputs):
            inputs = inputs[choose_rows(len(inputs), self.samples, context)]
        outputs, change = _linearize(anchor, inputs, displacement(anchor, model))
        return context.distance(outputs, outputs + change)


def _linearize(anchor: nn.Module, inputs: Tensor, step: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """z₀ and JΔθ, in one forward-mode pass that never forms J."""
    outputs, change = torch.func.jvp(
        lambda parameters: torch.func.functional_call(anchor, parameters, inputs.clone()),
        (dict(anchor.named_parameters()),),
        (step,),
    )[:2]
    return outputs.detach(), change
