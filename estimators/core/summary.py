"""A fitted estimator: calling it, sizing it, moving it, saving it and loading it."""

import copy
import numbers
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from fsdbench.estimators.basics.archive import archive_bytes, checksum, is_foreign, write_archive
from fsdbench.estimators.basics.errors import FsdError, Unsupported, is_interruption
from fsdbench.estimators.basics.footprint import nbytes_beyond, nbytes_of
from fsdbench.estimators.basics.options import Option, options_of
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.catalog import name_of
from fsdbench.estimators.core.interface import Context, Estimator, State
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.signature import Span, Spans, made_up_inputs
from fsdbench.estimators.core.watch import ModelWatch, ValueWatch
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.checks import require_comparable
from fsdbench.estimators.networks.copies import LeftOutOfAnchors, frozen_copy, require_independent
from fsdbench.estimators.networks.handling import (
    placement,
    require_finite,
    require_module,
    tensors_of,
)
from fsdbench.estimators.networks.modes import (
    LOCK,
    WithoutAutocast,
    evaluating,
    has_wrapped_forward,
)
from fsdbench.estimators.networks.settings import described
from fsdbench.estimators.networks.sharing import Shared, shareable
from fsdbench.estimators.networks.survey import Survey
from fsdbench.estimators.networks.wrappers import require_whole, unwrapped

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

    def __post_init__(self) -> None:
        self.name = name_of(self.estimator)
        self._only_runs = shares_passes(self.estimator) and not self.estimator.blind_to_activations
        if self.spans is None and self.input_shape is not None and self.selection.parts is None:
            self.spans = (Span(self.input_shape, "float64"),)
        self._context: Context
        self._accepted: object
        """The layout of the last model that was found to suit the anchor."""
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
            survey = self._survey(model)
            context = self._context_for(survey, draw)
            anchor, view = self.selection.view(self.anchor), self._view(survey)
            modules = survey.modules if view is survey.model else None
            with evaluating(view, context.device, modules), self._running_anchor():
                estimate = partial(self.estimator.estimate, self.state, anchor, view, context)
                value: object = self._models.observed(estimate, survey.model)
            if not isinstance(value, Tensor) or value.ndim != 0:
                got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise FsdError(f"{self.name}: estimate must return a 0-dim tensor, not {got}.")
            if draw is None:
                self.calls += 1
            return self._finished(value, model)

    def context_for(self, model: nn.Module, draw: int | None) -> Context:
        """The context of a call.

        Args:
            model: As in a call.
            draw: The call's number. None: the next.
        """
        return self._context_for(self._survey(model), draw)

    def _context_for(self, survey: Survey, draw: int | None) -> Context:
        if draw is not None and (not isinstance(draw, numbers.Integral) or draw < 0):
            raise FsdError(f"draw must be a whole number from 0 up, not {draw!r}.")
        self._require_fitting(survey)
        return replace(self._context, draw=self.calls if draw is None else int(draw))

    def _survey(self, model: nn.Module, earlier: Survey | None = None) -> Survey:
        """`earlier` is another summary's in the same call, and usually serves this one too."""
        require_module(model, "model")
        model = self._inner(model)
        return earlier if earlier is not None and earlier.model is model else Survey(model)

    def _require_fitting(self, survey: Survey) -> None:
        if survey.layout != self._accepted:
            remedy, expected = "Move the summary with summary.to(...).", self._context.device
            if not self._only_runs:
                require_whole(survey.model, self.name)
                require_comparable(self.anchor, survey.model, remedy)
            elif (device := survey.placement[1]) != expected:
                raise FsdError(f"The model is on {device}, and the anchor on {expected}. {remedy}")
        self._accepted = survey.layout
        with LOCK:
            self._shared.require_unchanged()
            self._models.check(survey)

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
        return nbytes_beyond(self._context.cache, [self.state, tensors_of(self.anchor)])

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Change device or floating-point dtype in place.

        Args:
            *args: Those of `Module.to`.
            **kwargs: Likewise.
        """
        self._shared.require_unchanged(thorough=True)
        self._models.require_same_anchor()
        try:
            with torch.inference_mode(False):
                anchor = frozen_copy(self.anchor, self.shared).to(*args, **kwargs)
        except (AssertionError, RuntimeError, TypeError) as error:
            if is_interruption(error):
                raise
            raise FsdError(f"Cannot move the summary: {error}") from error
        self._adopt(follow(self.estimator, self.state, self._context.dtype, anchor), anchor)
        return self

    def with_anchor(self, anchor: nn.Module) -> "Summary":
        """A summary of the same inputs, for an estimator whose state holds for any anchor.

        Args:
            anchor: The network to measure from. It is copied.
        """
        if not self.estimator.inputs_only:
            raise Unsupported(f"{self.name} describes its anchor too, so it must be fitted again.")
        require_module(anchor, "anchor")
        anchor = self._inner(anchor)
        require_comparable(self.anchor, anchor, "Move the summary with summary.to(...).")
        require_finite(anchor, "anchor")
        shared = tuple(shareable(anchor)) if self.shared else ()
        frozen, context = frozen_copy(anchor, shared), replace(self._context, stream="summarize")
        old, new = map(self.selection.view, (self.anchor, frozen))
        with torch.inference_mode(False), evaluating(old, context.device):
            state = self.estimator.for_anchor(self.state, old, new, context)
        summary = replace(self, state=state, anchor=frozen, shared=shared)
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

    def _as_bytes(self) -> bytes:
        return archive_bytes(*self._contents())

    def _contents(self) -> tuple[State, dict[str, Any]]:
        self._shared.require_unchanged(thorough=True)
        whole = tensors_of(self.anchor)
        tensors = {f"state/{name}": tensor for name, tensor in self.state.items()}
        tensors |= {f"anchor/{name}": tensor for name, tensor in self._own_tensors().items()}
        header = Header(
            estimator=self.name,
            options=self.options,
            distance=self.distance,
            dtype=str(self._context.dtype).removeprefix("torch."),
            seed=self.seed,
            count=self.count,
            calls=self.calls,
            input_shape=self.input_shape,
            signature=self._models.signature,
            settings={} if self._models.signature else described(self.anchor),
            spans=self.spans,
            selection=self.selection,
            scale=self.scale,
            shared={name: checksum({"": whole[name]}) for name in self.shared},
        )
        return tensors, header.model_dump()

    def _own_tensors(self) -> State:
        shared = set(self.shared)
        return {name: t for name, t in tensors_of(self.anchor).items() if name not in shared}

    def _inner(self, model: nn.Module) -> nn.Module:
        """Without its wrappers, unless the anchor is from a file that has their names."""
        return model if unwrapped(self.anchor) is not self.anchor else unwrapped(model)

    def _view(self, survey: Survey) -> nn.Module:
        is_other = self._only_runs and (
            type(survey.model) is not type(self.anchor)
            or survey.placement[0] != self._context.dtype
        )
        return self.selection.view(survey.model, always=is_other)

    def _finished(self, value: Tensor, model: nn.Module) -> Tensor:
        self._values.check(value, model, self.name)
        return value if self.scale == 1 else value * self.scale

    def _draw_as(self, rank: int) -> None:
        """Each process of a distributed run gets random numbers of its own."""
        seed = derive_seed(self.seed, "rank", rank) if rank else self.seed
        if seed != self._context.seed:
            self._context.cache.pop("pool", None)
            self._context, self._placed = replace(self._context, seed=seed), object()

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
            models = ModelWatch(anchor, self.selection, self.spans, self.estimator)
        if not isinstance(cache, dict):
            raise FsdError(f"{self.name}: prepare must return a dict, not {type(cache).__name__}.")
        self.state, self.anchor, self._models, self._values = state, anchor, models, ValueWatch()
        self._context = replace(context, stream="call", cache=dict(cache))
        self._shared = Shared(anchor, self.shared)
        self._accepted = None
        self._placed = object()
        """Is replaced whenever earlier draws no longer serve."""
        self._wrapped = has_wrapped_forward(anchor.modules())

    def _restarted(self, estimator: Estimator, seed: int) -> "Summary":
        """With other `samples` and random numbers. It shares a cache that is lasting."""
        twin = copy.copy(self)
        twin.estimator, twin.seed, twin.calls = estimator, seed, 0
        twin._context = replace(self._context, seed=seed, cache=dict(self._context.cache))
        return twin

    def _running_anchor(self) -> AbstractContextManager[object]:
        """What `evaluating` would still do for the anchor, which is always in eval mode."""
        return WithoutAutocast() if self._wrapped else nullcontext()

    def _require_independent(self, original: nn.Module) -> None:
        if self.spans is not None and self._models.signature is not None:
            view = self.selection.view(self.anchor)
            with evaluating(view, self._context.device):
                inputs = made_up_inputs(view, self.spans, self.selection.parts)
                require_independent(view, original, inputs)


def follow(estimator: Estimator, state: State, old_dtype: torch.dtype, anchor: nn.Module) -> State:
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
