"""A fitted estimator: calling it, sizing it, moving it, saving it and loading it."""

import dataclasses
import numbers
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import read_archive, write_archive
from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.footprint import nbytes_beyond
from fsdbench.estimators.basics.options import Option, options_of
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.catalog import create, name_of
from fsdbench.estimators.core.interface import Context, Estimator, State, under
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.handling import (
    evaluating,
    frozen_copy,
    placement,
    require_comparable,
    require_finite,
    require_same_shapes,
    tensors_of,
)
from fsdbench.estimators.networks.signature import (
    activations_of,
    require_signature,
    signature,
    warn_of_other_activations,
)

FORMAT_VERSION = 1


class Summary:
    """An anchor and what an estimator kept of its data. Made by `fit` or `load`."""

    def __init__(
        self,
        estimator: Estimator,
        state: State,
        anchor: nn.Module,
        distance: Distance,
        seed: int,
        count: int,
        input_shape: tuple[int, ...] | None,
        calls: int = 0,
        selection: Selection | None = None,
    ) -> None:
        self.estimator = estimator
        self.name = name_of(estimator)
        self.distance = distance
        self.seed = seed
        self.count = count
        """Examples summarized."""
        self.calls = calls
        """The number that the next call will have."""
        self.selection = selection or Selection()
        """`selection.view(network)` is what the estimator sees of a network."""
        self._input_shape = input_shape
        self._adopt(state, anchor)

    def __call__(self, model: nn.Module, *, draw: int | None = None) -> Tensor:
        """The estimated FSD from the anchor: a 0-dim tensor, differentiable in the model.

        A call's random numbers depend on the seed and its number alone. `draw=k` repeats call k
        and does not advance the counter.
        """
        context = self.context_for(model, draw)
        anchor, model = self.selection.view(self.anchor), self.selection.view(model)
        with evaluating(model, context.device):
            value: object = self.estimator.estimate(self.state, anchor, model, context)
        if not isinstance(value, Tensor) or value.ndim != 0:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise FsdError(f"{self.name}: estimate must return a 0-dim tensor, not {got}.")
        if draw is None:
            self.calls += 1
        return value

    def context_for(self, model: nn.Module, draw: int | None) -> Context:
        """The context of call number `draw`, or of the next call, on a model that suits us."""
        if draw is not None and (not isinstance(draw, numbers.Integral) or draw < 0):
            raise FsdError(f"draw must be a whole number from 0 up, not {draw!r}.")
        require_comparable(self.anchor, model, "Move the summary with summary.to(...).")
        if self.estimator.blind_to_activations:
            warn_of_other_activations(self._activations, model, self.name)
        return dataclasses.replace(self._context, draw=self.calls if draw is None else int(draw))

    @property
    def options(self) -> dict[str, Option]:
        return options_of(self.estimator)

    @property
    def anchor_nbytes(self) -> int:
        """The anchor's parameters and buffers."""
        return sum(tensor.nbytes for tensor in tensors_of(self.anchor).values())

    @property
    def nbytes(self) -> int:
        """All that must be kept: the anchor and the state."""
        return self.anchor_nbytes + sum(tensor.nbytes for tensor in self.state.values())

    @property
    def working_nbytes(self) -> int:
        """The caches and sample pools held now. They can be rebuilt, so `nbytes` omits them."""
        return nbytes_beyond(self._context.cache, [self.state, tensors_of(self.anchor)])

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Change device or floating-point dtype in place, with the arguments of `Module.to`."""
        try:
            with torch.inference_mode(False):
                anchor = frozen_copy(self.anchor).to(*args, **kwargs)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise FsdError(f"Cannot move the summary: {error}") from error
        self._adopt(_follow(self.estimator, self.state, self._context.dtype, anchor), anchor)
        return self

    def with_anchor(self, anchor: nn.Module) -> "Summary":
        """A summary of the same inputs, which measures from a copy of `anchor`."""
        if not self.estimator.inputs_only:
            raise Unsupported(f"{self.name} describes its anchor too, so it must be fitted again.")
        require_comparable(self.anchor, anchor, "Move the summary with summary.to(...).")
        require_finite(anchor, "anchor")
        return Summary(
            self.estimator,
            self.state,
            frozen_copy(anchor),
            self.distance,
            self.seed,
            self.count,
            self._input_shape,
            self.calls,
            self.selection,
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only by a whole new one."""
        tensors = {f"state/{name}": tensor for name, tensor in self.state.items()}
        tensors |= {f"anchor/{name}": tensor for name, tensor in tensors_of(self.anchor).items()}
        header = {
            "kind": "summary",
            "format_version": FORMAT_VERSION,
            "estimator": self.name,
            "options": self.options,
            "distance": dataclasses.asdict(self.distance),
            "dtype": str(self._context.dtype).removeprefix("torch."),
            "seed": self.seed,
            "count": self.count,
            "calls": self.calls,
            "input_shape": self._input_shape,
            "signature": signature(self.selection.view(self.anchor), self._input_shape),
            "selection": self.selection.to_json(),
        }
        write_archive(Path(path), tensors, header)

    def __repr__(self) -> str:
        return (
            f"Summary({self.name!r}, distance={self.distance.name!r}, "
            f"count={self.count}, nbytes={self.nbytes})"
        )

    def _adopt(self, state: State, anchor: nn.Module) -> None:
        """Take a state and an anchor, and build their caches. An error changes nothing."""
        dtype, device = placement(anchor)
        context = Context(self.distance, dtype, device, self.seed, "prepare")
        with (
            torch.inference_mode(False),
            private_randomness(derive_seed(self.seed, "prepare"), device),
            evaluating(anchor, device),
        ):
            cache = self.estimator.prepare(state, self.selection.view(anchor), context)
        if not isinstance(cache, dict):
            raise FsdError(f"{self.name}: prepare must return a dict, not {type(cache).__name__}.")
        self.state, self.anchor, self._activations = state, anchor, activations_of(anchor)
        self._context = dataclasses.replace(context, stream="call", cache=dict(cache))


