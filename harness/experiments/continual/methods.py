"""A method as it enters continual learning: an estimator or a learner, with all its options."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.options import Option, build, options_of
from fsdbench.harness.engine.costs import Cost, task_size
from fsdbench.harness.engine.plugins import restore, snapshot
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Learner
from fsdbench.harness.learners.penalized import Penalized, PenaltyOptions
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.specs import EXTRAS, option_names

TUNED = ("strength", "distance", "temperature")
"""The options that have no default here, since a search sets them."""

AUTHORS = "authors"
"""The variant that has a method's published settings."""

# Left out of the tables unless they are set, so that rows from before they existed still match.
_UNLISTED = ("reduction", "keep_adam")

# The options that mean the same in every estimator that has them, plugins included.
_COMMON = ("size", "budget", "samples", "reuse")


@dataclass(frozen=True)
class ConfiguredMethod:
    method: Method
    """For an estimator, its `options` are those that the profile gives it here."""
    options: dict[str, Option]
    """The learner's. Those in `TUNED` are there only if they were set."""
    network: str | None
    fixed: tuple[str, ...] = ()
    """Those of `lr` and `epochs` that the user has set, and a search must leave."""
    authors: "ConfiguredMethod | None" = None
    """The same with its authors' settings, if they are known and the user has set none of them."""

    @classmethod
    def of(cls, method: Method, shared: Mapping[str, Any], specific: Mapping[str, Any]) -> Self:
        """Options come from the user, else from `specific`, else from `shared` where they apply."""
        kind = LEARNERS.find(method.name) if method.is_learner else PenaltyOptions
        # TOML has no None.
        specific = {k: None if v == "none" and k != "decay" else v for k, v in specific.items()}
        offered = {key: shared[key] for key in _COMMON if key in shared} | dict(specific)
        theirs = {key: value for key, value in offered.items() if key in method.options}
        method = dataclasses.replace(method, options=method.options | theirs | method.written)
        method = method.augmented() if shared.get("augment") else method
        # To a learner, `samples` are draws of weights, not rows.
        given = {
            key: shared[key] for key in option_names(kind) if key in shared and key != "samples"
        }
        given |= {
            key: specific[key] for key in specific if key not in method.options
        } | method.learning
        if "epochs" in method.learning and "least_steps" not in method.learning:
            given.pop("least_steps", None)
        network, _ = (given.pop(key, None) for key in EXTRAS)
        options = options_of(build(method.name, kind, given))
        unset = {*TUNED, *_UNLISTED} - given.keys()
        kept = {key: value for key, value in options.items() if key not in unset}
        return cls(method, kept, network, tuple(sorted({"lr", "epochs"} & method.learning.keys())))

    def with_schedule(self, lr: float | None, epochs: int | None) -> Self:
        """Where given. `least_steps` keeps its proportion to the epochs."""
        options: dict[str, Any] = dict(self.options)
        if lr is not None:
            options["lr"] = lr
        if epochs is not None:
            least = math.ceil(options["least_steps"] * epochs / options["epochs"])
            options |= {"epochs": epochs, "least_steps": least}
        return dataclasses.replace(self, options=options)

    @property
    def is_penalized(self) -> bool:
        return not self.method.is_learner or LEARNERS.find(self.method.name).penalized

    @property
    def shown(self) -> Method:
        """The method as the tables have it, with the options of both kinds."""
        network = {} if self.network is None else {"network": self.network}
        return dataclasses.replace(
            self.method, options=self.options | network | self.method.options
        )

    @property
    def shown_if_searched(self) -> Method:
        """Without the schedule, which is not known until the search has ended."""
        unknown = {"lr", "epochs"} - {*self.fixed, *self.method.options}
        options = {key: value for key, value in self.shown.options.items() if key not in unknown}
        return dataclasses.replace(self.method, options=options)

    def learner(self, **changes: Any) -> Learner:
        method = self.method
        options: dict[str, Any] = self.options | changes
        if method.is_learner:
            restore(snapshot(method.plugins))
            return LEARNERS.find(method.name)(**options)
        if method.name in LEARNERS:  # It would be set beside that learner's published numbers.
            raise Unsupported(f"{method.name} is also a learner's name. Give the plugin another.")
        return Penalized(estimator=method.estimator(), **options)

    def cost(self, setup: ContinualSetup, epoch_share: float = 1) -> Cost:
        """Of learning all the tasks, with this share of its epochs."""
        method, options, total = self.method, dict[str, Any](self.options), 0.0
        epochs, batch = math.ceil(epoch_share * options["epochs"]), options["batch_size"]
        for old_tasks in range(setup.scenario.tasks):
            size = min(task_size(setup.data, old_tasks + 1), setup.max_examples or math.inf)
            rows = max(epochs * size, options["least_steps"] * batch)
            if method.is_learner:
                kind, draws = LEARNERS.find(method.name), (1 + (options.get("samples") or 1)) / 2
                total += rows * (kind.step_cost * draws + kind.old_task_cost * old_tasks)
            else:
                # The old tasks' samples share one pass.
                visits = 1 if "samples" in method.options else options["visits"] or old_tasks
                penalty = min(old_tasks, visits) * method.call_cost() / batch
                total += rows * (1 + penalty) + method.fit_cost(int(size))
        return Cost(total, setup.data, setup.architecture)
