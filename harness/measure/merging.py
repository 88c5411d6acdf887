"""`fsdbench merge`: from the parents to a saved model, and how far it is from each of them."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsdbench.estimators import (
    Drift,
    Estimator,
    FsdError,
    Minimum,
    Summary,
    create,
    drift,
    fit,
    minimize,
)
from fsdbench.estimators.basics.precision import full_precision
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.merging import mean_of_anchors
from fsdbench.estimators.inputs.trials import same_outputs
from fsdbench.estimators.networks.copies import freeze
from fsdbench.estimators.networks.running import evaluating, placement
from fsdbench.estimators.self_sample import SelfSample
from fsdbench.harness.models.data_files import LoadedData
from fsdbench.harness.models.loading import load_checked
from fsdbench.harness.models.new_folder import NewFolder
from fsdbench.harness.models.parents import Parent, load_parents
from fsdbench.harness.options import MergeOptions
from fsdbench.harness.planning.selection import require_device

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 256
# Own samples: to measure on, and for an estimator that needs data.
_FRESH_ROWS, _FITTED_ROWS = 64, 256
# A summary keeps the anchor's results on all its examples, and a merge draws only so many.
_MOST_EXAMPLES, _MOST_TOKENS = 2048, 2**18


@dataclass(frozen=True)
class ParentsDrift:
    name: str
    rows: str
    """In words, what was minimized and what was measured on."""
    before: Drift
    """To the plain average."""
    after: Drift
    """To the trained model, saved and loaded again."""


@dataclass(frozen=True)
class Merged:
    folder: Path
    dtype: str
    origin: str
    """In words, whose settings it has."""
    minimum: Minimum
    parents: list[ParentsDrift]
    is_average: bool
    """Whether the plain average was saved, since it is the closer."""


@dataclass(frozen=True)
class _Term:
    """A parent's part in the merge."""

    parent: Parent
    summary: Summary
    held_out: Any
    rows: str

    def drift(self, model: nn.Module) -> Drift:
        return drift(self.summary.anchor, model, self.held_out, **self.parent.keys)


def merge_models(options: MergeOptions, folder: NewFolder, note: Callable[[str], None]) -> Merged:
    """Whatever can be refused is refused before the first fit."""
    require_device(options.device)
    estimator = None if options.estimator is None else create(options.estimator)
    with full_precision(), private_randomness(0, torch.device(options.device)):
        parents, first = load_parents(options, note)
        splits = [_split(one.data, path) for one, path in zip(parents, options.data, strict=False)]
        _require_saving_works(first, folder, options)
        note(f"The result will have {first.belongings}.")
        terms = []
        for number, parent in enumerate(parents):
            with showing(f"Summarizing {parent.name}"):
                if splits:
                    terms.append(_on_data(parent, number, estimator, *splits[number]))
                else:
                    terms.append(_on_own_samples(parent, number, estimator or SelfSample()))
            parent.network = terms[-1].summary.anchor  # The original goes.
        summaries = [one.summary for one in sorted(terms, key=lambda one: one.parent is not first)]
        model = mean_of_anchors(summaries)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise FsdError("All the models have the same weights, so there is nothing to merge.")
        before = [term.drift(model) for term in terms]
        minimum = minimize(model, *summaries, steps=options.steps, lr=options.lr)
        with folder.scratch() as scratch:
            after = _drifts_as_saved(model, first, terms, scratch, options)
            if is_average := sum(b.mean - a.mean for a, b in zip(before, after, strict=True)) > 0:
                first.save(mean_of_anchors(summaries).to(getattr(torch, options.dtype)), scratch)
            place = folder.publish(scratch)
        drifts = [
            ParentsDrift(term.parent.name, term.rows, *ends)
            for term, *ends in zip(terms, before, after, strict=True)
        ]
    return Merged(place, options.dtype, first.belongings, minimum, drifts, is_average)


def _drifts_as_saved(
    model: nn.Module, first: Parent, terms: list[_Term], scratch: Path, options: MergeOptions
) -> list[Drift]:
    first.save(model.to(getattr(torch, options.dtype)), scratch)
    saved = load_checked(str(scratch), torch.float32, options)
    return [term.drift(saved) for term in terms]


def _require_saving_works(first: Parent, folder: NewFolder, options: MergeOptions) -> None:
    """A full disk, or settings that its library will not write, must not show after the work."""
    with folder.scratch() as scratch:
        first.save(first.network, scratch)
        again = load_checked(str(scratch), torch.float32, options)
        if not same_outputs(first.outputs(first.network), first.outputs(again)):
            raise FsdError(f"Saved by its library and loaded again, {first.name} is another model.")


def _split(data: LoadedData | None, path: Path) -> tuple[list[int], list[int]]:
    """The places of the examples to train on and to hold out. A long text's pieces stay together.

    Models that are given one file hold out the same examples.
    """
    assert data is not None
    if len(numbers := sorted(set(data.numbers))) < 2:
        raise FsdError(f"{path} has just one example, and a merge holds some out to measure on.")
    count = min(max(1, round(_HELD_OUT_SHARE * len(numbers))), _MOST_HELD_OUT)
    held = set(random.Random(0).sample(numbers, count))
    places = list(enumerate(data.numbers))
    return [p for p, n in places if n not in held], [p for p, n in places if n in held]


def _on_data(
    parent: Parent, seed: int, estimator: Estimator | None, kept: list[int], held: list[int]
) -> _Term:
    assert parent.data is not None
    data, size = parent.data.subset(kept), _MOST_EXAMPLES
    if parent.layout.per == "position" and isinstance(data, list):
        size = min(size, max(1, _MOST_TOKENS // max(len(one["input_ids"]) for one in data)))
    usual = "exact" if len(kept) <= size else f"coreset[size={size}]"
    summary = fit(estimator or usual, parent.network, data, seed=seed, **parent.keys)
    rows = (
        f"minimized {summary.name if estimator else usual}, fitted on {len(kept):,} of its file's "
        f"{len(kept) + len(held):,} examples, and measured on the other {len(held):,}."
    )
    return _Term(parent, summary, parent.data.subset(held), rows)


def _on_own_samples(parent: Parent, seed: int, estimator: Estimator) -> _Term:
    writer = estimator if isinstance(estimator, SelfSample) else SelfSample()
    held_out = _own_samples(parent, replace(writer, samples=_FRESH_ROWS), derive_seed(seed, "test"))
    data, source = None, ""
    if estimator.needs_data:
        data = _own_samples(parent, replace(writer, samples=_FITTED_ROWS), seed)
        source = f", fitted on {_FITTED_ROWS} samples of its own"
    summary = fit(estimator, parent.network, data, seed=seed, **parent.keys)
    rows = (
        f"minimized {summary.name}{source}, and measured on {_FRESH_ROWS} fresh samples of its "
        f"own, of {held_out.shape[1]} tokens."
    )
    return _Term(parent, summary, held_out, rows)


@torch.no_grad()
def _own_samples(parent: Parent, writer: SelfSample, seed: int) -> Tensor:
    summary = fit(writer, freeze(parent.network), None, seed=seed, share_frozen=True)
    anchor = summary.selection.view(summary.anchor)
    with evaluating(anchor, placement(anchor)[1]):
        return writer.draw(summary.state, anchor, summary.context).inputs
