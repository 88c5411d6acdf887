"""From an anchor and its data to a summary."""

import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.options import build, options_of
from fsdbench.estimators.basics.progress import showing
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.interface import Context, Estimator, State, create, name_of
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.signature import choose_spans
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.inputs.batches import BATCH_ROWS, Batches, Data
from fsdbench.estimators.inputs.inspection import (
    InputOptions,
    Inspection,
    count_positions,
    inspect,
    padded,
)
from fsdbench.estimators.inputs.selection import ATTENTION_MASK, Key, Keys
from fsdbench.estimators.inputs.trials import Trial, rounds_by_gradient
from fsdbench.estimators.networks.checks import (
    require_deterministic,
    require_finite,
    require_module,
    require_whole,
)
from fsdbench.estimators.networks.copies import (
    freeze,
    frozen_copy,
    frozen_part,
    require_independent,
    shareable,
)
from fsdbench.estimators.networks.running import evaluating, placement, unwrapped
from fsdbench.estimators.tracing.calls import require_no_checkpoints


def fit(
    estimator: str | Estimator,
    /,
    anchor: nn.Module,
    data: Data | None,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    share_frozen: bool = False,
    progress: bool = True,
    **options: object,
) -> Summary:
    """Summarize `data`, so that the FSD from `anchor` can be estimated without it.

    Args:
        estimator: A name, `name[key=value,...]` or an instance.
        anchor: The network to measure from. It is copied, and nothing of the caller's changes.
        data: A tensor, an `(inputs, labels)` pair, a dict, a `Dataset` or a `DataLoader`. It is
            streamed and not kept. `self-sample` needs none.
        distance: The name of the distance between outputs. None: what suits a Hugging Face
            model's outputs, such as "kl" for logits, and "euclidean" for a plain module.
        temperature: Divides both networks' outputs, for a distance that expects logits.
        seed: For all the random numbers of fitting and of later calls.
        input_key: The name or position of the inputs in a batch; a list, for several inputs.
        label_key: The name or position of the labels in a batch.
        output_key: The name or position of the tensor to compare, in what the network returns;
            a list, for several of one shape.
        mask_key: The entry of a batch that marks the positions that count. None: those that
            predict a label, if the data has labels for positions, and else `attention_mask`.
            False: all, even padding.
        per: "example" sums over an example's positions. "position" averages over all that count.
            None: "position" for a Hugging Face model with outputs for each token, else "example".
        class_axis: The outputs' axis of classes. None: the one that the labels or the last layer
            show.
        layer: The name of a submodule, whose output is compared in place of the network's.
        batch_size: The most rows that the fit reads at once.
        share_frozen: Whether the anchor shares the tensors that need no gradient with `anchor`.
        progress: Whether to show a bar on standard error once the fit has taken a few seconds.
        **options: The estimator's options.
    """
    if isinstance(estimator, str):
        chosen = create(estimator, **options)
        _require_no_clash(estimator, chosen, locals())
    elif isinstance(estimator, Estimator):
        chosen = build(name_of(estimator), type(estimator), {**options_of(estimator), **options})
    else:
        raise FsdError(f"The first argument of fit names the estimator; got {estimator!r}.")
    if not isinstance(seed, numbers.Integral):
        raise FsdError(f"The seed must be a whole number, not {seed!r}.")
    require_module(anchor, "anchor")
    anchor = unwrapped(anchor)
    require_whole(anchor, "an anchor")
    keys = input_key, label_key, output_key, mask_key
    input_options = InputOptions(distance, temperature, *keys, per, class_axis, layer, batch_size)
    if data is None and chosen.needs_data:
        raise FsdError(f"{name_of(chosen)} needs data. Only self-sample does without.")
    rows = batch_size or BATCH_ROWS
    inputs = chosen.stand_in(anchor, None) if data is None else data
    batches = Batches(inputs, *placement(anchor), rows, input_key=input_key, label_key=label_key)
    shared = shareable(anchor) if share_frozen else []
    with showing(f"Fitting {name_of(chosen)}" if progress else None):
        return fit_batches(
            chosen,
            anchor,
            batches,
            int(seed),
            input_options,
            tuple(shared),
            is_stand_in=data is None,
        )


