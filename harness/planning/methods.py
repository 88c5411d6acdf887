"""An estimator as a run asks for it: a name and options that travel to worker processes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Summary, available, create, fit
from fsdbench.estimators.basics.options import Option, format_options, options_of, parse_spec
from fsdbench.harness.engine.plugins import restore, snapshot
from fsdbench.harness.experiments import CONTROLS, LEARNING
from fsdbench.harness.identity.sources import source_digest


@dataclass(frozen=True)
class Method:
    name: str
    options: dict[str, Option]
    """All of the estimator's options."""
    source: str
    # The rest has no bearing on the numbers, and so stays out of job keys.
    written: dict[str, Option] = dataclasses.field(default_factory=dict, compare=False)
    """The options that the user set."""
    keeps_examples: bool | None = dataclasses.field(default=None, compare=False)
    plugins: tuple[Path, ...] = dataclasses.field(default=(), compare=False)
    learning: dict[str, Option] = dataclasses.field(default_factory=dict, compare=False)
    """The options that the user set for continual learning."""
    is_learner: bool = dataclasses.field(default=False, compare=False)
    is_control: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def control(cls, name: str) -> Self:
        """One of `CONTROLS`. Its code is that of the job that runs it."""
        return cls(name, {}, "", keeps_examples=name in ("pbrf", "cg"), is_control=True)

    @classmethod
    def from_spec(cls, spec: str, plugins: Sequence[Path] = ()) -> Self:
        name, written = parse_spec(spec)
        estimator = create(spec)
        options = options_of(estimator)
        return cls(
            name,
            options,
            source_digest(available()[name]),
            {key: options[key] for key in written},
            estimator.keeps_examples,
            tuple(plugins),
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
    def is_built_in(self) -> bool:
        if self.is_learner or self.is_control:
            return True
        return available()[self.name].__module__.startswith("fsdbench.")

    def takes_part_in(self, experiment: str) -> bool:
        if self.is_control:
            return experiment in CONTROLS[self.name][0]
        return experiment in LEARNING or not self.only_learns

    def with_samples(self, samples: int) -> Self:
        """With an experiment's `samples`, if the estimator has that option and the user left it."""
        if "samples" not in self.options or "samples" in self.written:
            return self
        return dataclasses.replace(self, options={**self.options, "samples": samples})

    def fit(self, anchor: nn.Module, data: Examples | Tensor, distance: str, seed: int) -> Summary:
        restore(snapshot(self.plugins))
        return fit(create(self.name, **self.options), anchor, data, distance=distance, seed=seed)
