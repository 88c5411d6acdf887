"""A few passes before any job starts, which show whether a network and its data fit."""

import dataclasses

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.inputs.inspection import InputOptions, inspect
from fsdbench.estimators.networks.checks import require_deterministic
from fsdbench.estimators.networks.copies import freeze, frozen_copy
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.running import Head, placement
from fsdbench.harness.engine.jobs import Result
from fsdbench.harness.models.heads import task_view
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import train

_ROWS = 8


def preflight(anchor: Anchor, distance: str) -> None:
    """Raises `FsdError` for what would fail every job, or give wrong numbers."""
    try:
        with private_randomness(0, torch.device(anchor.device)):
            _preflight(anchor, distance)
    except FsdError:
        raise
    except Exception as error:
        raise FsdError(
            f"{anchor.data.network} fails on examples of shape {anchor.data.input_shape}: "
            f"{describe(error)}"
        ) from error


def _preflight(anchor: Anchor, distance: str) -> None:
    data, model = anchor.data, anchor.initial_network()
    whole, first = model.network if isinstance(model, Head) else model, anchor.examples(1)
    few = first.select(torch.arange(min(_ROWS, len(first.inputs))))
    outputs = _outputs(whole, few.inputs)
    _require_shape(data, outputs, few.labels)
    outputs = _outputs(model, few.inputs)
    # A given anchor must be the same function for every seed.
    again = anchor if anchor.weights is None else dataclasses.replace(anchor, seed=anchor.seed + 1)
    rebuilt = freeze(again.network(Result(tensors=model.state_dict())))
    with evaluating(model, few.inputs.device):
        require_deterministic(model, few.inputs, "network", rebuilt)
    for task in range(1, data.tasks + 1):
        _outputs(task_view(model, data, task), _extremes(anchor.examples(task)))
    _require_distance(anchor, model, few, distance)
    frozen_copy(model)
    _require_training(data, model, few)


def _outputs(model: nn.Module, inputs: Tensor) -> Tensor:
    with torch.no_grad():
        found: object = model.eval()(inputs.clone())
    if not isinstance(found, Tensor) or not found.is_floating_point():
        kind = getattr(found, "dtype", type(found).__name__)
        raise FsdError(f"The network returns {kind}. Have it return one tensor of raw outputs.")
    if not found.isfinite().all():
        raise FsdError("The network's outputs on the data hold NaN or infinity.")
    return found


def _extremes(examples: Examples) -> Tensor:
    """The rows with the least and the greatest value, which an embedding table may lack."""
    rows = examples.inputs.reshape(len(examples.inputs), -1)
    return examples.inputs[torch.stack([rows.amin(1).argmin(), rows.amax(1).argmax()])]


def _require_shape(data: TaskSequence, outputs: Tensor, labels: Tensor) -> None:
    shape, wanted = tuple(outputs.shape), tuple(labels.shape)
    found = f"{data.network} gives outputs of shape {shape} for labels of shape {wanted}"
    if data.multi_head:
        if shape != (len(labels), data.outputs):
            raise FsdError(
                f"{found}, but {data.tasks} heads of {data.classes} need {data.outputs} outputs."
            )
    elif data.loss != "cross-entropy":
        if shape not in (wanted, (*wanted, 1)):
            raise FsdError(f"{found}. The {data.loss} loss needs one output for each label.")
    elif shape[:-1] != wanted or shape[-1] < 2:
        raise FsdError(f"{found}. Cross-entropy needs one more axis, last, with a score per class.")
    elif shape[-1] < data.classes:
        raise FsdError(
            f"{data.network} scores {shape[-1]} classes, but the labels go up to "
            f"{data.classes - 1}. Number the classes from 0, or check --target."
        )


def _require_distance(anchor: Anchor, model: nn.Module, few: Examples, distance: str) -> None:
    """The loss takes the outputs for logits too, whatever the distance."""
    loss = anchor.data.loss
    Distance(distance).require_trained_by(loss)
    of_loss = {"cross-entropy": ["kl"], "binary": ["bernoulli-kl"], "squared": []}[loss]
    for name in dict.fromkeys([distance, *of_loss]):
        batches = Batches(few if loss == "cross-entropy" else few.inputs, *placement(model))
        try:
            inspect(
                model, batches, InputOptions(name, class_axis=-1 if few.labels.ndim > 1 else None)
            )
        except FsdError as error:
            if name == distance:
                raise
            raise FsdError(
                f"The network's outputs are probabilities, and the {loss} loss would take them for "
                "logits. Have it return logits."
            ) from error


def _require_training(data: TaskSequence, model: nn.Module, few: Examples) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FsdError("All of the network's parameters are frozen, so it cannot be trained.")
    try:
        list(train(model, few, lr=1e-3, batch_size=_ROWS, stops=[1], seed=0, loss=data.loss))
    except Exception as error:
        raise FsdError(f"A training step of {data.network} fails: {describe(error)}") from error
