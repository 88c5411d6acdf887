"""Experiments on a few rows, which show how a network treats its inputs.

They hold for architectures that no list names. All expect that gradients are off.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fsdbench.estimators.basics.errors import FsdError, Unsupported, describe, is_interruption
from fsdbench.estimators.basics.precision import full_precision, widened
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.model_info import argument_names, config_of, runner_of
from fsdbench.estimators.inputs.picking import IGNORED, LABELS, Picked
from fsdbench.estimators.inputs.selection import (
    ATTENTION_MASK,
    LOGITS,
    Key,
    Packing,
    Selection,
    join,
    lengths_in,
    of_length,
    split,
)
from fsdbench.estimators.networks.checks import differ, thinned
from fsdbench.estimators.networks.running import (
    CALL_FAULTS,
    checked_call,
    checked_forward,
    evaluating,
    find_layer,
    placement,
)

_FEW_TOKENS = 8


@dataclass(frozen=True)
class Sample:
    """What trials run on."""

    row: Picked
    """One example or a few, cut short if the network allows that."""
    short: Picked | None = None
    """The same with fewer tokens still, if the network takes sequences of any length."""
    along: tuple[Key, ...] = ()
    """The inputs that were cut for that."""
    is_cut: bool = False
    """Whether `row` is a mere beginning, so that other rows can be cut to its length too."""


@dataclass(frozen=True)
class Trial:
    """A network, and how it is called."""

    network: nn.Module
    selection: Selection
    role: str = "anchor"

    @property
    def runner(self) -> nn.Module:
        return runner_of(self.network)

    def using(self, **changes: Any) -> "Trial":
        return replace(self, selection=replace(self.selection, **changes))

    def __call__(self, picked: Picked) -> Tensor:
        """The outputs, with no mask applied. No call leaves state to the next."""
        device, selection = placement(self.network)[1], replace(self.selection, parts=picked.parts)
        view = selection.view(self.network, always=True, masked=False)
        # A lone row is run twice only where a `squeeze()` might take the batch's axis.
        is_safe = picked.lengths or config_of(self.runner) is not None
        run = checked_call if is_safe else checked_forward
        with evaluating(self.network, device):
            try:
                return run(view, picked.rows.to(device), self.role)
            except FsdError as error:
                if picked.parts is None or error.__cause__ is None:
                    raise
                # The joined rows' shape would tell the user nothing.
                shapes = ", ".join(f"{k} {tuple(v.shape)}" for k, v in picked.inputs.items())
                advice = (
                    " If they are too long for it, cut them (--max-length)."
                    if picked.lengths
                    else ""
                )
                fault = f"fails on a batch of {shapes}: {describe(error.__cause__)}"
                raise FsdError(f"The {self.role} {fault}.{advice}") from error


def runs(trial: Trial, picked: Picked) -> bool:
    try:
        trial(picked)
    except FsdError as error:
        return isinstance(error, Unsupported)  # It ran, and its outputs are yet to be chosen.
    return True


def sequence_sample(trial: Trial, row: Picked, keys: tuple[Key, ...]) -> Sample | None:
    """From a row whose `keys` run along its tokens. None if the network takes just one length."""
    if row.tensors[keys[0]].shape[1] == 1:  # It cannot be shortened, but can be doubled.
        doubled = {key: row.tensors[key].repeat_interleave(2, 1) for key in keys}
        lengths = {key: length + 1 for key, length in row.lengths.items()}
        row = Picked(row.tensors | doubled, row.several, lengths)
    length = row.tensors[keys[0]].shape[1]
    # Speech needs a least length, and a text must keep the tokens that stand for its image.
    for fewer in dict.fromkeys([min(_FEW_TOKENS, length // 2), length // 2, length - 1]):
        short = row.cut(dict.fromkeys(keys, fewer))
        if (fewer > 1 or fewer == length - 1) and runs(trial, short):
            is_cut = fewer == _FEW_TOKENS
            longer = row.cut(dict.fromkeys(keys, 2 * fewer)) if is_cut else row
            return Sample(longer, short, keys, is_cut)
    # Some classifiers need the token that ends a text.
    kept = [*range(length - 2), length - 1]
    ended = row.tensors | {key: row.tensors[key][:, kept] for key in keys}
    short = replace(row, tensors=ended).cut(dict.fromkeys(keys, length - 1))
    return Sample(row, short, keys) if runs(trial, short) else None


def require_unpadded_choices(
    trial: Trial, row: Picked, pad_id: int | None, outputs: Tensor
) -> None:
    """The choices of one question run together, so they cannot do without their padding."""
    ids, mask = (row.tensors.get(key) for key in ("input_ids", ATTENTION_MASK))
    if ids is None or mask is None or ids.ndim != 3 or ids.shape != mask.shape:
        return
    wider = {
        key: nn.functional.pad(one, (0, 1), value=pad_id if one is ids else 0)
        for key, one in row.inputs.items()
        if one.shape == ids.shape
    }
    padded = replace(row, tensors=row.tensors | wider)
    if outputs.ndim == 2 and runs(trial, padded) and not same_outputs(outputs, trial(padded)):
        raise Unsupported(
            "Padding changes the anchor's outputs, and the choices of a question cannot run one by "
            "one. To take the batches as they are padded, pass mask_key=False."
        )


def with_prefix(trial: Trial, sample: Sample, outputs: Tensor) -> Trial:
    """Whether the sample's outputs have a place for each token, and how many come before those."""
    row, short = sample.row, sample.short
    if short is None or outputs.ndim < 2:
        return trial
    long, length = (one.tensors[sample.along[0]].shape[1] for one in (row, short))
    extra = outputs.shape[1] - long
    if extra < 0 or (fewer := trial(short)).shape != (1, length + extra, *outputs.shape[2:]):
        return trial
    trial, masked = trial.using(prefix=extra), dict(row.tensors)
    if ATTENTION_MASK in masked:
        masked[ATTENTION_MASK] = masked[ATTENTION_MASK].clone()
        masked[ATTENTION_MASK][:, length:] = 0
    if extra and not same_outputs(
        fewer[:, extra:], trial(replace(row, tensors=masked))[:, :length]
    ):
        raise Unsupported(
            f"The {trial.role} has {extra} more outputs than tokens, and they do not come first. "
            "Wrap it in a module that returns just the tokens' outputs."
        )
    return trial