def fit_batches(
    estimator: Estimator,
    anchor: nn.Module,
    batches: Batches,
    seed: int,
    input_options: InputOptions,
    shared: tuple[str, ...] = (),
    is_stand_in: bool = False,
) -> Summary:
    """`fit`, once its arguments are checked."""
    original, anchor = anchor, frozen_copy(anchor, shared)
    require_finite(anchor, "anchor")
    dtype, device = placement(anchor)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(anchor, device),
        private_randomness(derive_seed(seed, "data"), device),
    ):
        given = layout = padded(anchor, inspect(anchor, batches, input_options))
        if not estimator.needs_data:
            layout = _standing_in(estimator, anchor, given, input_options)
        batches, selection, distance = layout.batches, layout.selection, layout.distance
        if selection.unpadded and (estimator.blind_to_activations or not shares_passes(estimator)):
            raise Unsupported(
                f"Padding changes the anchor's outputs, and {name_of(estimator)} cannot run the "
                "sequences one by one. Use coreset, or give all sequences one length."
            )
        if rounds_by_gradient(Trial(anchor, selection), layout.first):
            selection = replace(selection, plain_attention=True)
        view, sample = selection.view(anchor), layout.first.rows
        require_independent(view, original, sample)
        require_deterministic(view, sample, "anchor")
        require_no_checkpoints(view, sample)
        context = Context(distance, dtype, device, seed, "summarize")
        state = estimator.summarize(view, batches, context)
        if not (estimator.needs_data or is_stand_in):
            state = estimator.follow_text(state, view, _texts(given.batches), context)
        state = _checked_copy(state, name_of(estimator), device)
        count = 0 if is_stand_in else given.batches.count()
        scale = batches.count() / count_positions(anchor, layout) if layout.per == "position" else 1
        # This fails for a loader around a one-shot stream, which has lost rows by now.
        spans = choose_spans(view, batches, selection.parts)
    shape = tuple(sample.shape[1:]) if sample.is_floating_point() else None
    known = distance, seed, count, shape, 0, selection, spans, scale, shared
    return Summary(estimator, state, freeze(anchor), *known, frozen_part(original))


def _require_no_clash(text: str, estimator: Estimator, arguments: Mapping[str, object]) -> None:
    """A keyword that is both `fit`'s and the estimator's could be meant for either."""
    defaults, name = fit.__kwdefaults__ or {}, name_of(estimator)
    for key in sorted(options_of(estimator).keys() & defaults.keys()):
        if arguments[key] != defaults[key] and not re.search(rf"\b{key} *=", text):
            raise FsdError(
                f"{key} is an argument of fit, and also an option of {name}. Give the option in "
                f"brackets, as in '{name}[{key}={arguments[key]}]'; a keyword is then fit's."
            )


def _standing_in(
    estimator: Estimator, anchor: nn.Module, given: Inspection, input_options: InputOptions
) -> Inspection:
    """The estimator's own inputs, in place of those that were given."""
    are_real = any(one.is_floating_point() for one in given.first.inputs.values())
    if input_options.mask_key not in (None, False, ATTENTION_MASK) or are_real:
        raise Unsupported(
            f"{name_of(estimator)} makes up token ids, and counts all their positions. It cannot "
            "stand for real-valued inputs, or follow a mask_key."
        )
    count = given.batches.count()
    inputs = estimator.stand_in(anchor, count_positions(anchor, given) / count)
    plain = replace(input_options, input_key=None, label_key=None, mask_key=None)
    return padded(anchor, inspect(anchor, Batches(inputs, *placement(anchor)), plain))


def _texts(data: Batches) -> Iterator[list[int]]:
    for picked in data.picked():
        ids = picked.inputs.get("input_ids", next(iter(picked.inputs.values())))
        is_real = picked.inputs.get(ATTENTION_MASK, ids >= 0) != 0
        yield from (row[real].tolist() for row, real in zip(ids.cpu(), is_real.cpu(), strict=True))


def _checked_copy(state: object, name: str, device: torch.device) -> State:
    """A copy of the state in which each tensor holds just its own bytes."""
    if not isinstance(state, Mapping):
        raise FsdError(f"{name}: summarize must return a dict, not {type(state).__name__}.")
    for key, value in state.items():
        if not isinstance(key, str) or not isinstance(value, Tensor):
            raise FsdError(
                f"{name}: summarize must return tensors under text keys, "
                f"but {key!r} holds a {type(value).__name__}."
            )
        if value.layout != torch.strided:
            raise FsdError(f"{name}: {key!r} is sparse. Return its indices and values instead.")
        if value.isnan().any():
            raise FsdError(f"{name}: the summary's {key!r} holds NaN. Are the outputs finite?")
    return {
        key: value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
        for key, value in state.items()
    }
