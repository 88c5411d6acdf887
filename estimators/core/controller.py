"""Adapting a penalty's strength until its estimate stays near a target.

It is a proportional-integral controller, on the logarithms of the strength and of the smoothed
estimate. The integral part alone overshoots where the weights follow slowly, and a larger
proportional part oscillates where they follow at once.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fsdbench.estimators.basics.precision import widened

_INTEGRAL, _PROPORTIONAL, _SMOOTHING = 0.05, 1, 0.1
_MOST_GAIN = 1e6
"""Either way, so that a strength comes back soon after a stretch with the target out of reach."""
_WATCHED_TENSORS, _WATCHED_VALUES = 8, 16


@dataclass
class Controller:
    target: float | None
    gain: float = 1.0
    """What the strengths have been multiplied by so far."""
    smoothed: float | None = None
    """Of recent estimates, as a multiple of the target."""
    calls_a_step: int = 1
    """Between the last two changes of the weights. With accumulated gradients there are several."""
    calls: int = 0
    """Since the last change."""

    def __post_init__(self) -> None:
        self._weights: list[float] | None = None

    def factor_after(self, estimate: Tensor, model: nn.Module, in_group: bool) -> float:
        """What to multiply the strengths by. All ranks of a group get the same."""
        assert self.target is not None
        weights, self._weights = self._weights, _some_weights(model)
        value = widened(estimate.detach())
        both = torch.stack([value, value.new_tensor(weights != self._weights)])
        if in_group:
            distributed.all_reduce(both)
            both /= distributed.get_world_size()
        mean, has_stepped = both.tolist()
        if has_stepped:
            self.calls_a_step, self.calls = self.calls or 1, 0
        self.calls += 1
        # At the anchor, as while the network is frozen, any strength gives 0.
        return self._adapt(mean / self.target) if 0 < mean < math.inf else 1.0

    def state(self) -> dict[str, Any]:
        return asdict(self)

    def resumed(self, state: Mapping[str, Any]) -> "Controller":
        """From a `state`, or from a file that has none. A target that was given stays."""
        saved = {field.name: state[field.name] for field in fields(self) if field.name in state}
        twin = replace(Controller(None), **saved)
        if self.target and twin.target and twin.smoothed:
            twin.smoothed *= twin.target / self.target
        twin.target = self.target or twin.target
        return twin

    def _adapt(self, ratio: float) -> float:
        earlier, share = ratio if self.smoothed is None else self.smoothed, 1 / self.calls_a_step
        self.smoothed = earlier + share * _SMOOTHING * (ratio - earlier)
        old, new = (math.log(min(max(r, 1 / math.e), math.e)) for r in (earlier, self.smoothed))
        gain = self.gain * math.exp(share * _INTEGRAL * new + _PROPORTIONAL * (new - old))
        before, self.gain = self.gain, min(max(gain, 1 / _MOST_GAIN), _MOST_GAIN)
        return self.gain / before


def _some_weights(model: nn.Module) -> list[float]:
    """Enough to tell that an optimizer has stepped. Fused ones leave torch's counts as they are."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found: list[float] = []
    for parameter in trained[:: len(trained) // _WATCHED_TENSORS | 1]:
        values = getattr(parameter, "to_local", parameter.detach)().flatten()  # Of a shard.
        found += values[:: len(values) // _WATCHED_VALUES | 1].tolist()
    return found