def takes_several_rows(trial: Trial, sample: Sample) -> bool:
    """A causal classifier that knows no padding token refuses a second row."""
    if sample.short is None or trial.selection.prefix is not None:
        return True
    return runs(trial, sample.short[[0, 0]])


def ignores_padding(
    run: Callable[[Picked], Tensor], row: Picked, padded: Picked, is_masked: bool
) -> bool:
    """Whether a row has the same outputs alone as padded. `is_masked`: at its own positions."""
    with full_precision():
        alone, found = run(row), run(padded)
    return same_outputs(alone, found[:, : alone.shape[1]] if is_masked else found)


def same_outputs(first: Tensor, second: Tensor) -> bool:
    """As far as another shape of batch, which rounds otherwise, lets one tell."""
    share = max(1e-4, 4 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    return first.shape == second.shape and not differ(thinned(first), thinned(second), share)


def rounds_by_gradient(trial: Trial, row: Picked) -> bool:
    """Whether a frozen 16-bit network gives other outputs once its weights need gradients."""
    if placement(trial.network)[0].itemsize > 2:
        return False
    weights, frozen = [p for p in trial.network.parameters() if p.is_floating_point()], trial(row)
    try:
        with torch.enable_grad():
            for weight in weights:
                weight.requires_grad_()
            return not torch.equal(trial(row), frozen)
    finally:
        for weight in weights:
            weight.requires_grad_(False)


def is_causal(logits: Callable[[Tensor], Tensor], ids: Tensor) -> bool:
    """Whether the outputs at each place score the tokens, and ignore those that come later."""
    outputs = logits(ids)
    if outputs.shape[:-1] != ids.shape or outputs.shape[-1] <= ids.max():
        return False
    half = ids.shape[1] // 2
    later = ids[:, half:]
    others = torch.cat([ids[:, :half], (later - 1).where(later > 1, later + 1)], 1)
    before, after = (thinned(z[:, :half]) for z in (outputs, logits(others % outputs.shape[-1])))
    return not differ(before, after, share=max(1e-5, torch.finfo(outputs.dtype).eps / 4))


def shifts_labels(network: nn.Module, row: Picked) -> bool | None:
    """Whether the model's own loss pairs a label with the place before it. None: it has no loss.

    Only the last place gets a label. As that label changes, the loss must follow the logits at
    the place that predicts it, whatever else the loss adds, such as a router's term.
    """
    runner, (dtype, device) = runner_of(network), placement(network)
    inputs = row.to(dtype, device).inputs
    if row.labels is None or row.labels.shape[1] < 2:
        return None
    if LABELS not in (argument_names(runner) or ()):
        return None
    labels = torch.full(row.labels.shape, IGNORED, device=device)
    named = {key: one for key, one in inputs.items() if isinstance(key, str)}
    call = partial(runner, *(one for key, one in inputs.items() if key not in named), **named)

    def with_label(label: int) -> Any:
        labels[:, -1] = label
        with evaluating(network, device):
            return call(labels=labels.clone())

    try:
        result = with_label(0)
    except CALL_FAULTS as error:
        if is_interruption(error):
            raise
        return None
    if not isinstance(result, Mapping) or not {"loss", LOGITS} <= result.keys():
        return None
    before, at = widened(result[LOGITS][0, -2:]).nan_to_num(0, 0, 0)
    tried = {int(end(z)) for z in (before - at, before, at) for end in (torch.argmin, torch.argmax)}
    losses = torch.stack([with_label(label)["loss"] for label in tried])
    rounding = 2 * torch.finfo(losses.dtype).eps * float(losses.float().norm())
    change, gaps = _centred(losses), [_centred(-z[list(tried)]) for z in (at, before)]
    if not (gaps[0] - gaps[1]).norm() > 4 * rounding:
        return None
    # Label smoothing, or a mean over all places, scales the change.
    scales = [float(change @ gap / (gap @ gap).clamp_min(1e-30)) for gap in gaps]
    fitting = [
        shift
        for shift, scale in enumerate(scales)
        if scale > 0 and (change - scale * gaps[shift]).norm() <= rounding + 1e-3 * change.norm()
    ]
    if fitting:
        return bool(min(fitting, key=lambda shift: float((change - gaps[shift]).norm())))
    raise Unsupported(
        "The anchor's own loss pairs labels neither with their places nor with those before them. "
        "Give the label that each place predicts, as shift_labels."
    )


def _centred(values: Tensor) -> Tensor:
    return (widened(values) - widened(values).mean()).float()


def class_axes(trial: Trial, row: Picked, outputs: Tensor) -> list[int]:
    """The axes of the outputs that may hold the features of the layer that makes them."""
    axes = range(1, outputs.ndim)
    normalized = [axis for axis in axes if widened(outputs).logsumexp(axis).abs().max() < 1e-2]
    if len(normalized) == 1:
        return normalized
    for weight, run in _last_weights(trial, row):
        found, has_effect = set(), False
        for side in (side for side, size in enumerate(weight.shape) if size in outputs.shape[1:]):
            changed = weight.detach().clone()
            feature = changed.select(side, 0)
            feature += torch.arange(feature.numel()).cos().view(feature.shape).to(changed)
            moved = run(changed) != outputs
            has_effect |= bool(moved.any())
            for axis in (axis for axis in axes if outputs.shape[axis] == weight.shape[side] > 1):
                places = moved.movedim(axis, 0).flatten(1).any(1)
                found |= {axis} if places[0] and not places[1:].any() else set()
        if found or has_effect or (run(-weight.detach()) != outputs).any():
            # A later normalization spreads the change, and leaves only the size to go by.
            return sorted(found) or [axis for axis in axes if outputs.shape[axis] == len(weight)]
    # TorchScript and quantized layers hide their weights' use, and show only their size.
    sizes = [
        getattr(module, "out_features", None) or len(cast(Tensor, module.weight))
        for module in trial.network.modules()
        if hasattr(module, "out_features")
        or getattr(getattr(module, "weight", None), "ndim", 0) > 1
    ]
    return [axis for axis in axes if [outputs.shape[axis]] == sizes[-1:]]


def are_bounded(trial: Trial, row: Picked, outputs: Tensor) -> bool:
    """Whether the outputs are probabilities: they stay within [0, 1] however large the weights."""
    if outputs.min() < 0 or outputs.max() > 1:
        return False
    for weight, run in _last_weights(trial, row):
        extremes = torch.stack([run(scale * weight.detach()) for scale in (-1000, 1000)])
        if (extremes != outputs).any():
            return bool(extremes.min() >= 0 and extremes.max() <= 1)
    return False


def _last_weights(trial: Trial, row: Picked) -> Iterator[tuple[Tensor, Callable[[Tensor], Tensor]]]:
    """Each use of a weight matrix, the last first, with the outputs if that use gets another."""

    def run(use: int, other: Tensor) -> Tensor:
        with _Uses(trial.network, {use: other}):
            return trial(row)

    seen, before = _Uses(trial.network, {}), list[dict[int, Tensor]]()
    with ExitStack() as hooks:
        if (name := trial.selection.layer) is not None:
            note = find_layer(trial.runner, name).register_forward_hook
            hooks.enter_context(note(lambda *_: before.append(dict(seen.weights))))
        with seen:
            trial(row)
    weights = before[0] if before else seen.weights
    return ((weight, partial(run, use)) for use, weight in reversed(weights.items()))


class _Uses(TorchFunctionMode):
    """Numbers the operations on weight matrices. A tied one can so be replaced in one place."""

    def __init__(self, network: nn.Module, replacements: dict[int, Tensor]) -> None:
        super().__init__()
        self._matrices = {id(p) for p in network.parameters() if p.ndim > 1}
        self._replacements, self._count = replacements, 0
        self.weights: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        weight = next((one for one in args if id(one) in self._matrices), None)
        if weight is None:
            return func(*args, **(kwargs or {}))
        self._count += 1
        other = self._replacements.get(self._count, weight)
        result = func(*(other if one is weight else one for one in args), **(kwargs or {}))
        if isinstance(result, Tensor):
            self.weights[self._count] = weight
        return result


def with_packing(
    selection: Selection, anchor: nn.Module, data: Batches, sample: Tensor
) -> Selection:
    """Whether the anchor packs its sequences, and by which input. If so, this reads the data."""
    first, parts = sample[:1], selection.parts
    view = selection.view(anchor, always=True)
    if (packed := _first_packed(view, first)) is None:
        return selection

    def apart(rows: Tensor) -> list[Tensor]:
        return [rows] if parts is None else list(split(rows, parts, placement(anchor)[0]))

    def has_lengths(part: int) -> bool:
        inputs = apart(first)
        inputs[part] = of_length(inputs[part], int(lengths_in(inputs[part])) // 2 or 2)
        with suppress(FsdError):
            other = _first_packed(view, inputs[0] if parts is None else join(inputs))
            return other is not None and len(other.batch_sizes) != len(packed.batch_sizes)
        return False

    if (part := next(filter(has_lengths, range(len(apart(first)))), None)) is None:
        return selection
    ends = first.repeat_interleave(2, 0)
    for batch, _ in data:
        rows = torch.cat([ends, batch])
        lengths = lengths_in(apart(rows)[part])
        ends = rows[torch.stack([lengths.argmin(), lengths.argmax()])]
    short, long = (checked_forward(view, row, "anchor").shape for row in ends.split(1))
    longest = None if short == long else int(lengths.max())
    sorts = packed.sorted_indices is None
    if not sorts and longest is None:
        return selection
    return replace(selection, packing=Packing(part, sorts, longest))


def _first_packed(view: nn.Module, inputs: Tensor) -> PackedSequence | None:
    given: list[object] = []
    recurrent = [module for module in view.modules() if isinstance(module, nn.RNNBase)]
    with ExitStack() as hooks:
        for module in recurrent:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, a: given.extend(a)))
        if recurrent:
            checked_forward(view, inputs, "anchor")
    return next((value for value in given if isinstance(value, PackedSequence)), None)
