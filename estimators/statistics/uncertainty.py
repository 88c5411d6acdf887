"""How uncertain an anchor is on an input: the trace h of the distance's Hessian in the outputs.

Under `kl` it is 1 − Σp². Near the anchor an input's distance is about proportional to h, so the few
inputs with a large one make up the FSD.
"""

import math

import torch
from torch import Tensor

from fsdbench.estimators.basics.precision import double
from fsdbench.estimators.distances import Distance

_STEP, _DIRECTIONS, _FLOOR = 1e-2, 16, 1e-10
_PIECE_VALUES = 2**20


def uncertainty(outputs: Tensor, distance: Distance) -> Tensor:
    """h for each example, in float64 on the CPU.

    It is measured by small steps of the outputs, so the distance need not provide a Hessian. Beyond
    16 classes, the steps are fixed patterns of signs (Hutchinson's estimator).
    """
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    classes = outputs.shape[-1]
    steps = torch.eye(min(classes, _DIRECTIONS), device="cpu")
    if classes > _DIRECTIONS:
        generator, shape = torch.Generator().manual_seed(0), (_DIRECTIONS, classes)
        steps = 2.0 * torch.randint(2, shape, generator=generator, device="cpu") - 1
    scale = 2 / _STEP**2 * classes / float(steps.square().sum())
    found = []
    for piece in outputs.split(max(1, _PIECE_VALUES // (len(steps) * outputs[0].numel()))):
        old = double(piece)[..., None, :]
        new = old + _STEP * steps.to(old)
        compare = distance.pointwise if outputs.requires_grad else distance.at_positions
        values = compare(old.expand_as(new), new)
        found.append(values.reshape(len(piece), -1).sum(1))
    return (scale * torch.cat(found).cpu()).nan_to_num(0).clamp_min(_FLOOR)


def hessian_varies(outputs: Tensor, distance: Distance) -> bool:
    """Whether other outputs of this shape could have another uncertainty."""
    if distance.provides("half_squared_error"):
        return False
    ramp = torch.linspace(0.5, 1.5, outputs[0].numel(), device=outputs.device)
    ramp = ramp.reshape(outputs.shape[1:])
    found = uncertainty(torch.stack([ramp, 8 * ramp]), distance)
    return not math.isclose(*found.tolist(), rel_tol=1e-3)
