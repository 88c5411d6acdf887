"""A few passes before any job starts, which show whether a network and its data fit."""

import dataclasses
import math

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples, TaskSequence
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.distances.averaged import are_probabilities
from fsdbench.estimators.networks.handling import frozen_copy
from fsdbench.harness.engine.jobs import Result
from fsdbench.harness.models.heads import Head, task_view
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import outputs_of, train

_ROWS = 8
# Of the outputs' size. Kernels round differently for batches of different sizes.
_SLACK = 1e-3


def preflight(anchor: Anchor, distance: str) -> list[str]:
    """Raises `FsdError` for what would fail every job, or give wrong numbers. Gives cautions."""
    try:
        with private_randomness(0, torch.device(anchor.device)):
            return _preflight(anchor, distance)
    except FsdError:
        raise
    except Exception as error:
        raise FsdError(
            f"{anchor.data.network} fails on examples of shape {anchor.data.input_shape}: "
            f"{describe(error)}"
        ) from error


def _preflight(anchor: Anchor, distance: str) -> list[str]:
    data, model = anchor.data, anchor.initial_network()
    whole, first = model.network if isinstance(model, Head) else model, anchor.examples(1)
    few = first.select(torch.arange(min(_ROWS, len(first.inputs))))
    outputs = _outputs(whole, few.inputs)
    _require_shape(data, outputs, few.labels)
    outputs = _outputs(model, few.inputs)
    _require_a_function(anchor, model, few.inputs, outputs)
    for task in range(1, data.tasks + 1):
        _outputs(task_view(model, data, task), _extremes(anchor.examples(task)))
    cautions = _require_distance(data, Distance(distance), outputs)
    frozen_copy(model)
    _require_training(data, model, few)
    return cautions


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
    own, wanted = tuple(outputs.shape), tuple(labels.shape)
    found = f"{data.network} gives outputs of shape {own} for labels of shape {wanted}"
    if data.multi_head:
        if own != (len(labels), data.outputs):
            raise FsdError(
                f"{found}, but {data.tasks} heads of {data.classes} need {data.outputs} outputs."
            )
    elif data.loss != "cross-entropy":
        if own not in (wanted, (*wanted, 1)):
            raise FsdError(f"{found}. The {data.loss} loss needs one output for each label.")
    elif own[:-1] != wanted or own[-1] < 2:
        raise FsdError(f"{found}. Cross-entropy needs one more axis, last, with a score per class.")
    elif own[-1] < data.classes:
        raise FsdError(
            f"{data.network} scores {own[-1]} classes, but the labels go up to "
            f"{data.classes - 1}. Number the classes from 0, or check --target."
        )


def _require_a_function(anchor: Anchor, model: nn.Module, inputs: Tensor, outputs: Tensor) -> None:
    """FSD compares functions: outputs must follow from the saved weights and one example."""
    slack = _SLACK * float(outputs.abs().max())

    def differs(others: Tensor) -> bool:
        return others.shape != outputs.shape or not torch.allclose(others, outputs, 0, slack)

    if differs(outputs_of(model, inputs)):
        raise FsdError(
            "The network's outputs vary from call to call in eval mode. "
            "Does it call F.dropout without training=self.training?"
        )
    halves = inputs.split(math.ceil(len(inputs) / 2))
    if differs(torch.cat([outputs_of(model, half) for half in halves])):
        raise FsdError(
            "The network's outputs for one example depend on the rest of the batch in eval mode. "
            "Is there a BatchNorm without running statistics, or a layer without batch_first?"
        )
    # A given anchor must be the same function for every seed.
    again = anchor if anchor.weights is None else dataclasses.replace(anchor, seed=anchor.seed + 1)
    if differs(outputs_of(again.network(Result(tensors=model.state_dict())), inputs)):
        raise FsdError(
            "Two builds of the network give different outputs with the same weights: it holds "
            "random tensors or layers that state_dict() lacks. Register them as buffers or modules."
        )


def _require_distance(data: TaskSequence, distance: Distance, outputs: Tensor) -> list[str]:
    distance.require_trained_by(data.loss)
    distance.require_logits(outputs)
    if data.loss != "cross-entropy" or not are_probabilities(outputs):
        return []
    return [
        "The network's outputs are probabilities, and training applies a second softmax. "
        "Logits train better."
    ]


def _require_training(data: TaskSequence, model: nn.Module, few: Examples) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FsdError("All of the network's parameters are frozen, so it cannot be trained.")
    try:
        list(train(model, few, lr=1e-3, batch_size=_ROWS, stops=[1], seed=0, loss=data.loss))
    except Exception as error:
        raise FsdError(f"A training step of {data.network} fails: {describe(error)}") from error
