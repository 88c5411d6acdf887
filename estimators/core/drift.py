"""The true FSD (equation 1): both networks run over all the data, in bounded memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.precision import double, widened
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.heads import inputs_of, last_layer
from fsdbench.estimators.core.passes import Counting
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.distances.interface import LARGE_VOCABULARY, positions_at_once
from fsdbench.estimators.inputs.batches import BATCH_ROWS, Batches, Data
from fsdbench.estimators.inputs.inspection import InputOptions, Inspection, inspect
from fsdbench.estimators.inputs.model_info import is_sentence_encoder
from fsdbench.estimators.inputs.outputs import require_logits
from fsdbench.estimators.inputs.picking import IGNORED, Picked
from fsdbench.estimators.inputs.selection import COUNTED, SENTENCE, Key, Keys, require_fitting
from fsdbench.estimators.inputs.trials import (
    Trial,
    ignores_padding,
    same_outputs,
    takes_several_rows,
    with_prefix,
)
from fsdbench.estimators.networks.checks import (
    require_deterministic,
    require_finite,
    require_module,
)
from fsdbench.estimators.networks.running import evaluating, placement, unwrapped


@dataclass(frozen=True, eq=False)
class Drift:
    """What `drift` returns. Its tensors are on the CPU, and in the data's order.

    Args:
        sums: Each example's distance, summed over its counted positions.
        counts: What each sum is divided by: its positions under `per="position"`, and else 1.
        values: What quantiles are taken of: one for each position, or for each example.
        positions: The counted positions in all.
        agreement: The share of those at which both networks have the same top class. For a
            sentence encoder, the share of texts that keep their nearest neighbour, or NaN.
        perplexity_ratio: The model's perplexity over the anchor's. None without class labels.
        distance: The name of the distance, as it was given or worked out.
        per: "example" or "position", as it was given or worked out.
    """

    sums: Tensor
    counts: Tensor
    values: Tensor
    positions: int
    agreement: float
    perplexity_ratio: float | None
    distance: str
    per: str

    @property
    def mean(self) -> float:
        """The true FSD."""
        return float(self.sums.sum() / self.counts.sum())

    @property
    def standard_error(self) -> float:
        """Of the mean, if examples were drawn anew. Positions within one are not independent."""
        if (n := len(self.sums)) < 2:
            return math.nan
        residuals = self.sums - self.mean * self.counts
        return math.sqrt(residuals.square().sum() * n / (n - 1)) / float(self.counts.sum())

    @property
    def per_example(self) -> Tensor:
        """An example without a counted position has 0."""
        return self.sums / self.counts.clamp_min(1)

    def quantile(self, share: float) -> float:
        """The distance that this share of the positions, or of the examples, stays below."""
        if not 0 <= share <= 1:
            raise FsdError(f"A quantile needs a share from 0 to 1, not {share}.")
        return float(np.quantile(self.values.numpy(), share))

    def worst(self, count: int = 5) -> Tensor:
        """The numbers of the examples that moved most, counting from 0, the worst first."""
        if count < 0:
            raise FsdError(f"worst needs a count from 0 up, not {count}.")
        return self.per_example.argsort(descending=True, stable=True)[:count]

    def __repr__(self) -> str:
        return (
            f"Drift(mean={self.mean:.4g}, standard_error={self.standard_error:.2g}, "
            f"agreement={self.agreement:.4g}, examples={len(self.sums)})"
        )


def drift(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Drift:
    """The true FSD with its standard error, its quantiles and the examples that moved most.

    Each network runs in eval mode, in its own dtype and on its own device. Distances are taken and
    summed in float64. `fit` describes the arguments that are not listed here.

    Args:
        anchor: The network to measure from.
        model: Any network whose outputs have the same shape.
        data: In any form that `fit` takes.
        batch_size: The most rows in a pass. None: as many as suit the size of the outputs.
    """
    keys = input_key, label_key, output_key, mask_key
    options = InputOptions(distance, temperature, *keys, per, class_axis, layer, batch_size)
    with (
        showing("Comparing" if progress else None),
        measuring(anchor, model, data, options) as meter,
    ):
        return meter(unwrapped(model))


@contextmanager
def measuring(
    anchor: nn.Module, model: nn.Module, data: Data, options: InputOptions, reused: bool = False
) -> Iterator["DriftMeter"]:
    """Checks the arguments of `drift`. The block has no gradients, and its own random numbers."""
    for role, network in (("anchor", anchor), ("model", model)):
        require_module(network, role)
        require_finite(network, role)
    anchor = unwrapped(anchor)
    (dtype, device), other_dtype = placement(anchor), placement(model)[0]
    batches = Batches(
        data,
        torch.promote_types(dtype, other_dtype),
        device,
        options.batch_size or BATCH_ROWS,
        input_key=options.input_key,
        label_key=options.label_key,
    )
    with torch.no_grad(), private_randomness(0, device):
        layout = inspect(anchor, batches, options, ranks_classes=True)
        yield DriftMeter(anchor, layout, options.batch_size, reused)


def true_fsd(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> float:
    """The mean distance between the outputs over all the data. The arguments are `drift`'s."""
    return drift(**locals()).mean


