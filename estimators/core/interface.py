"""What an estimator implements, what it is given, and the estimators by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.options import (
    build,
    parse_spec,
    require_bounds,
    require_plain_options,
)
from fsdbench.estimators.basics.precision import wide
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.basics.registry import METHOD_NAME, Registry
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches

State: TypeAlias = dict[str, Tensor]
Cache: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Context:
    """The surroundings of one call to an estimator."""

    distance: Distance
    """`distance(anchor_outputs, outputs)`, averaged over the batch."""
    dtype: torch.dtype
    device: torch.device
    seed: int
    stream: str
    """Keeps apart the random numbers of fitting, preparing, calls and pools."""
    draw: int = 0
    """The number of this call."""
    cache: Cache = field(default_factory=dict)
    """What `Estimator.prepare` returned."""

    def at(self, draw: int) -> "Context":
        """The context of the call with this number. It shares the cache."""
        dtype, device = self.dtype, self.device
        return Context(self.distance, dtype, device, self.seed, self.stream, draw, self.cache)

    @cached_property
    def generator(self) -> torch.Generator:
        """Random numbers on `device` that depend on the seed and the call's number alone."""
        seed = derive_seed(self.seed, self.stream, self.draw)
        return torch.Generator(self.device).manual_seed(seed)

    @property
    def has_drawn(self) -> bool:
        return "generator" in vars(self)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers from `generator`, in float32 or float64.

        They are drawn in float32 either way, so that a summary keeps its draws when it is cast.
        """
        drawn = torch.randn(
            shape, generator=self.generator, dtype=torch.float32, device=self.device
        )
        return drawn.to(wide(self.dtype))

    def uniform(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Numbers in [0, 1) from `generator`."""
        return torch.rand(shape, generator=self.generator, dtype=dtype, device=self.device)


class Term(NamedTuple):
    """One summary in a weighted sum of estimates."""

    state: State
    anchor: nn.Module
    context: Context
    weight: float


Sum: TypeAlias = Callable[[nn.Module], Tensor]
"""From a model to the weighted sum. It reads just the model's parameters."""


