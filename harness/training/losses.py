"""What training lowers and what is reported of it, for classes and for real targets."""

import math

from torch import Tensor
from torch.nn import functional

from fsdbench.datasets import TaskSequence
from fsdbench.datasets.tasks import IGNORED, Loss
from fsdbench.estimators import FsdError


def loss_of(loss: Loss, outputs: Tensor, labels: Tensor) -> Tensor:
    """Class scores lie on the last axis. `squared` has the Euclidean distance's scale."""
    if loss == "cross-entropy":
        return functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())
    outputs, labels = outputs.reshape(labels.shape), labels.to(outputs.dtype)
    if loss == "binary":
        return functional.binary_cross_entropy_with_logits(outputs, labels)
    return (outputs - labels).square().sum() / (2 * len(labels))


def score_name(data: TaskSequence) -> str:
    return "R²" if data.loss == "squared" else data.score


def score_of(loss: Loss, outputs: Tensor, labels: Tensor, score: str = "accuracy") -> float:
    """In percent: the labels that are right, or the share of the targets' variance explained.

    The `likelihood` is the geometric mean of the probability that each label is given.
    """
    if loss == "squared":
        labels = labels.double()
        if (labels == labels[:1]).all():
            raise FsdError(f"R² is not defined on a split of {len(labels)} equal targets.")
        residual = (outputs.reshape(labels.shape).double() - labels).square().sum()
        return 100 * float(1 - residual / (labels - labels.mean(0)).square().sum())
    if score == "likelihood":
        return 100 * math.exp(-float(loss_of(loss, outputs, labels)))
    predicted = outputs.reshape(labels.shape) > 0 if loss == "binary" else outputs.argmax(-1)
    return 100 * int((predicted == labels).sum()) / count_labels(labels)


def count_labels(labels: Tensor) -> int:
    """A prompt's positions have none."""
    return int((labels != IGNORED).sum())


def constant_score(data: TaskSequence, labels: Tensor) -> float:
    """The score of the best guess that ignores the inputs."""
    if data.loss == "squared":
        return 0.0
    if data.score == "likelihood":
        shares = labels[labels != IGNORED].unique(return_counts=True)[1] / count_labels(labels)
        return 100 * math.exp(float((shares * shares.log()).sum()))
    guess = labels.cpu().mode(0).values.to(labels)
    return 100 * int(((labels == guess) & (labels != IGNORED)).sum()) / count_labels(labels)
