"""A fitted estimator: calling it, sizing it, moving it, saving it and loading it."""

import copy
import math
import numbers
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, ValidationError
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import (
    archive_bytes,
    checksum,
    is_foreign,
    read_archive,
    write_archive,
)
from fsdbench.estimators.basics.errors import FsdError, Unsupported, is_interruption
from fsdbench.estimators.basics.footprint import nbytes_beyond, nbytes_of
from fsdbench.estimators.basics.options import Option, options_of
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.guard import MOVE_THE_SUMMARY, ROUNDING, Guard, ModelLayout
from fsdbench.estimators.core.interface import Context, Estimator, State, create, name_of, under
from fsdbench.estimators.core.signature import (
    Span,
    Spans,
    disagree,
    first_outputs,
    made_up_inputs,
    signature,
)
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.checks import (
    require_comparable,
    require_finite,
    require_module,
    require_same_shapes,
)
from fsdbench.estimators.networks.copies import (
    LeftOutOfAnchors,
    frozen_copy,
    frozen_part,
    require_independent,
    shareable,
)
from fsdbench.estimators.networks.running import (
    LOCK,
    WithoutAutocast,
    evaluating,
    has_wrapped_forward,
    placement,
    tensors_of,
    unwrapped,
)
from fsdbench.estimators.networks.settings import described, differences

FORMAT_VERSION = 3


class Header(BaseModel):
    """The JSON in a saved summary."""

    kind: Literal["summary"] = "summary"
    format_version: int = FORMAT_VERSION
    estimator: str
    options: dict[str, Option]
    distance: Distance
    dtype: Annotated[str, Field(pattern=r"^(b?float16|float32|float64)$")]
    seed: int
    count: NonNegativeInt
    calls: NonNegativeInt
    input_shape: tuple[int, ...] | None
    signature: list[float] | None
    """In version 1, `first_outputs`."""
    settings: dict[str, str] = {}
    """The anchor's, where there is no signature."""
    selection: Selection = Selection()
    spans: Spans | None = None
    scale: PositiveFloat = 1
    shared: dict[str, str] = {}
    """The checksums of the anchor's tensors that are not in the file."""


class BoundCall(NamedTuple):
    """The two networks as the estimator sees them, and the context of one call."""

    anchor: nn.Module
    model: nn.Module
    context: Context
    layout: ModelLayout


