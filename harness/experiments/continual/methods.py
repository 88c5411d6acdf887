"""A method as it enters continual learning: an estimator or a learner, with all its options."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fsdbench.estimators import FsdError, Unsupported, available, create
from fsdbench.estimators.basics.options import Option, build, format_options, options_of, parse_spec
from fsdbench.estimators.basics.plugins import broken_plugins
from fsdbench.harness.architectures import NETWORKS
from fsdbench.harness.engine.plugins import restore, snapshot
from fsdbench.harness.experiments import CONTROLS
from fsdbench.harness.identity.sources import source_digest
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Learner
from fsdbench.harness.learners.penalized import Penalized, PenaltyOptions
from fsdbench.harness.planning.methods import Method

TUNED = ("strength", "distance", "temperature")
"""The options that a search sets."""

# Options of every method that are no fields of a learner.
_EXTRAS = ("network", "variant")
# The options that mean the same in every estimator that has them, plugins included.
_COMMON = ("size", "budget", "samples", "reuse")


def read_method(spec: str, plugins: Sequence[Path] = ()) -> Method:
    """`Method.from_spec`, for learners, controls and the options of continual learning too.

    An estimator's own names come first, both for itself and for its options.
    """
    name, written = parse_spec(spec)
    estimators = available()
    LEARNERS.discover()
    if name not in estimators and name in CONTROLS:
        if written:
            raise FsdError(f"{name} takes no options.")
        return Method.control(name)
    if name not in estimators and name not in LEARNERS:
        unknown = FsdError.unknown("estimator", name, {*estimators, *LEARNERS, *CONTROLS})
        raise FsdError(" ".join([str(unknown), *broken_plugins()]))
    kind = PenaltyOptions if name in estimators else LEARNERS.find(name)
    theirs = _names(estimators[name]) if name in estimators else []
    known = [*theirs, *_names(kind), *_EXTRAS]
    if unknown_keys := [key for key in written if key not in known]:
        raise FsdError.unknown(f"{name} option", unknown_keys[0], set(known))
    own = {key: written.pop(key) for key in theirs if key in written}
    learning: dict[str, Option] = {key: written.pop(key) for key in _EXTRAS if key in written}
    if "network" in learning:
        NETWORKS.find(str(learning["network"]))
    if "strength" in written and name not in estimators and not LEARNERS.find(name).penalized:
        raise FsdError(f"{name} has no penalty, so it takes no strength.")
    # A temperature may get its distance from `--distance`, later.
    assumed = {"distance": "kl"} if name in estimators else {}
    checked = options_of(build(name, kind, assumed | written))
    learning |= {key: checked[key] for key in written}
    if name not in estimators:
        return Method(name, {}, source_digest(kind), learning=learning, is_learner=True)
    method = Method.from_spec(f"{name}[{format_options(own)}]", plugins)
    return dataclasses.replace(method, learning=learning)


@dataclass(frozen=True)
class ConfiguredMethod:
    method: Method
    """For an estimator, its `options` are those that the profile gives it here."""
    options: dict[str, Option]
    """The learner's. Those in `TUNED` are there only if they were set."""
    network: str | None

    @classmethod
    def of(cls, method: Method, shared: Mapping[str, Any], own: Mapping[str, Any]) -> Self:
        """Options come from the user, else from `own`, else from `shared` where they apply."""
        kind = LEARNERS.find(method.name) if method.is_learner else PenaltyOptions
        offered = {key: shared[key] for key in _COMMON if key in shared} | dict(own)
        theirs = {key: value for key, value in offered.items() if key in method.options}
        method = dataclasses.replace(method, options=method.options | theirs | method.written)
        # To a learner, `samples` are draws of weights, not rows.
        given = {key: shared[key] for key in _names(kind) if key in shared and key != "samples"}
        given |= {key: own[key] for key in own if key not in method.options} | method.learning
        if "epochs" in method.learning and "least_steps" not in method.learning:
            given.pop("least_steps", None)
        network, _ = (given.pop(key, None) for key in _EXTRAS)
        options = options_of(build(method.name, kind, given))
        kept = {key: value for key, value in options.items() if key in given or key not in TUNED}
        return cls(method, kept, network)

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

    def learner(self, **changes: Any) -> Learner:
        method = self.method
        options: dict[str, Any] = self.options | changes
        if method.is_learner:
            return LEARNERS.find(method.name)(**options)
        if method.name in LEARNERS:  # It would be set beside that learner's published numbers.
            raise Unsupported(f"{method.name} is also a learner's name. Give the plugin another.")
        restore(snapshot(method.plugins))
        return Penalized(estimator=create(method.name, **method.options), **options)


def _names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