@dataclass(frozen=True)
class Estimator(ABC):
    """A way to estimate FSD from a summary of the data. A subclass's fields are its options."""

    version: ClassVar[int] = 1
    """Of a built-in estimator: raise it when its numbers change. A plugin needs none."""

    fit_cost: ClassVar[float] = 1
    """For `--dry-run`: the time of a fit, in epochs of plain training."""

    call_cost: ClassVar[float] = 1
    """For `--dry-run`: the time of a value and its gradient, in plain training steps."""

    keeps_examples: ClassVar[bool | None] = None
    """Whether the state holds training examples. None: the estimator makes no claim.

    False claims that no stored number is decided by fewer than ten different examples.
    """

    inputs_only: ClassVar[bool] = False
    """Whether the state describes the inputs alone, and so holds for any anchor."""

    wide_state: ClassVar[bool] = False
    """Whether the state's floating-point tensors are float32 when the network has 16 bits."""

    blind_to_activations: ClassVar[bool] = False
    """Whether it takes the anchor's activations for granted. A model with others is refused."""

    is_local: ClassVar[bool] = False
    """Whether it is an expansion at the anchor, so that `minimize` distrusts a distant minimum."""

    default_examples: ClassVar[float | None] = None
    """For an estimator with a `budget` in bytes: its default, in float32 examples."""

    samples_are_rows: ClassVar[bool] = False
    """Whether its option `samples` sets just the rows of a call, which old tasks can then share."""

    lasting_cache: ClassVar[bool] = False
    """Whether `prepare` depends on neither the seed nor `samples`, so that its work can be kept."""

    needs_data: ClassVar[bool] = True
    """False: `fit` takes None as the data, and `summarize` always gets `stand_in` in its place."""

    later_options: ClassVar[tuple[str, ...]] = ()
    """Options that earlier results lack. Tables leave them out while they have their defaults."""

    paper_memory: ClassVar[str | None] = None
    """The memory cost that the BGLN paper states for it, in the paper's symbols."""

    paper_datapoints: ClassVar[int | None] = None
    """What that paper's Figure 2 counts for a summary. None: it follows from the state."""

    def __post_init__(self) -> None:
        require_bounds(self)

    def accepting_any_error(self) -> Self:
        """A copy whose fit is never refused for its error, for a caller that measures that."""
        return self

    @abstractmethod
    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        """All that is kept of the data, as named tensors.

        Args:
            anchor: A frozen copy in eval mode. Call `anchor.requires_grad_()` for its gradients.
            data: Yields `(inputs, labels or None)`, and can be read any number of times.
            context: The distance, the device and the random numbers.
        """

    def stand_in(self, anchor: nn.Module, positions: float | None) -> Tensor:
        """A few inputs like those that it will run the networks on, if `needs_data` is false.

        Args:
            anchor: The caller's network. Do not change it.
            positions: How many count in an example of the data, on average. None without data.
        """
        raise NotImplementedError

    def follow_text(
        self, state: State, anchor: nn.Module, texts: Iterable[list[int]], context: Context
    ) -> State:
        """For an estimator that needs no data but was given some: the state that follows it.

        `texts` has each example's token ids, without padding.
        """
        return state

    def for_anchor(self, state: State, old: nn.Module, new: nn.Module, context: Context) -> State:
        """The state for `Summary.with_anchor`, if a part of it must follow the new anchor."""
        return state

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        """Working caches derived from the state, which `estimate` finds in `context.cache`.

        They are not saved, and are built again after loading or moving a summary.
        """
        return {}

    @abstractmethod
    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        """The FSD as a 0-dim tensor.

        Args:
            state: What `summarize` returned.
            anchor: The frozen anchor.
            model: The network to compare with it. Only call it or read its parameters.
            context: The distance, the call's number and random numbers, and the caches.
        """

    def inputs_for_check(self, state: State, anchor: nn.Module, context: Context) -> Tensor | None:
        """Inputs that stand for the data, from an estimator that only approximates the networks.

        An optimizer can exploit that, so `minimize` tries its result with the real ones on these.
        """
        return None

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        """A quicker way to the weighted sum of several summaries. None: each is estimated alone.

        A `Penalty` does not use a sum that draws random numbers, since it could not resume it.

        Args:
            terms: Their anchors have the same parameters, and may have different heads.
        """
        return None


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """The part of a state whose names begin with `prefix`, without it."""
    return {k.removeprefix(prefix): tensor for k, tensor in state.items() if k.startswith(prefix)}


ESTIMATORS: Registry[type[Estimator]] = Registry(
    "estimator", group="fsdbench.estimators", package="fsdbench.estimators", names=METHOD_NAME
)

Kind = TypeVar("Kind", bound=type[Estimator])

_ARGUMENTS_OF_FIT = ("distance", "temperature", "seed", "input_key", "label_key", "output_key")


def register(name: str) -> Callable[[Kind], Kind]:
    """Class decorator that adds an estimator.

    Args:
        name: What `fit` and `--estimators` call it.
    """
    if name == "none":
        raise FsdError("The name 'none' stands for training without a penalty. Choose another.")
    return ESTIMATORS.class_decorator(
        name, Estimator, lambda kind: require_plain_options(kind, _ARGUMENTS_OF_FIT)
    )


def available() -> dict[str, type[Estimator]]:
    """Every registered estimator, by name."""
    return ESTIMATORS.available()


def create(spec: str, /, **options: object) -> Estimator:
    """An estimator with checked options.

    Args:
        spec: Its name, or `name[key=value,...]`.
        **options: Further options.
    """
    name, written = parse_spec(spec)
    kind = ESTIMATORS.find(name)
    if twice := sorted(written.keys() & options.keys()):
        raise FsdError(f"The option {twice[0]!r} is given both in {spec!r} and as a keyword.")
    return build(name, kind, {**written, **options})


def name_of(estimator: Estimator) -> str:
    return ESTIMATORS.name_of(type(estimator))
