"""The commands `baseline` and `compare`. Each imports what it needs when it runs."""

import math
import traceback
from pathlib import Path
from typing import Annotated

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import require_writable
from fsdbench.harness.cli.commands import heavy_imports
from fsdbench.harness.terminal import show


def baseline(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The baseline, as JSON.")],
    estimators: Annotated[
        str | None,
        typer.Option(help="Default: those in FILE, and all plugins, or else all built-in ones."),
    ] = None,
    plugin: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Registers methods. Repeatable.")
    ] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Write the changes to FILE.")] = False,
) -> None:
    """Compare FLOPs, stored bytes and seeded scores with a committed file."""
    with heavy_imports():
        from fsdbench.harness.measure.baseline import Baseline, measure
        from fsdbench.harness.planning.selection import choose_methods, load_plugins, read_method

    if accept:
        require_writable(file)
    stored = Baseline.new() if accept and not file.exists() else Baseline.read(file)
    plugins = load_plugins(plugin or ())
    if plugins.messages:
        raise FsdError(" ".join(plugins.messages))
    methods = choose_methods(
        None if estimators is None else [estimators], plugins.loaded, learners=True
    )
    if estimators is None:
        try:
            listed = [read_method(label, plugins.loaded) for label in stored.estimators]
        except FsdError as error:
            raise FsdError(f"In {file}: {error} A plugin needs its --plugin.") from error
        kinds = {method.is_learner for method in listed} or {False}
        built_in = [method for method in methods if method.is_learner in kinds]
        added = [method for method in methods if not method.is_built_in] or built_in
        methods = list({method.label: method for method in [*listed, *added]}.values())
    count, unversioned = 0, []
    for method in methods:
        try:
            found = measure(method)
        except Exception as error:
            if not isinstance(error, FsdError):
                traceback.print_exc()
            raise FsdError(f"{method.label} failed, and nothing was written. {error}") from error
        for change in (changes := list(stored.changes(method, found))):
            show(change)
        if stored.lacks_new_version(method, found):
            unversioned.append(method.label)
        if changes:  # The others keep their figures, so that small drifts cannot add up.
            stored.update(method, found)
            count += 1
    print(f"{count} of {len(methods)} estimators changed.")
    if unversioned:
        print(f"If that is meant, first raise `version` in the class of {', '.join(unversioned)}.")
    elif accept:
        stored.write(file)
        show(f"Saved {file}.")
    elif count:
        print("If that is meant, run the same command with --accept.")
    if unversioned or (count and not accept):
        raise typer.Exit(1)


def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD")],
    new: Annotated[Path, typer.Argument(metavar="NEW")],
    slowdown: Annotated[
        float, typer.Option(help="The smallest factor on a time that counts as large.")
    ] = 1.4,
) -> None:
    """Name what regressed between two result folders, or two files of `make bench`."""
    with heavy_imports():
        from fsdbench.reports.regressions import compare_paths

    if not 1 < slowdown < math.inf:
        raise FsdError(f"--slowdown is a factor above 1, not {slowdown:g}.")
    verdicts, remarks = compare_paths(old, new, slowdown)
    for remark in remarks:
        show(f"Note: {remark}")
    for kind in ("improved", "unclear", "regressed"):
        for verdict in (verdict for verdict in verdicts if verdict.kind == kind):
            show(f"{kind.capitalize()}: {verdict.text}")
    regressed = sum(verdict.kind == "regressed" for verdict in verdicts)
    print(f"{regressed} of {len(verdicts)} comparisons regressed.")
    if regressed:
        raise typer.Exit(1)
