"""What `drift` and `merge` print for people."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from fsdbench.reports.render.tables import Line, Printed, TextTable
from fsdbench.reports.render.terminal import print_all
from fsdbench.reports.render.text import BLANK, plural

if TYPE_CHECKING:
    from fsdbench.harness.measure.merging import Merged

Figures: TypeAlias = dict[str, Any]
"""One model's, as `--json` prints them."""

_SHOWN_CHARACTERS = 100


def print_drifts(found: Sequence[Figures]) -> None:
    """One model in detail, or several in a table."""
    first, several = found[0], len(found) > 1
    dtypes = dict.fromkeys(dtype for one in found for dtype in one["dtype"].split(" and "))
    items: list[Printed] = [
        f"{first['distance']} per {first['per']}, over {first['examples']:,} examples and "
        f"{first['positions']:,} positions, in {' and '.join(dtypes)}"
    ]
    items += [_table(found)] if several else _details(first)
    for one in found:
        if "by_layer" in one:
            items += ["", *_by_layer(one)]
    print_all(items)


def print_merge(found: "Merged") -> None:
    """Each parent's drift to the plain average and to the result, and what was written."""
    lines, first = [], found.parents[0].before
    for one in found.parents:
        cells = [_with_error(end.mean, end.standard_error) for end in (one.before, one.after)]
        lines.append(Line(one.name, cells, False))
    items: list[Printed] = [
        f"Drift from each model, as {first.distance} per {first.per}, on rows that the merge did "
        "not train on",
        TextTable(["Plain average", "Trained" if found.is_average else "Merged"], lines, "Model"),
        "",
        *(f"{one.name}: {one.rows}" for one in found.parents),
    ]
    steps, lr = found.minimum.steps, found.minimum.lr
    if not steps:
        items.append("No step lowered the estimate, so the result is the plain average.")
    else:
        how = "by conjugate gradients" if lr is None else f"at a rate of {lr:.2g}"
        items.append(f"It took {steps:,} {plural('step', steps)} {how}.")
        if found.is_average:
            items.append("The trained model is further off, so the plain average was saved.")
    print_all([*items, f"Wrote {found.folder} in {found.dtype}, with {found.origin}."])


def _with_error(mean: float, error: float | None) -> str:
    return f"{mean:.4g}" if error is None or math.isnan(error) else f"{mean:.4g} ± {error:.2g}"


def _further(found: Figures) -> dict[str, str]:
    """The figures that not all models and data have."""
    cells = {}
    if found["agreement"] is not None:
        title = "Same top class" if found["agreement_of"] == "top class" else "Same neighbour"
        cells[title] = f"{found['agreement']:.2%}"
    if found["perplexity_ratio"] is not None:
        cells["Perplexity ratio"] = f"{found['perplexity_ratio']:.4g}"
    return cells


def _quantiles(found: Figures) -> dict[str, str]:
    return {f"{float(share):.0%}": f"{value:.4g}" for share, value in found["quantiles"].items()}


def _details(found: Figures) -> Iterator[str]:
    mean = _with_error(found["mean"], found["standard_error"])
    quantiles = ", ".join(f"{share}: {value}" for share, value in _quantiles(found).items())
    for title, cell in ({"Mean": mean, "Quantiles": quantiles} | _further(found)).items():
        yield f"{title:<18}{cell}"
    if found["worst"]:
        yield from ("", "The inputs that moved most, counting from 0:")
    for one in found["worst"]:
        text = " ".join(one.get("text", "").split())
        text = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…"
        yield f"{one['example']:>8}  {one['distance']:<10.4g}  {text}".rstrip()


def _table(found: Sequence[Figures]) -> TextTable:
    rows = [
        {"Mean": _with_error(one["mean"], one["standard_error"])} | _quantiles(one) | _further(one)
        for one in found
    ]
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [
        Line(one["model"], [row.get(heading, BLANK) for heading in headings], False)
        for one, row in zip(found, rows, strict=True)
    ]
    return TextTable(headings, lines, "Model")


def _by_layer(found: Figures) -> Iterator[Printed]:
    parts, name = found["by_layer"], found["model"]
    if not parts:
        yield f"No module of {name} differs from the anchor's."
        return
    yield f"The drift when just one module is that of {name}, the largest first:"
    lines = []
    for module in sorted(parts, key=parts.get, reverse=True):
        share = BLANK if found["explained"] is None else f"{parts[module] / found['mean']:.1%}"
        lines.append(Line(module or "(all)", [f"{parts[module]:.4g}", share], False))
    yield TextTable(["Mean", "Of the whole"], lines, "Module")
    if found["explained"] is not None:
        yield (
            f"The parts sum to {found['explained']:.0%} of the whole. Below 100%, the modules' "
            "changes reinforce each other; above, they cancel."
        )