# A pass gives about this many outputs, and computes about this many numbers on the way.
_PASS_OUTPUTS, _PASS_NUMBERS = 2**24, 2**28
# More tokens in a pass would leave the cache.
_CPU_TOKENS = 512
# The outputs of a last layer at once. With fewer, reading its weights would take the time.
_HEAD_OUTPUTS = 2**25
# Cosines that differ by less are a tie, as between two copies of one text.
_TIE = 1e-5
# Of an anchor's results, for further models.
_KEPT_BYTES = 2**30


class _Kept:
    """A network's results by their inputs, so a loader may shuffle. What has no room is rerun."""

    def __init__(self) -> None:
        self._results: dict[str, Tensor] = {}
        self._nbytes = 0

    def result(self, side: "_Side", picked: Picked) -> Tensor:
        key = checksum({"": picked.rows}, f"{picked.parts} {side.trial.selection.over_tokens}")
        if key in self._results:
            return self._results[key].to(placement(side.trial.network)[1])
        found = replace(side, kept=None).features(picked)
        if self._nbytes + found.nbytes <= _KEPT_BYTES:
            self._results[key] = found.to("cpu", copy=True)
            self._nbytes += found.nbytes
        return found


@dataclass(frozen=True)
class _Side:
    """One of the two networks. Over a large vocabulary, its last layer runs apart from the rest."""

    trial: Trial
    head: nn.Linear | None = None
    kept: _Kept | None = None

    def features(self, picked: Picked) -> Tensor:
        if self.kept is not None:
            return self.kept.result(self, picked)
        if self.head is None:
            return self.trial(picked)
        return inputs_of(self.head, partial(self.trial, picked))[: len(picked)]

    def outputs(self, features: Tensor) -> Tensor:
        if self.head is None:
            return features
        with evaluating(self.head, features.device):
            outputs: Tensor = self.head(features)
        return outputs

    def ignores_padding(self, row: Picked, is_masked: bool) -> bool:
        plain = replace(self, trial=self.trial.using(over_tokens=False))
        return ignores_padding(plain.features, row.trimmed(), row, is_masked)


class DriftMeter:
    """`drift` from one anchor, once the data is inspected. Gradients must be off.

    If it is `reused` for several models, it keeps the anchor's results: over a large vocabulary,
    just the last layer's inputs.
    """

    def __init__(
        self, anchor: nn.Module, layout: Inspection, batch_size: int | None, reused: bool = False
    ) -> None:
        self.anchor, self.layout, self._batch_size = anchor, layout, batch_size
        self._side, self._kept = _side(anchor, "anchor", layout), _Kept() if reused else None
        self._budgets: dict[bool, float] = {}

    def __call__(self, model: nn.Module) -> Drift:
        layout = self.layout
        sides = [replace(self._side, kept=self._kept), _side(model, "model", layout)]
        one_by_one = layout.one_by_one or not takes_several_rows(sides[1].trial, layout.sample)
        if one_by_one not in self._budgets:
            self._budgets[one_by_one] = _pass_budget(self._side, layout, one_by_one)
        return _compare(sides, layout, self._batch_size, self._budgets[one_by_one], one_by_one)


