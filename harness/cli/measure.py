"""The commands on the user's own models: `drift` and `measure`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.files import require_writable
from fsdbench.harness.cli.commands import heavy_imports, with_flags
from fsdbench.harness.options import DriftOptions, MeasureOptions
from fsdbench.harness.terminal import printing_to_stderr, show, warn

_ARGUMENTS = re.compile(r"(?<![\w'/])(output|mask|class)_(key|axis)\b(?!['.]\w)(=?)")
_SHOWN_CHARACTERS = 100


@with_flags(DriftOptions)
def drift(options: DriftOptions) -> None:
    """Show how far a model's outputs have moved from another's."""
    with heavy_imports():
        from fsdbench.harness.measure.comparison import drift_figures

    with printing_to_stderr(), _naming_flags():
        found = drift_figures(options)
    if options.as_json:
        print(json.dumps(found, indent=1))
    else:
        show(*_drift_lines(found))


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


def _drift_lines(found: dict[str, Any]) -> list[str]:
    error = "" if found["standard_error"] is None else f" ± {found['standard_error']:.2g}"
    quantiles = ", ".join(f"{float(q):.0%}: {value:.4g}" for q, value in found["quantiles"].items())
    lines = [
        f"{found['distance']} per {found['per']}, over {found['examples']:,} examples and "
        f"{found['positions']:,} positions, in {found['dtype']}",
        f"Mean              {found['mean']:.4g}{error}",
        f"Quantiles         {quantiles}",
    ]
    if found["agreement"] is not None:
        title = "Same top class" if found["agreement_of"] == "top class" else "Same neighbour"
        lines.append(f"{title:<18}{found['agreement']:.2%}")
    if found["perplexity_ratio"] is not None:
        lines.append(f"Perplexity ratio  {found['perplexity_ratio']:.4g}")
    if found["worst"]:
        lines += ["", "The inputs that moved most, counting from 0:"]
    for one in found["worst"]:
        text = " ".join(one.get("text", "").split())
        text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        lines.append(f"{one['example']:>8}  {one['distance']:<10.4g}  {text}".rstrip())
    return lines
