"""Result folders with made-up measurements, and their pages."""

import dataclasses
from html.parser import HTMLParser
from statistics import fmean

import pandas as pd

from fsdbench.harness.engine.worker import Outcome
from fsdbench.harness.runs.results import Piece, add_pieces, claim
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.folder.schema import declared_tables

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
CURVE = [(1, 95, 9), (10, 91, 2), (100, 80, 1)]
"""Points for `minimization` whose best strength is the middle one."""
ANCHOR = {"seed": 1, "split": "test", "score": 62.5, "constant_score": 60}


def columns_of(table):
    return declared_tables()[table].columns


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


def fitted(label, factors, nbytes=1000, **keywords):
    """`fidelity` with a fit for each of the factors."""
    rows = [
        row | {"fit": number, "nbytes": nbytes}
        for number, factor in enumerate(factors)
        for row in fidelity(label, factor).rows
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
    row = {name: kind(1000) for name, kind in columns_of("cost").items()}
    row |= {"nbytes": nbytes, "gradient_seconds": 0.002, "processor": processor}
    return piece("cost", label, [row | {"reference_seconds": reference}], **keywords)


def continual(label, matrix, *, diverged=False, nbytes=1000, run=(), **keywords):
    """A run's two pieces. `matrix[i][j]` is task j's accuracy after task i; `run` edits its row."""
    keywords = _sequential(label, "split-mnist", keywords)
    row = {
        **{"method": keywords["estimator"], "scenario": "multi-head", "network": "mlp-2x256"},
        **{"tasks": len(matrix), "epochs": 15, "strength": 1.0, "penalty_distance": "kl"},
        **{"temperature": None, "chosen_by": "shipped", "at_edge": False, "diverged": diverged},
        **dict.fromkeys(["accuracy", "backward_transfer", "nbytes"]),
    }
    if not diverged:
        row |= {"accuracy": fmean(matrix[-1]), "nbytes": nbytes * len(matrix)}
        if matrix[0][0] is not None:
            changes = [matrix[-1][i] - accuracies[i] for i, accuracies in enumerate(matrix[:-1])]
            row["backward_transfer"] = fmean(changes)
    cells = [
        {"learned": i, "task": j, "accuracy": value, "nbytes": nbytes * i, "datapoints": 2 * i}
        for i, accuracies in enumerate(matrix[:-1] if diverged else matrix, 1)
        for j, value in enumerate(accuracies, 1)
    ]
    return [
        piece("continual", label, [row | dict(run)], **keywords),
        piece("continual_matrix", label, cells, **keywords),
    ]


def tuning(label, trials, **keywords):
    """`trials` are (strength, distance, temperature, accuracy); no accuracy means divergence."""
    rows = [
        {"trial": number, "screening": False, "strength": strength, "penalty_distance": distance}
        | {"temperature": temperature, "diverged": accuracy is None, "accuracy": accuracy}
        for number, (strength, distance, temperature, accuracy) in enumerate(trials, 1)
    ]
    return piece("tuning", label, rows, **_sequential(label, "split-mnist", keywords))


def toy(label, data, functions, **keywords):
    """For each task, its points and the function after it: lists of (x, y)."""
    rows = [
        {"kind": kind, "task": task, "x": x, "y": y}
        for kind, tasks in (("data", data), ("function", functions))
        for task, points in enumerate(tasks, 1)
        for x, y in points
    ]
    return piece("toy", label, rows, **_sequential(label, "toy-curve", keywords))


def uncertainty(label, points, **keywords):
    """`points` are (kind, task, x, y, value)."""
    rows = [dict(zip(columns_of("uncertainty"), point, strict=True)) for point in points]
    return piece("uncertainty", label, rows, **_sequential(label, "toy-plane", keywords))


def influence(label, lost=0, **keywords):
    """Ten points, with perfect estimates, but for the first `lost`, which diverged."""
    rows = [
        {"method": label, "damping": 0.001, "point": point, "true_influence": 1.0 + point}
        | {"estimate": None if point < lost else 1.0 + point, "diverged": point < lost}
        | {"residual": None, "seconds": 1.0, "base_lr": 0.1}
        for point in range(10)
    ]
    return piece("influence", label, rows, **keywords)


def _sequential(label, dataset, keywords):
    estimator = label.partition("[")[0]
    columns = {"estimator": estimator, "headline": label == estimator}
    return columns | {"dataset": dataset, "distance": "tuned"} | keywords


def skipped(finished, message):
    return dataclasses.replace(finished, outcome=Outcome("skipped", message), rows=[])


def failed(finished, message):
    return dataclasses.replace(finished, outcome=Outcome("failed", message), rows=[])


def write(folder, *pieces, **run):
    with claim(folder):
        add_pieces(folder, pieces, f"run {run}", RUN | run)
    return folder


def frame(*pieces):
    return pd.DataFrame([piece.columns | row for piece in pieces for row in piece.rows])


def study_of(folder):
    (chapter,) = read_chapters(folder)
    (study,) = chapter.studies
    return study


def notes_of(folder):
    (chapter,) = read_chapters(folder)
    return [note.text for note in chapter.notes]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data