def _compare(
    sides: list[_Side], layout: Inspection, batch_size: int | None, budget: float, one_by_one: bool
) -> Drift:
    anchor = sides[0].trial.network
    compares_texts = layout.selection.output_key == SENTENCE and is_sentence_encoder(anchor)
    totals = DriftAccumulator(layout.distance, layout.per, compares_texts)
    verified, seen = 0, 0
    for whole in layout.batches.picked():
        batch = whole.trimmed()
        sizes, widest = batch.sizes, sum(batch.widths)
        # Some networks ignore padding only up to a length, as with dynamic rotary embeddings.
        if not one_by_one and sizes.min() < widest > verified:
            shortest, verified = batch[[int(sizes.argmin())]], widest
            is_masked = COUNTED in batch.tensors
            one_by_one = not all(side.ignores_padding(shortest, is_masked) for side in sides)
        for rows in _passes(sizes, 1 if one_by_one else batch_size, budget):
            part = batch[rows].trimmed()
            counted = None if layout.selection.over_tokens else part.tensors.get(COUNTED)
            totals.add(seen + rows, sides, part, counted)
        seen += len(batch)
    return totals.result()


def _side(network: nn.Module, role: str, layout: Inspection) -> _Side:
    """The model may have a soft prompt that the anchor lacks, or give probabilities."""
    trial, sample, shape = (
        Trial(network, layout.selection, role),
        layout.sample,
        layout.output_shape,
    )
    has_vocabulary = len(shape) > 1 and shape[-1] >= LARGE_VOCABULARY
    if role == "anchor" and not has_vocabulary:
        return _Side(trial)
    plain, row = trial.using(prefix=None, over_tokens=False), sample.short or sample.row
    outputs, head = last_layer(network, partial(plain, row), LARGE_VOCABULARY)
    require_logits(plain, row, outputs, layout.distance)
    if (
        layout.selection.prefix is not None
        and [*outputs.shape[1:2]] != row.lengths[sample.along[0]].tolist()
    ):
        prefix = with_prefix(plain, sample, plain(sample.row)).selection.prefix
        return _Side(trial.using(prefix=prefix))
    return _Side(trial, head if has_vocabulary else None)


def _pass_budget(side: _Side, layout: Inspection, one_by_one: bool) -> float:
    """The `Picked.sizes` of all the rows in a pass. On the way, this checks the anchor."""
    anchor, sample, rows = side.trial.network, layout.sample, layout.first.trimmed()
    if sample.is_cut:
        main, along = sample.along[0], layout.batches.picker.along
        if (length := int(sample.row.lengths[main])) < rows.lengths[main].min():
            rows = rows.cut(dict.fromkeys(along, length))
    # So large a row is dear to run, and is no stray axis to a network.
    is_large = one_by_one or math.prod(layout.output_shape) > 2**16
    rows = rows[:1] if is_large else rows
    with Counting() as counter:
        features = side.features(rows)
    if not is_large or not same_outputs(features, side.features(rows)):
        view = replace(layout.selection, parts=rows.parts).view(anchor, always=True, masked=False)
        with evaluating(anchor, features.device):
            require_deterministic(view, rows.rows, "anchor")
    share = min(_PASS_OUTPUTS / features.numel(), _PASS_NUMBERS / max(1, counter.total))
    if side.head is not None and features.is_cpu:
        share = min(share, _CPU_TOKENS / math.prod(features.shape[:-1]))
    return share * len(rows) * max(1, sum(rows.widths))


def _passes(sizes: Tensor, most: int | None, budget: float) -> Iterator[Tensor]:
    """The rows of each pass, the longest first. A pass ends before padding wastes much of it."""
    ordered, order = sizes.clamp_min(1).sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        rows = ordered[start : start + (most or max(1, int(budget / ordered[start])))]
        waste = (rows[0] - rows).cumsum(0)
        count = int((waste <= 0.05 * budget).sum())
        yield order[start : start + count]
        start += count


