"""NTK: the network linearized in its parameters, ρ(z₀, z₀ + JΔθ)."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators.batches import Batches
from fsdbench.estimators.detached import detached, require_unmoved
from fsdbench.estimators.errors import Unsupported
from fsdbench.estimators.examples import choose_coreset, choose_rows, pack, unpack
from fsdbench.estimators.interface import Cache, Context, Estimator, State
from fsdbench.estimators.networks import displacement, evaluating, plain_attention, two_or_more
from fsdbench.estimators.options import require_positive
from fsdbench.estimators.passes import fits_at_once, in_passes, row_size
from fsdbench.estimators.precision import widened
from fsdbench.estimators.registry import register
from fsdbench.estimators.tracing import entered_layers, trace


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
        """Refuses a network whose forward derivatives are missing, or have no gradient."""
        inputs = unpack(state)
        traced = trace(anchor, inputs[:3])
        with warnings.catch_warnings(), entered_layers(anchor) as layers:
            # torch's forward mode sets itself up on first use, with a deprecated call of its own.
            warnings.filterwarnings("ignore", ".*torch.jit.script")
            steps = {
                k: v.detach().requires_grad_() for k, v in displacement(anchor, anchor).items()
            }
            try:
                with torch.enable_grad():
                    change = _linearize(anchor, inputs[:3], steps)[1].sum()
                if change.requires_grad:
                    change.backward()
            except (NotImplementedError, RuntimeError) as error:
                part = f"layer {layers[-1]!r}" if layers[-1] else "the network"
                raise Unsupported(f"ntk cannot linearize {part}: {error}") from error
        return {"inputs": inputs, "detached": detached(anchor, traced)}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        inputs = context.cache["inputs"]
        if self.samples is not None and self.samples < len(inputs):
            inputs = inputs[choose_rows(len(inputs), self.samples, context)]
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        size = row_size(anchor, inputs, context)
        if fits_at_once(len(inputs), size):
            outputs, change = _linearize(anchor, inputs, steps)
        else:

            def run(rows: slice) -> Tensor:
                with evaluating(anchor, context.device):
                    return torch.stack(_linearize(anchor, inputs[rows], steps), 1)

            both = in_passes(run, len(inputs), size)
            outputs, change = both[:, 0].detach(), both[:, 1]
        return context.distance(outputs, outputs + change)


def _linearize(anchor: nn.Module, inputs: Tensor, step: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """z₀ and JΔθ, in one forward-mode pass that never forms J."""

    def run(parameters: dict[str, Tensor]) -> Tensor:
        batch = two_or_more(inputs).clone()
        outputs: Tensor = torch.func.functional_call(anchor, parameters, batch)
        return outputs[:1] if len(inputs) == 1 else outputs

    with plain_attention():
        outputs, change = torch.func.jvp(run, (dict(anchor.named_parameters()),), (step,))[:2]
    # In 16 bits, a small change would be lost when it is added to the outputs.
    return widened(outputs.detach()), widened(change)
