"""Tuning a mixture of images, until a CNN responds to its draws as it does to the data.

The response is each channel's mean and root mean square, at the input of every convolution and
linear layer. A few hundred gains are fitted to it with Adam, and then folded into the state.
"""

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.progress import track
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.mixture.draws import draw_inputs, expand
from fsdbench.estimators.mixture.sizes import quantize
from fsdbench.estimators.statistics.examples import choose_coreset
from fsdbench.estimators.statistics.responses import channel_moments
from fsdbench.estimators.statistics.screening import value_range

_LEARNING_RATE = 0.04
# Input values in a step's draws, and in the real examples, with the fewest rows for large images.
_DRAWN_VALUES, _MIN_DRAWN, _MAX_DRAWN = 2**19, 8, 128
_REAL_VALUES, _MIN_REAL = 2**24, 128


def tune(state: State, anchor: nn.Module, data: Batches, context: Context, steps: int) -> State:
    """The state with a texture; or as it is, if the draws give no response to tune."""
    d = state["origin"].numel()
    rows = min(max(_DRAWN_VALUES // d // 2 * 2, _MIN_DRAWN), _MAX_DRAWN)
    real = choose_coreset(data, max(_REAL_VALUES // d, _MIN_REAL), context)
    with torch.no_grad():
        parts = [(len(piece) / len(real), _response(anchor, piece)) for piece in real.split(rows)]
    target = {
        layer: torch.stack([share * response[layer] for share, response in parts]).sum(0)
        for layer in parts[0][1]
        if all(layer in response for _, response in parts)
    }
    limits = torch.stack(value_range(real.split(rows), per_channel=True)).flatten(1)
    del real
    expanded = expand(state, context)
    logarithms = limits.new_zeros(2, len(state["basis"]), requires_grad=True)
    roughening = limits.new_zeros((), requires_grad=True)
    shift = limits.new_zeros(limits.shape[1], requires_grad=True)
    # At a strength of zero, its gradient would be noise.
    field = limits.new_tensor([0.5, 0]).requires_grad_()
    tuned = [logarithms, roughening, shift, field]

    def changes() -> State:
        return {
            "origin": state["origin"] + (0.1 * (limits[1] - limits[0]) * shift)[:, None, None],
            "roughness": state["roughness"] * roughening.exp().float(),
            "texture/field": field,
            "texture/range": limits,
        }

    optimizer = torch.optim.Adam(tuned)
    for step in track(range(steps), "tuning"):
        drawn = draw_inputs(expanded | changes(), rows, context, logarithms.exp())
        loss = _mismatch(_response(anchor, drawn.to(context.dtype)), target)
        if not (loss.requires_grad and loss.isfinite()):
            return state
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        gradients = torch.autograd.grad(loss, tuned, materialize_grads=True)
        for tensor, gradient in zip(tuned, gradients, strict=True):
            tensor.grad = gradient.nan_to_num(0, 0, 0)
        optimizer.step()
    with torch.no_grad():
        components = expanded["components"]
        components[:, :1] *= logarithms[0].exp()
        components[:, 1:] *= logarithms[1].exp()
        return state | changes() | quantize("components", components)


def _response(anchor: nn.Module, inputs: Tensor) -> dict[nn.Module, Tensor]:
    layers = (layer for layer in anchor.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return channel_moments(anchor, inputs, layers)


def _mismatch(found: dict[nn.Module, Tensor], target: dict[nn.Module, Tensor]) -> Tensor:
    """The sum over layers of the relative squared error."""

    def rooted(moments: Tensor, floor: Tensor) -> Tensor:
        return torch.stack([moments[0], (moments[1] + floor).sqrt()])

    total = torch.zeros(())
    for layer, wanted in target.items():
        if layer in found and (floor := 1e-6 * wanted[1].mean()) > 0:
            goal = rooted(wanted, floor)
            error = rooted(found[layer], floor) - goal
            total = total + error.square().sum() / goal.square().sum()
    return total
