"""Reading what the user chose: estimators, plugins, seeds and the device."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fsdbench.estimators import FsdError, available
from fsdbench.estimators.basics.options import (
    Option,
    build,
    format_options,
    options_of,
    parse_spec,
    split_specs,
)
from fsdbench.estimators.basics.plugins import broken_plugins, load_plugin
from fsdbench.estimators.basics.registry import is_built_in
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
    """Of `--plugin` files. These were asked for, so they make the exit status 1."""
    warnings: list[str]
    """Of installed plugins."""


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


def choose_methods(text: str | None, plugins: Plugins, learners: bool = False) -> list[Method]:
    """The methods in a comma-separated list, each once. With no list, every one."""
    specs = (
        [*available(), *(LEARNERS.available() if learners else ())]
        if text is None
        else split_specs(text)
    )
    if not specs:
        raise FsdError("The list of estimators is empty. `fsdbench list` shows them.")
    read = read_method if learners else Method.from_spec
    methods = (read(spec, plugins.loaded) for spec in specs)
    return list({method.label: method for method in methods}.values())


def parse_seeds(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 for part in parts):
        raise FsdError(f"--seeds lists whole numbers from 0 up, such as 20,21; got {text!r}.")
    return sorted({int(part) for part in parts})


def parse_device(text: str, elsewhere: bool = False) -> str:
    """`elsewhere`: the jobs run on other machines, so this one need not have the device."""
    kind, colon, index = text.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise FsdError.unknown("device", text, ["cpu", "cuda", "cuda:0"])
    if kind == "cpu":
        return kind
    if not elsewhere and int(index or 0) >= (count := torch.cuda.device_count()):
        raise FsdError(f"The device {text} is not available: torch sees {count} GPUs.")
    return text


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