@dataclass(eq=False, repr=False)
class Summary(LeftOutOfAnchors):
    """An anchor and what an estimator kept of its data. `fit` and `load` make one.

    Args:
        estimator: Gives the estimates.
        state: What its `summarize` returned.
        anchor: A frozen network in eval mode, which the summary keeps without copying it.
        distance: The distance between outputs.
        seed: For the random numbers of calls.
        count: The examples summarized, or 0 if that is not known.
        input_shape: Of one floating-point example. It serves where there are no `spans`.
        calls: The number that the next call will have.
        selection: `selection.view(network)` is what the estimator sees of a network.
        spans: The ranges of the inputs. With them, calls and `load` can check the model.
        scale: Multiplies every estimate. Under `per="position"`, the examples to a position.
        shared: The names of the anchor's tensors that have the live model's memory.
        frozen: Those of the parameters that the caller's network had frozen, for `merge`.
    """

    estimator: Estimator
    state: State
    anchor: nn.Module
    distance: Distance
    seed: int = 0
    count: int = 0
    input_shape: tuple[int, ...] | None = None
    calls: int = 0
    selection: Selection = field(default_factory=Selection)
    spans: Spans | None = None
    scale: float = 1
    shared: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.name = name_of(self.estimator)
        if self.spans is None and self.input_shape is not None and self.selection.parts is None:
            self.spans = (Span(self.input_shape, "float64"),)
        self.context: Context
        """That of call 0. It is a new object after each move or reseeding, so that sums notice."""
        self.guard: Guard
        self._adopt(self.state, self.anchor)

    def __call__(self, model: nn.Module, *, draw: int | None = None) -> Tensor:
        """The estimated FSD from the anchor: a 0-dim tensor, differentiable in the model.

        Args:
            model: The anchor's architecture with other weights. For an estimator that only runs
                both networks, any whose outputs have the same shape.
            draw: Repeat the call of this number, and do not advance `calls`. A call's random
                numbers depend on the seed and its number alone.
        """
        with LOCK:
            anchor, view, context, layout = self.bind(model, draw)
            modules = layout.modules if view is layout.model else None
            with evaluating(view, context.device, modules), self.running_anchor():
                estimate = partial(self.estimator.estimate, self.state, anchor, view, context)
                value: object = self.guard.observed(estimate, layout.model)
            if not isinstance(value, Tensor) or value.ndim != 0:
                got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise FsdError(f"{self.name}: estimate must return a 0-dim tensor, not {got}.")
            if draw is None:
                self.calls += 1
            return self.finish(value, model)

    def bind(
        self, model: nn.Module, draw: int | None = None, earlier: ModelLayout | None = None
    ) -> BoundCall:
        """Check the model, and give what the estimator needs for a call. `calls` stays as it is.

        `earlier` is another summary's layout of the same model, from within the same call.
        """
        if draw is not None and (not isinstance(draw, numbers.Integral) or draw < 0):
            raise FsdError(f"draw must be a whole number from 0 up, not {draw!r}.")
        with LOCK:
            layout = self.guard.check(model, earlier)
        context = self.context.at(self.calls if draw is None else int(draw))
        return BoundCall(self.selection.view(self.anchor), self.guard.view(layout), context, layout)

    def running_anchor(self) -> AbstractContextManager[object]:
        """What `evaluating` would still do for the anchor, which is always in eval mode."""
        return WithoutAutocast() if self._has_wrapped_forward else nullcontext()

    def finish(self, value: Tensor, model: nn.Module) -> Tensor:
        """From what the estimator gave to what a call returns."""
        self.guard.check_value(value, model, self.name)
        return value if self.scale == 1 else value * self.scale

    @property
    def options(self) -> dict[str, Option]:
        return options_of(self.estimator)

    @property
    def anchor_nbytes(self) -> int:
        """The anchor's parameters and buffers, but for those that it shares with the model."""
        return sum(map(nbytes_of, self._own_tensors().values()))

    @property
    def nbytes(self) -> int:
        """All that must be kept: the anchor and the state."""
        return self.anchor_nbytes + sum(tensor.nbytes for tensor in self.state.values())

    @property
    def working_nbytes(self) -> int:
        """The caches and sample pools held now. They can be rebuilt, so `nbytes` omits them."""
        return nbytes_beyond(self.context.cache, [self.state, tensors_of(self.anchor)])

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Change the device or the floating-point dtype in place, as `Module.to` does."""
        self.guard.require_shared_unchanged()
        self.guard.require_same_anchor()
        try:
            with torch.inference_mode(False):
                anchor = frozen_copy(self.anchor, self.shared).to(*args, **kwargs)
        except (AssertionError, RuntimeError, TypeError) as error:
            if is_interruption(error):
                raise
            raise FsdError(f"Cannot move the summary: {error}") from error
        self._adopt(_moved_state(self.estimator, self.state, self.context.dtype, anchor), anchor)
        return self

    def with_anchor(self, anchor: nn.Module) -> "Summary":
        """A summary of the same inputs, for an estimator whose state holds for any anchor.

        Args:
            anchor: The network to measure from. It is copied.
        """
        if not self.estimator.inputs_only:
            raise Unsupported(f"{self.name} describes its anchor too, so it must be fitted again.")
        require_module(anchor, "anchor")
        anchor = self.guard.unwrap(anchor)
        require_comparable(self.anchor, anchor, MOVE_THE_SUMMARY)
        require_finite(anchor, "anchor")
        shared = tuple(shareable(anchor)) if self.shared else ()
        frozen, context = frozen_copy(anchor, shared), replace(self.context, stream="summarize")
        old, new = map(self.selection.view, (self.anchor, frozen))
        with torch.inference_mode(False), evaluating(old, context.device):
            state = self.estimator.for_anchor(self.state, old, new, context)
        summary = replace(
            self, state=state, anchor=frozen, shared=shared, frozen=frozen_part(anchor)
        )
        summary._require_independent(anchor)
        return summary

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write one safetensors file.

        Args:
            path: A summary that is there is replaced, but only by a whole new one.
            overwrite: Whether to replace any other file too, such as a model's weights.
        """
        if not overwrite and is_foreign(Path(path)):
            raise FsdError(f"{path} is not a summary. Choose another name, or pass overwrite=True.")
        write_archive(Path(path), *self._contents())

    def to_bytes(self) -> bytes:
        """What `save` would write."""
        return archive_bytes(*self._contents())

    def _contents(self) -> tuple[State, dict[str, Any]]:
        self.guard.require_shared_unchanged()
        whole = tensors_of(self.anchor)
        tensors = {f"state/{name}": tensor for name, tensor in self.state.items()}
        tensors |= {f"anchor/{name}": tensor for name, tensor in self._own_tensors().items()}
        header = Header(
            estimator=self.name,
            options=self.options,
            distance=self.distance,
            dtype=str(self.context.dtype).removeprefix("torch."),
            seed=self.seed,
            count=self.count,
            calls=self.calls,
            input_shape=self.input_shape,
            signature=self.guard.signature,
            settings={} if self.guard.signature else described(self.anchor),
            spans=self.spans,
            selection=self.selection,
            scale=self.scale,
            shared={name: checksum({"": whole[name]}) for name in self.shared},
        )
        return tensors, header.model_dump()

    def _own_tensors(self) -> State:
        shared = set(self.shared)
        return {name: t for name, t in tensors_of(self.anchor).items() if name not in shared}

    def draw_as_rank(self, rank: int) -> None:
        """Give this process of a distributed run random numbers of its own."""
        seed = derive_seed(self.seed, "rank", rank) if rank else self.seed
        if seed != self.context.seed:
            self.context.cache.pop("pool", None)
            self.context = replace(self.context, seed=seed)

    def restarted(self, estimator: Estimator, seed: int) -> "Summary":
        """A twin with other `samples` and random numbers. It keeps what `prepare` has made."""
        twin = copy.copy(self)
        twin.estimator, twin.seed, twin.calls = estimator, seed, 0
        twin.context = replace(self.context, seed=seed, cache=dict(self.context.cache))
        twin.context.cache.pop("pool", None)
        return twin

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
            evaluating(anchor, device),
            private_randomness(derive_seed(self.seed, "prepare"), device),
        ):
            cache = self.estimator.prepare(state, self.selection.view(anchor), context)
            guard = Guard(anchor, self.selection, self.spans, self.estimator, self.shared)
        if not isinstance(cache, dict):
            raise FsdError(f"{self.name}: prepare must return a dict, not {type(cache).__name__}.")
        self.state, self.anchor, self.guard = state, anchor, guard
        self.context = replace(context, stream="call", cache=dict(cache))
        self._has_wrapped_forward = has_wrapped_forward(anchor.modules())

    def _require_independent(self, original: nn.Module) -> None:
        if self.spans is not None and self.guard.signature is not None:
            view = self.selection.view(self.anchor)
            with evaluating(view, self.context.device):
                inputs = made_up_inputs(view, self.spans, self.selection.parts)
                require_independent(view, original, inputs)


