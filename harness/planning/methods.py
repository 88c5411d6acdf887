"""A method as a run asks for it: a name and options that travel to worker processes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Estimator, Summary, create, fit
from fsdbench.estimators.basics.options import Option, format_options, options_of, parse_spec
from fsdbench.estimators.basics.registry import is_built_in
from fsdbench.estimators.core.interface import ESTIMATORS
from fsdbench.estimators.distances import DISTANCES
from fsdbench.harness.engine.jobs import STEP_ROWS
from fsdbench.harness.engine.worker import load_sources, plugin_sources
from fsdbench.harness.identity.code import FIRST_VERSION, Code


class Control:
    """A method that is neither estimator nor learner. The experiments that list it run it."""

    name: ClassVar[str]
    keeps_examples: ClassVar[bool] = False


@dataclass(frozen=True)
class Method:
    name: str
    options: dict[str, Option]
    """All of the estimator's options."""
    code: Code = field(default_factory=Code)
    # The rest has no bearing on the numbers, and so stays out of job keys.
    written: dict[str, Option] = field(default_factory=dict, compare=False)
    """The options that the user set."""
    keeps_examples: bool | None = field(default=None, compare=False)
    plugins: tuple[Path, ...] = field(default=(), compare=False)
    learning: dict[str, Option] = field(default_factory=dict, compare=False)
    """The options that the user set for continual learning."""
    is_built_in: bool = field(default=True, compare=False)
    is_learner: bool = field(default=False, compare=False)
    control: type[Control] | None = field(default=None, compare=False)
    definition: type[Estimator] | None = field(default=None, compare=False)
    """A user's class. One from a notebook has no file, and so travels to the workers with this."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self.definition is not None:
            ESTIMATORS.add(self.name, self.definition)

    @classmethod
    def from_control(cls, control: type[Control]) -> Self:
        """Its code is that of the job that runs it."""
        return cls(control.name, {}, keeps_examples=control.keeps_examples, control=control)

    @classmethod
    def from_spec(cls, spec: str, plugins: Sequence[Path] = ()) -> Self:
        """An estimator's method, from text such as `bgln-s[samples=64]`."""
        return cls.of(*parse_spec(spec), plugins)

    @classmethod
    def of(cls, name: str, written: Mapping[str, Option], plugins: Sequence[Path] = ()) -> Self:
        """An estimator's method, from its name and the options that the user set."""
        estimator = create(name, **written)
        options = options_of(estimator)
        usual = [
            key for key in estimator.later_options if options[key] == getattr(type(estimator), key)
        ]
        return cls(
            name,
            {key: value for key, value in options.items() if key not in usual},
            Code.of(type(estimator)),
            {key: options[key] for key in written},
            estimator.keeps_examples,
            tuple(plugins),
            is_built_in=is_built_in(type(estimator)),
            definition=None if is_built_in(type(estimator)) else type(estimator),
        )

    @property
    def label(self) -> str:
        written = self.written | self.learning
        return f"{self.name}[{format_options(written)}]" if written else self.name

    @property
    def only_learns(self) -> bool:
        """Whether it has no place outside continual learning."""
        return self.is_learner or bool(self.learning)

    @property
    def estimator_class(self) -> type[Estimator]:
        return ESTIMATORS.find(self.name)

    def source(self, *distances: object) -> str:
        """The lasting identity of its code, and of the code of any of these that is a distance."""
        kinds = [kind for name, kind in DISTANCES.available().items() if name in distances]
        changed = {Code.of(kind).identity for kind in kinds} - {FIRST_VERSION}
        return "+".join([self.code.identity, *sorted(changed)])

    def with_samples(self, samples: int) -> Self:
        """With an experiment's `samples`, if the estimator has that option and the user left it."""
        if "samples" not in self.options or "samples" in self.written:
            return self
        return dataclasses.replace(self, options={**self.options, "samples": samples})

    def augmented(self) -> Self:
        """With `augment`, if the estimator has that option and the user left it."""
        is_estimator = self.control is None and not self.is_learner
        if (
            not is_estimator
            or "augment" in self.written
            or not hasattr(self.estimator_class, "augment")
        ):
            return self
        return dataclasses.replace(self, options={**self.options, "augment": True})

    def estimator(self) -> Estimator:
        """An experiment measures the error, so a fit is not refused for it unless the user asks."""
        load_sources(plugin_sources(self.plugins))
        estimator = create(self.name, **self.options)
        return estimator if "max_factor" in self.written else estimator.accepting_any_error()

    def fit(self, anchor: nn.Module, data: Examples | Tensor, distance: str, seed: int) -> Summary:
        return fit(self.estimator(), anchor, data, distance=distance, seed=seed)

    def fit_cost(self, examples: int) -> float:
        """The cost of a fit on so many examples, in rows of plain training."""
        return self.estimator_class.fit_cost * examples

    def call_cost(self, examples: int = STEP_ROWS) -> float:
        """The cost of a value and its gradient. With `samples=None` it runs on all it keeps."""
        if isinstance(size := self.options.get("size"), int):
            examples = min(size, examples)
        samples, reuse = self.options.get("samples", STEP_ROWS), self.options.get("reuse")
        drawing = 1.5 / reuse if isinstance(reuse, int) else 0
        rows = samples if isinstance(samples, int) else examples
        return rows * (self.estimator_class.call_cost + drawing)
