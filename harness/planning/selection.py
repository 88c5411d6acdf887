"""Finding what the user chose: plugins, methods and the device.

A method is written `name[key=value,...]`, where the name is an estimator's, a learner's or a
control's. `key=a|b` stands for a method with each value. From Python, a method may also be an
estimator or its class.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsdbench.estimators import Estimator, FsdError, available, register
from fsdbench.estimators.basics.options import (
    Option,
    build,
    options_of,
    parse_spec,
    split_specs,
    swept_specs,
)
from fsdbench.estimators.basics.plugins import broken_plugins, load_plugin
from fsdbench.estimators.basics.registry import is_built_in, origin_of
from fsdbench.harness.architectures import NETWORKS
from fsdbench.harness.identity.code import Code
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.penalized import PenaltyOptions
from fsdbench.harness.planning.experiment import controls
from fsdbench.harness.planning.methods import Method


@dataclass(frozen=True)
class Plugins:
    loaded: list[Path]
    failures: list[str]
    """`--plugin` files that failed. These were asked for, so they make the exit status 1."""
    warnings: list[str]
    """Installed plugins that failed."""

    @property
    def messages(self) -> list[str]:
        return [*self.warnings, *self.failures]


def load_plugins(paths: Sequence[Path]) -> Plugins:
    """A file that fails to import is named and costs the others nothing."""
    plugins = Plugins([], [], broken_plugins())
    for path in paths:
        if not path.is_file():
            raise FsdError(f"There is no plugin file {path}.")
        try:
            load_plugin(path)
        except FsdError as error:
            plugins.failures.append(str(error))
        else:
            plugins.loaded.append(path.resolve())
    return plugins


def choose_methods(
    given: Iterable[Any] | None, plugins: Sequence[Path] = (), learners: bool = False
) -> list[Method]:
    """Each of them once. A text may list several, with commas between. With None, every one."""
    if given is None:
        given = [*available(), *(LEARNERS.available() if learners else ())]
    read, methods = read_method if learners else Method.from_spec, []
    for one in given:
        if isinstance(one, str):
            specs = [spec for text in split_specs(one) for spec in swept_specs(text)]
            methods += [read(spec, plugins) for spec in specs]
        else:
            methods.append(_from_python(one, plugins))
    if not methods:
        raise FsdError("The list of estimators is empty. `fsdbench list` shows them.")
    return list({method.label: method for method in methods}.values())


def _from_python(given: Any, plugins: Sequence[Path]) -> Method:
    """From an estimator or its class. A class that is not registered gets its own name."""
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, Estimator):
        raise FsdError(f"estimators takes names and subclasses of Estimator, not {given!r}.")
    known = (name for name, other in available().items() if origin_of(other) == origin_of(kind))
    register(name := next(known, kind.__name__))(kind)
    usual = options_of(kind())
    options = usual if given is kind else options_of(given)
    changed = {key: value for key, value in options.items() if value != usual[key]}
    return Method.of(name, changed, plugins)


def require_device(device: str) -> None:
    index = int(device.partition(":")[2] or 0)
    if device != "cpu" and index >= (count := torch.cuda.device_count()):
        raise FsdError(f"The device {device} is not available: torch sees {count} GPUs.")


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
        return dataclasses.replace(Method.of(name, options, plugins), learning=learning)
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