def _moved_state(
    estimator: Estimator, state: State, old_dtype: torch.dtype, anchor: nn.Module
) -> State:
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


# Version 1 recorded the outputs as the device gave them, and a GPU's float32 convolutions keep ten
# bits only. Later versions record them with all bits.
_TEN_BITS = 1e-2


def load(path: str | PathLike[str], model: nn.Module) -> Summary:
    """Open a saved summary.

    Args:
        path: A file that `Summary.save` wrote.
        model: Gives the architecture, dtype and device. It is not changed.
    """
    return restore(*read_archive(Path(path)), model, str(path))


def restore(tensors: State, saved: dict[str, Any], model: nn.Module, path: str) -> Summary:
    """`load`, from an archive's contents. `path` names it in messages."""
    if saved.get("kind") != "summary":
        raise FsdError(f"{path} is not a summary.")
    if (version := saved.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise FsdError(
            f"{path} has format version {version}, and this fsdbench reads "
            f"versions up to {FORMAT_VERSION}. Upgrade fsdbench."
        )
    try:
        header = Header.model_validate(saved)
        estimator = create(header.estimator, **header.options)
    except ValidationError as error:
        fault = error.errors()[0]
        raise FsdError(f"{path} is damaged at {fault['loc'][0]!r}: {fault['msg']}.") from error
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error} Is a plugin not loaded yet?") from error
    require_module(model, "model")
    weights, dtype = under("anchor/", tensors), getattr(torch, header.dtype)
    # Earlier releases saved a wrapped anchor under its wrapper's names.
    model = model if weights.keys() & tensors_of(model).keys() else unwrapped(model)
    anchor = frozen_copy(model, header.shared)
    try:
        own = tensors_of(anchor)
        for name, expected in header.shared.items():
            if name not in own or checksum({"": own.pop(name)}) != expected:
                raise FsdError(
                    f"It shares {name!r} with the model that it was fitted on, and this model's "
                    "is missing, or has other values or another dtype."
                )
        require_same_shapes(weights, own)
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(weights[name])
        _require_same_function(header, anchor)
    except FsdError as error:
        raise FsdError(f"Cannot load {path}: {error}") from error
    state = _moved_state(estimator, under("state/", tensors), dtype, anchor)
    kept = ("distance", "seed", "count", "input_shape", "calls", "selection", "spans", "scale")
    fields = {name: getattr(header, name) for name in kept}
    fields |= {"shared": tuple(header.shared), "frozen": frozen_part(model)}
    summary = Summary(estimator, state, anchor, **fields)
    summary._require_independent(model)
    return summary