class DriftAccumulator:
    """Compares outputs position by position, without ever holding many in float64."""

    def __init__(self, distance: Distance, per: str, compares_texts: bool) -> None:
        self._distance, self._per = distance, per
        self._numbers: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._values: list[Tensor] = []
        self._embeddings: list[Tensor] | None = [] if compares_texts else None
        self._agreeing = self._labelled = 0
        self._loss_change = 0.0

    def add(
        self, numbers: Tensor, sides: list[_Side], part: Picked, counted: Tensor | None
    ) -> None:
        """A few examples, and their numbers. `counted` may lack the outputs' later axes."""
        old, new = (side.features(part) for side in sides)
        if old.ndim == 1 or (counted is not None and counted.ndim == old.ndim):
            old, new = old[..., None], new[..., None]
        if old.shape[:-1] != new.shape[:-1] or sides[0].head is sides[1].head is None:
            self._distance.require_alike(old, new)
        if self._embeddings is not None:
            self._embeddings.append(torch.stack([old.float().cpu(), new.float().cpu()], 1))
        shape = old.shape[:-1]
        if counted is None:
            counted = torch.ones(shape, dtype=torch.bool, device=old.device)
        require_fitting(counted, old)
        counted = counted.reshape(*counted.shape, *[1] * (len(shape) - counted.ndim)).expand(shape)
        labels = part.labels
        is_class = labels is not None and not labels.is_floating_point() and labels.shape == shape
        targets = labels.flatten().long() if labels is not None and is_class else None
        values = [torch.zeros(0, dtype=torch.float64, device="cpu")]
        for places, z0, z1 in self._chunks(sides, old, new, counted.flatten().nonzero()[:, 0]):
            values.append(self._distance.at_positions(double(z0), double(z1)).cpu())
            self._agreeing += int((_top_classes(z0) == _top_classes(z1)).sum())
            if targets is not None and self._distance.definition.activation == "softmax":
                self._add_losses(z0, z1, targets[places])
        counted, found = counted.cpu().reshape(len(part), -1), torch.cat(values)
        sums = found.new_zeros(counted.shape).masked_scatter_(counted, found).sum(1)
        if len(bad := numbers[~sums.isfinite()]):
            raise FsdError(
                f"The outputs give no finite distance on row {int(bad.min())} of the data."
            )
        self._numbers.append(numbers)
        self._sums.append(sums)
        self._counts.append(counted.sum(1))
        self._values.append(found if self._per == "position" else sums)

    def result(self) -> Drift:
        order = torch.cat(self._numbers).argsort()
        sums, counts = torch.cat(self._sums)[order], torch.cat(self._counts)[order]
        if not (positions := int(counts.sum())):
            raise FsdError("The mask leaves no position to count.")
        agreement, change = self._agreeing / positions, self._loss_change / max(1, self._labelled)
        if self._embeddings is not None:
            agreement = kept_neighbours(*torch.cat(self._embeddings).unbind(1))
        return Drift(
            sums,
            counts if self._per == "position" else torch.ones_like(counts),
            torch.cat(self._values),
            positions,
            agreement,
            math.exp(min(change, 700)) if self._labelled and not math.isnan(change) else None,
            self._distance.name,
            self._per,
        )

    def _chunks(
        self, sides: list[_Side], old: Tensor, new: Tensor, places: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """A few of the places at a time, with both networks' outputs there."""
        width = max([old.shape[-1], *(side.head.out_features for side in sides if side.head)])
        for block in places.split(max(1, _HEAD_OUTPUTS // width)):
            z0, z1 = (
                side.outputs(z.flatten(0, -2).index_select(0, block.to(z.device))).to(old.device)
                for side, z in zip(sides, (old, new), strict=True)
            )
            self._distance.require_alike(z0, z1)
            yield from zip(
                *(one.split(positions_at_once(z0)) for one in (block, z0, z1)), strict=True
            )

    def _add_losses(self, old: Tensor, new: Tensor, targets: Tensor) -> None:
        if ((targets != IGNORED) & ((targets < 0) | (targets >= old.shape[1]))).any():
            self._loss_change = math.nan  # The labels are not these classes.
            return
        loss: Callable[..., Tensor] = partial(functional.cross_entropy, reduction="none")
        self._loss_change += float(
            (loss(widened(new), targets) - loss(widened(old), targets)).sum()
        )
        self._labelled += int((targets != IGNORED).sum())


def _top_classes(outputs: Tensor) -> Tensor:
    """Over a vocabulary, NumPy takes under half of torch's time."""
    is_plain = outputs.is_cpu and outputs.dtype == torch.float32 and type(outputs) is Tensor
    return torch.from_numpy(outputs.numpy().argmax(1)) if is_plain else outputs.argmax(1)


def kept_neighbours(old: Tensor, new: Tensor) -> float:
    """The share of rows whose nearest other row, by cosine, is the same in both embeddings."""
    if len(old) < 2:
        return math.nan
    old, new = (functional.normalize(rows, dim=1) for rows in (old, new))
    kept = 0
    for rows in torch.arange(len(old), device="cpu").split(max(1, _PASS_OUTPUTS // len(old))):
        before, after = ((z[rows] @ z.T).scatter_(1, rows[:, None], -2) for z in (old, new))
        found = before.gather(1, after.argmax(1, keepdim=True))[:, 0]
        kept += int((found >= before.amax(1) - _TIE).sum())
    return kept / len(old)
