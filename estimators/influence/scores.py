"""Self-influence scores from a summary, with no training set."""

import math
import warnings

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler

from fsdbench.estimators.basics.errors import FsdError, NotFiniteWarning, Unsupported
from fsdbench.estimators.basics.options import Count, checked
from fsdbench.estimators.basics.randomness import derive_seed, private_randomness
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.influence.response import Influence, Response
from fsdbench.estimators.inputs.batches import Batches, Data
from fsdbench.estimators.inputs.inspection import inspect_like
from fsdbench.estimators.inputs.picking import IGNORED
from fsdbench.estimators.inputs.selection import Key, Keys, Selection
from fsdbench.estimators.networks.running import checked_forward, evaluating, placement

# The paper's schedule.
_EPOCHS, _BATCH_SIZE = 20, 128


def self_influence(
    summary: Summary,
    examples: Data,
    *,
    damping: float = 1e-3,
    lr: float = 0.01,
    steps: int | None = None,
    chains: int | None = None,
    input_key: Keys | None = None,
    label_key: Key | None = None,
) -> Influence:
    """How much each example's own loss would rise, had the summary's anchor not been trained on it.

    This is equation 12 with the summary as its FSD term. The loss follows from the summary's
    distance: half the squared error for `euclidean`, cross-entropy for `kl`, and binary
    cross-entropy for `bernoulli-kl`.

    Args:
        summary: From `fit` or `load`. It stands in for the training set.
        examples: Inputs with labels, in any form that `fit` takes.
        damping: λ, the weight of ½‖Δθ‖².
        lr: The learning rate of each example's SGD.
        steps: Its steps. None: as many as 20 epochs with batches of 128 would be.
        chains: If given, all examples share this many optimizations, which estimate the scores'
            first-order limit to within about √(2/chains) of each.
        input_key: The name or position of the inputs in a batch; a list, for several inputs.
        label_key: The name or position of the labels in a batch.
    """
    if not isinstance(summary, Summary):
        raise FsdError(
            f"self_influence takes a summary from fit or load, not a {type(summary).__name__}."
        )
    lr = checked("lr", PositiveFloat, lr)
    damping = checked("damping", NonNegativeFloat, damping)
    if damping * lr > 1:
        raise FsdError(f"damping must be at most 1/lr, not {damping}.")
    steps, chains = checked("steps", Count | None, steps), checked("chains", Count | None, chains)
    dtype, device = placement(summary.anchor)
    if dtype.itemsize < 4:
        raise FsdError(f"{dtype} would round one example's effect away. Call summary.to(float).")
    if not summary.count:
        raise FsdError("Influence needs the summary's count: the size of the training set.")
    distance = summary.distance
    if not distance.provides("loss"):
        raise Unsupported(f"The {distance.name!r} distance has no loss, which influence needs.")
    if distance.temperature != 1:
        raise FsdError(
            f"The loss's divergence is {distance.name!r} at temperature 1. Fit with that."
        )
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(summary.anchor, device),
        private_randomness(derive_seed(summary.seed, "examples"), device),
        warnings.catch_warnings(action="ignore", category=NotFiniteWarning),
    ):
        batches = Batches(examples, dtype, device, input_key=input_key, label_key=label_key)
        layout = inspect_like(summary.selection, summary.anchor, batches, distance)
        batches, selection = layout.batches, layout.selection
        inputs, labels = _read(batches, selection, summary)
        response = Response(
            summary.anchor,
            # The loss is summed over an example's positions, so its divergence must be too.
            lambda network, step: summary(network, draw=step) / summary.scale,
            summary.count,
            distance.name,
            damping,
            lr,
            steps or _EPOCHS * math.ceil(summary.count / _BATCH_SIZE),
            selection,
        )
        _require_one_order(examples, inputs, next(iter(batches))[0])
        if chains is None:
            found = response.solve(inputs, labels)
        else:
            found = response.first_order(inputs, labels, chains, summary.seed)
    if count := int(found.diverged.sum()):
        warnings.warn(
            f"The solve diverged for {count} of {len(inputs)} examples, whose scores are NaN. "
            "Lower lr or steps, or raise damping.",
            stacklevel=2,
        )
    return found


def _read(batches: Batches, selection: Selection, summary: Summary) -> tuple[Tensor, Tensor]:
    pairs = list(batches)
    if pairs[0][1] is None:
        raise FsdError("Influence is a change in loss, so it needs labels. Pass (inputs, labels).")
    names = ([part.name for part in s.parts or ()] for s in (selection, summary.selection))
    is_ragged = batches.picker.pad_id is not None
    if next(names) != next(names) or (selection.parts != summary.selection.parts and not is_ragged):
        raise FsdError("The examples' inputs have other names, shapes or types than the summary's.")
    inputs, labels = (torch.cat(column) for column in zip(*pairs, strict=True))
    outputs = checked_forward(selection.view(summary.anchor), inputs, "anchor")
    rows = outputs.reshape(len(inputs), -1)
    _refuse(rows.isnan().any(1), "gives NaN as an output")
    _refuse(~labels.isfinite(), "has a label that is NaN or infinite")
    activation, classes = summary.distance.definition.activation, outputs.shape[-1]
    if labels.squeeze().shape != tuple(n for n in summary.distance.label_shape(outputs) if n != 1):
        need = "a label for each output. For classes, fit the summary with distance='kl'"
        raise FsdError(
            f"The outputs have shape {tuple(outputs.shape)}, and the labels {tuple(labels.shape)}. "
            "The loss needs "
            f"{'one class number for each row of logits' if activation == 'softmax' else need}."
        )
    if activation == "softmax":
        wrong = (labels != labels.long()) | (labels.long() < 0) | (labels.long() >= classes)
        wrong &= (labels != IGNORED) | (labels[0].numel() == 1)
        _refuse(wrong, f"has a label that is no class number from 0 to {classes - 1}")
    elif activation == "sigmoid":
        _refuse((labels < 0) | (labels > 1), "has a label that is not between 0 and 1")
    return inputs, labels


def _require_one_order(examples: Data, inputs: Tensor, first_again: Tensor) -> None:
    shuffles = isinstance(getattr(examples, "sampler", None), RandomSampler | SubsetRandomSampler)
    if shuffles or not torch.equal(inputs[: len(first_again)], first_again):
        raise FsdError(
            "The examples change from one reading to the next, so no score could be matched to "
            "its row. Turn off shuffling and random augmentation."
        )


def _refuse(flags: Tensor, fault: str) -> None:
    if flags.any():
        raise FsdError(f"Example {int(flags.nonzero()[0, 0])} {fault}.")