def _require_same_function(header: Header, anchor: nn.Module) -> None:
    advice = (
        "Pass a model of the architecture that the summary was fitted on, with its adapters and "
        "other switches as they were then."
    )
    if header.signature is None:
        if cause := differences(header.settings, described(anchor)):
            raise FsdError(f"The model's settings are not the anchor's: {cause}. {advice}")
        return
    found, dtypes = _outputs(header, anchor), (getattr(torch, header.dtype), placement(anchor)[0])
    if not disagree(header.signature, found, ROUNDING, *dtypes):
        return
    if not disagree(header.signature, found, _TEN_BITS, *dtypes):
        if header.dtype == "float32" and header.format_version == 1:
            return
        if torch.float32 in dtypes and _is_rounding(header, anchor, found):
            return
        advice += (
            " If it is that model, this device rounds differently: load the summary on the kind "
            "of device that saved it and move it with summary.to(...), or fit again."
        )
    raise FsdError(
        f"With the anchor's weights, the model does not give the anchor's outputs. {advice}"
    )


def _outputs(header: Header, anchor: nn.Module) -> list[float] | None:
    view = header.selection.view(anchor)
    if header.format_version == 1:
        return first_outputs(view, header.input_shape or ())
    return signature(view, header.spans, header.selection.parts)


def _is_rounding(header: Header, anchor: nn.Module, found: list[float] | None) -> bool:
    """Whether this network magnifies float32's rounding to about the size of the disagreement."""
    twin = frozen_copy(anchor).cpu()
    exact, rounded = (_outputs(header, twin.to(dtype)) for dtype in (torch.float64, torch.float32))
    if not (exact and rounded and found and header.signature):
        return False
    return math.dist(header.signature, found) <= 8 * math.dist(exact, rounded)
