"""Several summaries as one module, which a training framework can move, save and restore."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch
from pydantic import PositiveFloat
from torch import Tensor, distributed, nn

from fsdbench.estimators.basics.archive import archive_bytes, parse_archive
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.core.controller import Controller
from fsdbench.estimators.core.summary import Summary, restore
from fsdbench.estimators.core.weighted_sum import WeightedSum, checked_term
from fsdbench.estimators.networks.copies import is_freezing
from fsdbench.estimators.networks.running import placement

_FORMAT_VERSION = 3


class Penalty(nn.Module):
    """The weighted sum of summaries' estimates. It has no parameters.

    Args:
        *summaries: Each gets a strength of 1.
        architecture: For summaries that are restored from a state dict, a network that has their
            anchors' code. None: the first model that the penalty is called on.
        samples: Rows a call for all sampled summaries together, from one pool, so that a call takes
            no longer as tasks are added. None: each has its own `samples` and its own pool.
        target: The strengths adapt, all by one factor, until the summed estimate stays near this.
            That sum weights each summary by its strength ÷ the largest. Only calls with gradients
            enabled count. None: the strengths stay.
    """

    def __init__(
        self,
        *summaries: Summary,
        architecture: nn.Module | None = None,
        samples: int | None = None,
        target: float | None = None,
    ) -> None:
        super().__init__()
        checked("samples", Count | None, samples)
        self.samples = samples
        self._controller = Controller(checked("target", PositiveFloat | None, target))
        self._sum: tuple[list[object], WeightedSum] | None = None
        """The summaries' contexts and `samples` at the last call, and the sum made for those."""
        self._summaries: list[Summary] = []
        self._saved: list[bytes] = []
        """Restored summaries that still wait for an architecture. They come before the others."""
        self._architecture = [architecture]  # In a list, so that it is no child.
        self.strengths: list[float] = []
        for summary in summaries:
            self.add(summary)

    def add(self, summary: Summary, strength: float = 1.0) -> Self:
        """One more term.

        Args:
            summary: From `fit` or `load`. It is not copied.
            strength: Its weight in the sum. Under a `target`, that is on the scale of the others
                as they were given.
        """
        summary, strength = checked_term(summary, strength)
        self._summaries.append(summary)
        self.strengths.append(strength * self._controller.gain)
        return self

    @property
    def target(self) -> float | None:
        return self._controller.target

    @property
    def summaries(self) -> list[Summary]:
        if self._saved:
            raise FsdError("The restored summaries have no code yet. Call the penalty on a model.")
        return list(self._summaries)

    def forward(self, model: nn.Module) -> Tensor:
        """The sum for this model, as a 0-dim tensor. Without any summary it is 0."""
        if self._saved:
            self._revive([self._architecture[0] or model] * len(self._saved))
        if len(self.strengths) != len(self._summaries):
            counts = len(self._summaries), len(self.strengths)
            raise FsdError("The penalty has {} summaries, but {} strengths.".format(*counts))
        if not self._summaries:
            return torch.zeros((), device=placement(model)[1])
        in_group = distributed.is_available() and distributed.is_initialized()
        rank = distributed.get_rank() if in_group else 0
        for summary in self._summaries:
            summary.draw_as_rank(rank)
        if self.target is None or not (strongest := max(self.strengths)):
            return self._current_sum()(model, self.strengths)
        # Rounded, so that the sum sees the same weights in every call, and can combine its terms.
        estimate = self._current_sum()(
            model, [float(f"{s / strongest:.12g}") for s in self.strengths]
        )
        if torch.is_grad_enabled():
            factor = self._controller.factor_after(estimate, model, in_group)
            self.strengths = [factor * strength for strength in self.strengths]
        return strongest * estimate

    def get_extra_state(self) -> Tensor:
        """One tensor of bytes, which every checkpoint format can hold."""
        files = [*self._saved, *(summary.to_bytes() for summary in self._summaries)]
        tensors = {str(n): _as_tensor(file) for n, file in enumerate(files)}
        header = {
            "kind": "penalty",
            "format_version": _FORMAT_VERSION,
            "strengths": self.strengths,
            "samples": self.samples,
            **self._controller.state(),
        }
        return _as_tensor(archive_bytes(tensors, header))

    def set_extra_state(self, state: Tensor) -> None:
        """Replaces all summaries. Any that share frozen tensors find them in the model."""
        tensors, header = parse_archive(state.cpu().numpy().tobytes(), "The penalty's state")
        version = header.get("format_version")
        if header.get("kind") != "penalty" or version not in range(1, _FORMAT_VERSION + 1):
            raise FsdError("This fsdbench cannot read the penalty's state. Upgrade it.")
        anchors = [summary.anchor for summary in self._summaries]
        self._saved = [tensors[str(n)].numpy().tobytes() for n in range(len(tensors))]
        self._summaries, self.strengths = [], header["strengths"]
        self.samples = header.get("samples")
        self._controller = self._controller.resumed(header)
        if self._architecture[0] is None and len(anchors) == len(self._saved):
            # They may differ from the model, as a teacher does from its student.
            with suppress(FsdError):
                self._revive(anchors)

    def extra_repr(self) -> str:
        return f"strengths={self.strengths}" + (f", target={self.target}" if self.target else "")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Penalty":
        """The anchor of a model that holds a penalty gets an empty one."""
        twin = memo[id(self)] = Penalty()
        if not is_freezing(memo):
            vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sum": None}

    def _current_sum(self) -> WeightedSum:
        made_from: list[object] = [*(summary.context for summary in self._summaries), self.samples]
        if self._sum is None or self._sum[0] != made_from:
            self._sum = made_from, WeightedSum(self._summaries, self.samples)
        return self._sum[1]

    def _revive(self, architectures: list[nn.Module]) -> None:
        revived = []
        for number, (file, network) in enumerate(zip(self._saved, architectures, strict=True), 1):
            title = f"summary {number} of the penalty"
            revived.append(restore(*parse_archive(file, title), network, title))
        self._summaries, self._saved = revived + self._summaries, []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call."""
        for summary in self._summaries:
            dtype, device = placement(summary.anchor)
            moved = fn(torch.empty(0, dtype=dtype, device=device))
            if (moved.dtype, moved.device) != (dtype, device):
                summary.to(moved.device, moved.dtype)
        return self


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
