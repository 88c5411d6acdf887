"""Reading what the user chose: estimators, plugins, seeds and the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fsdbench.estimators import FsdError, available
from fsdbench.estimators.basics.options import split_specs
from fsdbench.estimators.basics.plugins import broken_plugins, load_plugin
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.specs import read_method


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
