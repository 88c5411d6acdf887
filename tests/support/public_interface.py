"""The public interface as data. `python public_interface.py` prints a fixture for a release."""

import dataclasses
import inspect
import json

import typer

import fsdbench.datasets
import fsdbench.estimators
import fsdbench.reports
from fsdbench.harness import cli
from fsdbench.harness.architectures import NETWORKS, register_network


def exported():
    """By full name: what the packages export, and the public members of those classes."""
    found = {"register_network": register_network}
    for package in (fsdbench.estimators, fsdbench.datasets, fsdbench.harness, fsdbench.reports):
        for name in package.__all__:
            found[name] = value = getattr(package, name)
            for base in reversed(getattr(value, "__mro__", ())):
                if base.__module__.startswith("fsdbench."):
                    members = {**vars(base).get("__annotations__", {}), **vars(base)}
                    public = [key for key in members if key[0] != "_" or key == "__call__"]
                    found |= {f"{name}.{key}": getattr(value, key, None) for key in public}
    return found


def facts():
    """One line for each name, argument, option and flag. A later release only adds lines."""
    for name, value in exported().items():
        yield name
        if inspect.isfunction(value) or inspect.ismethod(value) or dataclasses.is_dataclass(value):
            for place, argument in enumerate(inspect.signature(value).parameters.values()):
                yield f"{name}({argument.name})"
                if argument.kind is argument.POSITIONAL_OR_KEYWORD:
                    yield f"{name}({argument.name}) is argument {place}"
                if argument.default is not argument.empty:
                    yield f"{name}({argument.name}={argument.default!r})"
    for name, kind in fsdbench.estimators.available().items():
        yield f"{name} is {kind.__module__}.{kind.__name__}"
        yield from (f"{name}[{f.name}={f.default!r}]" for f in dataclasses.fields(kind))
    yield from (f"--dataset {name}" for name in fsdbench.datasets.DATASETS)
    yield from (f"--network {name}" for name in NETWORKS)
    app = inspect.getmodule(cli.main).app
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            default = flag.default or "off"
            yield from (f"fsdbench {name} {word}, by default {default}" for word in flag.opts)


if __name__ == "__main__":
    print(json.dumps(sorted(facts()), indent=0))
