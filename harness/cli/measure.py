"""The commands on the user's own models: `drift`, `measure` and `merge`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import require_writable
from fsdbench.harness.cli.commands import heavy_imports, with_flags
from fsdbench.harness.models.new_folder import NewFolder
from fsdbench.harness.options import DriftOptions, MeasureOptions, MergeOptions
from fsdbench.harness.terminal import printing_to_stderr, warn

_ARGUMENTS = re.compile(r"(?<![\w'/])(output|mask|class)_(key|axis)\b(?!['.]\w)(=?)")


@with_flags(DriftOptions)
def drift(options: DriftOptions) -> None:
    """Show how far the outputs of one model, or of several, have moved from an anchor's."""
    with heavy_imports():
        from fsdbench.harness.cli.drift_tables import print_drifts
        from fsdbench.harness.measure.comparison import drift_figures

    with printing_to_stderr(), _naming_flags():
        found = drift_figures(options)
    if options.as_json:
        print(json.dumps(found if len(found) > 1 else found[0], indent=1))
    else:
        print_drifts(found)
    if (limit := options.max_mean) is not None:
        above = [one for one in found if not one["mean"] <= limit]
        for one in above:
            warn(f"{one['model']}: the mean of {one['mean']:.6g} is above --max-mean {limit:g}.")
        if above:
            raise typer.Exit(1)


@with_flags(MeasureOptions)
def measure(options: MeasureOptions) -> None:
    """Compare the estimators with the true FSD between your checkpoints."""
    with heavy_imports():
        from fsdbench.harness.measure.estimates import run_measurement
        from fsdbench.harness.planning.selection import choose_methods, load_plugins
        from fsdbench.reports import measurements

    if (out := options.out) is not None:
        require_writable(out / measurements.FILES[0])
        inputs = [Path(name).expanduser() for name in (options.data, options.labels) if name]
        measurements.check_folder(out, inputs)
    with printing_to_stderr() as show_result, _naming_flags():
        plugins = load_plugins(options.plugin)
        warn(*plugins.messages)
        methods = choose_methods(options.estimators, plugins.loaded)
        result = run_measurement(options, methods, warn if options.as_json else show_result)
    if options.as_json:
        print(measurements.as_json(result))
    else:
        measurements.print_scores(result)
    if out is not None:
        written = measurements.write_folder(result, out)
        warn(f"Wrote {', '.join(path.name for path in written.paths.values())} to {out}.")
        warn(*written.notes)
    elif result.is_scored:
        warn("Pass --out DIR for Figure 3a and the tables as CSV.")
    if plugins.failures or any(row.status == "failed" for row in result.rows):
        raise typer.Exit(1)


@with_flags(MergeOptions, without=("model", "key", "unpickle", "labels"))
def merge(options: MergeOptions) -> None:
    """Merge fine-tuned models into one that stays close to each of them."""
    folder = NewFolder(options.out)
    with heavy_imports():
        from fsdbench.harness.cli.drift_tables import print_merge
        from fsdbench.harness.measure.merging import merge_models
        from fsdbench.harness.planning.selection import load_plugins

    with printing_to_stderr(), _naming_flags():
        plugins = load_plugins(options.plugin)
        warn(*plugins.messages)
        if plugins.failures:
            raise typer.Exit(2)
        found = merge_models(options, folder, warn)
    print_merge(found)
    if found.folder != folder.path:
        raise FsdError(f"Something appeared at {options.out}, so the model is in {found.folder}.")


@contextmanager
def _naming_flags() -> Iterator[None]:
    """An error from the library names the flag, in place of the argument that it stands for."""
    try:
        yield
    except FsdError as error:
        text = str(error).replace("mask_key=False", "mask_key none")
        flagged = _ARGUMENTS.sub(
            lambda found: f"--{found[1]}-{found[2]}{' ' if found[3] else ''}", text
        )
        raise FsdError(flagged) from error