def load(path: str | PathLike[str], model: nn.Module) -> Summary:
    """Open a saved summary. `model` gives the architecture, dtype and device, and is unchanged."""
    tensors, header = read_archive(Path(path))
    if header.get("kind") != "summary":
        raise FsdError(f"{path} is not a summary.")
    if header["format_version"] > FORMAT_VERSION:
        raise FsdError(
            f"{path} has format version {header['format_version']}, and this fsdbench reads up "
            f"to version {FORMAT_VERSION}. Upgrade fsdbench."
        )
    saved_dtype = getattr(torch, header["dtype"])
    shape = None if header["input_shape"] is None else tuple(header["input_shape"])
    selection = Selection.from_json(header.get("selection", {}))
    anchor = frozen_copy(model)
    try:
        estimator = create(header["estimator"], **header["options"])
        distance = Distance(**header["distance"])
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error} Is a plugin not loaded yet?") from error
    try:
        weights = under("anchor/", tensors)
        require_same_shapes(weights, tensors_of(anchor))
        with torch.no_grad():
            for name, tensor in tensors_of(anchor).items():
                tensor.copy_(weights[name])
        require_signature(selection.view(anchor), shape, header["signature"], saved_dtype)
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error}") from error
    return Summary(
        estimator,
        _follow(estimator, under("state/", tensors), saved_dtype, anchor),
        anchor,
        distance,
        header["seed"],
        header["count"],
        shape,
        header["calls"],
        selection,
    )


def _follow(estimator: Estimator, state: State, old_dtype: torch.dtype, anchor: nn.Module) -> State:
    """The state on the anchor's device. Tensors that had the anchor's dtype take its new one.

    Others keep theirs: an estimator chose those, to save bytes or to keep precision.
    """
    dtype, device = placement(anchor)
    following = {old_dtype}
    if estimator.wide_state and dtype != old_dtype:
        dtype, following = wide(dtype), {old_dtype, wide(old_dtype)}
    with torch.inference_mode(False):
        return {
            name: tensor.to(device, dtype if tensor.dtype in following else tensor.dtype, copy=True)
            for name, tensor in state.items()
        }
