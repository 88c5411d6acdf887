"""Reading `name[key=value,...]`, where the name is an estimator's, a learner's or a control's."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdbench.estimators import FsdError, available
from fsdbench.estimators.basics.options import Option, build, format_options, options_of, parse_spec
from fsdbench.estimators.basics.plugins import broken_plugins
from fsdbench.estimators.basics.registry import is_built_in
from fsdbench.harness.architectures import NETWORKS
from fsdbench.harness.identity.code import Code
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.penalized import PenaltyOptions
from fsdbench.harness.planning.experiment import controls
from fsdbench.harness.planning.methods import Method

EXTRAS = ("network", "variant")
"""Options of every method in continual learning that are no fields of a learner."""


def read_method(spec: str, plugins: Sequence[Path] = ()) -> Method:
    """An estimator comes first, both for the name and for the names of options."""
    name, written = parse_spec(spec)
    estimators, learners = available(), LEARNERS.available()
    if name in estimators:
        theirs = option_names(estimators[name])
        options = {key: written.pop(key) for key in theirs if key in written}
        # A temperature may get its distance from `--distance`, later.
        learning = _learning(name, PenaltyOptions, written, {"distance": "kl"}, theirs)
        method = Method.from_spec(f"{name}[{format_options(options)}]", plugins)
        return dataclasses.replace(method, learning=learning)
    if name in learners:
        kind = learners[name]
        if "strength" in written and not kind.penalized:
            raise FsdError(f"{name} has no penalty, so it takes no strength.")
        return Method(
            name,
            {},
            Code.of(kind),
            plugins=tuple(plugins),
            learning=_learning(name, kind, written, {}, []),
            is_built_in=is_built_in(kind),
            is_learner=True,
        )
    if name not in controls():
        unknown = FsdError.unknown("estimator", name, {*estimators, *learners, *controls()})
        raise FsdError(" ".join([str(unknown), *broken_plugins()]))
    if written:
        raise FsdError(f"{name} takes no options.")
    return Method.from_control(controls()[name])


def option_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _learning(
    name: str, kind: Any, written: dict[str, Any], assumed: dict[str, Any], others: list[str]
) -> dict[str, Option]:
    """The checked options for continual learning. `others` are suggested for a misspelt one."""
    known = {*others, *option_names(kind), *EXTRAS}
    if unknown := [key for key in written if key not in known]:
        raise FsdError.unknown(f"{name} option", unknown[0], known)
    extras = {key: written.pop(key) for key in EXTRAS if key in written}
    if "network" in extras:
        NETWORKS.find(str(extras["network"]))
    checked = options_of(build(name, kind, assumed | written))
    return extras | {key: checked[key] for key in written}
