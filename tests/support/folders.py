"""Result folders with made-up measurements."""

import dataclasses

from fsdbench.harness.results import Piece, add_pieces, claim
from fsdbench.harness.worker import Outcome
from fsdbench.reports.schema import MEASURED

RUN = {
    "profile": "quick",
    "settings": {},
    "seeds": [1],
    "data": {},
    "commit": None,
    "versions": {},
    "hardware": {},
    "threads": 1,
}


def piece(experiment, label, rows=(), seed=1, keeps=False, source="a", **columns):
    columns = {
        "profile": "quick",
        "dataset": "digits",
        "distance": "euclidean",
        "estimator": label,
        "label": label,
        "options": "",
        "headline": True,
        "seed": seed,
        **columns,
    }
    origin = {"source": source, "keeps_examples": keeps}
    return Piece(experiment, columns, origin, Outcome("done"), list(rows))


def fidelity(label, factor, **keywords):
    """Twelve pairs, each off by `factor`."""
    rows = [
        {"task": 2, "lr": lr, "steps": n, "true_fsd": lr * n, "estimate": factor * lr * n}
        for lr in (0.1, 0.7, 1.3)
        for n in (1, 3, 10, 30)
    ]
    return piece("fidelity", label, rows, **keywords)


def minimization(label, points, **keywords):
    """`points` are (strength, accuracy, true FSD), and the target is 90."""
    rows = [
        {"strength": strength, "steps": 1, "true_fsd": fsd, "accuracy": accuracy}
        | {"test_accuracy": 50, "diverged": fsd is None, "target_accuracy": 90}
        for strength, accuracy, fsd in points
    ]
    return piece("minimization", label, rows, **keywords)


def cost(label, nbytes, processor="some CPU", reference=0.001, **keywords):
    row = {name: kind(1000) for name, kind in MEASURED["cost"].items()}
    row |= {"nbytes": nbytes, "gradient_seconds": 0.002, "processor": processor}
    return piece("cost", label, [row | {"reference_seconds": reference}], **keywords)


def failed(sound, message):
    return dataclasses.replace(sound, outcome=Outcome("failed", message), rows=[])


def write(folder, *pieces, **run):
    with claim(folder):
        add_pieces(folder, pieces, f"run {run}", RUN | run)
    return folder
