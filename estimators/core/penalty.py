"""Several summaries as one module, which a training framework can move, save and restore."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, distributed, nn

from fsdbench.estimators.basics.archive import archive_bytes, parse_archive
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.core.loading import restore
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.shared_pass import SharedPass
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.core.together import estimate_together
from fsdbench.estimators.networks.copies import is_freezing
from fsdbench.estimators.networks.handling import placement
from fsdbench.estimators.networks.modes import LOCK

_FORMAT_VERSION = 2

_Term: TypeAlias = tuple[Summary, float]


class Penalty(nn.Module):
    """The weighted sum of summaries' estimates. It has no parameters.

    Args:
        *summaries: Each gets a strength of 1.
        architecture: For summaries that are restored from a state dict, a network that has their
            anchors' code. None: the first model that the penalty is called on.
        samples: Rows a call for all sampled summaries together, from one pool, so that a call takes
            no longer as tasks are added. None: each has its own `samples` and its own pool.
    """

    def __init__(
        self, *summaries: Summary, architecture: nn.Module | None = None, samples: int | None = None
    ) -> None:
        super().__init__()
        checked("samples", Count | None, samples)
        self.samples = samples
        self._pass: tuple[list[object], list[float], int, SharedPass] | None = None
        """With what it was made for."""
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
            strength: Its weight in the sum.
        """
        if not isinstance(summary, Summary):
            raise FsdError(f"A Penalty takes what fit returned, not a {type(summary).__name__}.")
        if not isinstance(strength, int | float) or not 0 <= strength < math.inf:
            raise FsdError(f"A strength must be a number from 0 up, not {strength!r}.")
        self._summaries.append(summary)
        self.strengths.append(float(strength))
        return self

    @property
    def summaries(self) -> list[Summary]:
        if self._saved:
            raise FsdError("The restored summaries have no code yet. Call the penalty on a model.")
        return list(self._summaries)

    def forward(self, model: nn.Module) -> Tensor:
        """A 0-dim tensor. Without any summary it is 0.

        Args:
            model: The network to compare with each anchor.
        """
        if self._saved:
            self._revive([self._architecture[0] or model] * len(self._saved))
        if not self._summaries:
            return torch.zeros((), device=placement(model)[1])
        in_group = distributed.is_available() and distributed.is_initialized()
        rank = distributed.get_rank() if in_group else 0
        for summary in self._summaries:
            summary._draw_as(rank)
        pooled: list[_Term] = []
        others: list[_Term] = []
        for term in zip(self._summaries, self.strengths, strict=True):
            (pooled if self.samples and shares_passes(term[0].estimator) else others).append(term)
        values = [self._from_one_pool(pooled, model)] if pooled else []
        if others:
            each = estimate_together([summary for summary, _ in others], model)
            values += [value * weight for value, (_, weight) in zip(each, others, strict=True)]
        return values[0] if len(values) == 1 else torch.stack(values).sum()

    def get_extra_state(self) -> Tensor:
        """One tensor of bytes, which every checkpoint format can hold."""
        files = [*self._saved, *(summary._as_bytes() for summary in self._summaries)]
        tensors = {str(n): _as_tensor(file) for n, file in enumerate(files)}
        header = {
            "kind": "penalty",
            "format_version": _FORMAT_VERSION,
            "strengths": self.strengths,
            "samples": self.samples,
        }
        return _as_tensor(archive_bytes(tensors, header))

    def set_extra_state(self, state: Tensor) -> None:
        """Replaces all summaries. Those that share frozen tensors find them in the model again.

        Args:
            state: What `get_extra_state` gave.
        """
        tensors, header = parse_archive(state.cpu().numpy().tobytes(), "The penalty's state")
        version = header.get("format_version")
        if header.get("kind") != "penalty" or version not in range(1, _FORMAT_VERSION + 1):
            raise FsdError("This fsdbench cannot read the penalty's state. Upgrade it.")
        anchors = [summary.anchor for summary in self._summaries]
        self._saved = [tensors[str(n)].numpy().tobytes() for n in range(len(tensors))]
        self._summaries, self.strengths = [], header["strengths"]
        self.samples = header.get("samples")
        if self._architecture[0] is None and len(anchors) == len(self._saved):
            # They may differ from the model, as a teacher does from its student.
            with suppress(FsdError):
                self._revive(anchors)

    def extra_repr(self) -> str:
        return f"strengths={self.strengths}"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Penalty":
        """The anchor of a model that holds a penalty gets an empty one."""
        twin = memo[id(self)] = Penalty()
        if not is_freezing(memo):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _from_one_pool(self, terms: list[_Term], model: nn.Module) -> Tensor:
        assert self.samples is not None
        summaries, weights = [summary for summary, _ in terms], [weight for _, weight in terms]
        wanted = [summary._placed for summary in summaries], weights, self.samples
        with LOCK:
            survey = None
            for summary in summaries:
                summary._require_fitting(survey := summary._survey(model, survey))
            if self._pass is None or self._pass[:3] != wanted:
                rows = -(-self.samples // len(terms))
                self._pass = *wanted, SharedPass(summaries, weights, rows)
            call = max(summary.calls for summary in summaries)
            value = self._pass[3](model, call, survey)
            for summary in summaries:
                summary.calls = call + 1
        summaries[0]._values.check(value, model, "Penalty")
        return value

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
