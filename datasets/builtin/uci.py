"""The five regression tables of the influence experiment, from files or from OpenML."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from mlxtend.data import boston_housing_data
from numpy.typing import NDArray

from fsdbench.datasets.builtin.downloads import downloading
from fsdbench.datasets.readers.interface import ReadOptions
from fsdbench.datasets.readers.opening import read_text
from fsdbench.datasets.readers.tables.numeric import read_table
from fsdbench.datasets.tasks import Examples, Split, TaskSequence, fingerprint
from fsdbench.estimators import FsdError


@dataclass(frozen=True)
class TableFacts:
    """What tells the right table from its variants, in whatever order its rows and inputs come."""

    title: str
    openml_id: int
    rows: int
    inputs: int
    target_mean: float
    input_mean: float


TABLES = {
    "concrete": TableFacts("Concrete's compressive strength", 44959, 1030, 8, 35.818, 298.6482),
    "energy": TableFacts("Buildings' heating load", 44960, 768, 8, 22.307, 147.4217),
    "housing": TableFacts("Boston's house prices", 531, 506, 13, 22.533, 70.07397),
    "kin8nm": TableFacts("A robot arm's kinematics", 189, 8192, 8, 0.714, 0.002472783),
    "wine": TableFacts("Red wines' quality", 40691, 1599, 11, 5.636, 8.134219),
}


@dataclass(frozen=True, eq=False)
class Table(TaskSequence):
    """One task, with no test split. Every column has mean 0 and deviation 1, the target too."""

    values: NDArray[np.float32]

    def examples(self, task: int, split: Split) -> Examples:
        self.require(task, split)
        rows = torch.tensor(self.values if split == "train" else self.values[:0])
        return Examples(rows[:, :-1].contiguous(), rows[:, -1:].contiguous())


def uci_table(name: str, network: str, data_dir: Path) -> Table:
    """From `uci/NAME.txt` or `NAME.txt`, with the target last; else downloaded to the first."""
    paths = [data_dir / "uci" / f"{name}.txt", data_dir / f"{name}.txt"]
    path = next((path for path in paths if path.exists()), paths[0])
    if not path.exists():
        _download(name, path)
    stored = read_table(path, read_text(path, None)[0], ReadOptions(target="-1"))
    try:
        values = np.column_stack([stored.inputs, np.asarray(stored.labels, np.float64)])
    except ValueError as error:
        raise FsdError(f"The last column of {path} must hold numbers: {error}") from error
    _require_facts(name, values, str(path))
    if abs(values[:, :-1].mean() - TABLES[name].input_mean) > 1e-5 * np.abs(values[:, :-1]).mean():
        name += f"-unofficial-{fingerprint(values)[:8]}"
    return _standardized(name, network, values)


def embedded_housing(name: str, network: str, data_dir: Path) -> Table:
    return _standardized(name, network, np.column_stack(boston_housing_data()))


def _standardized(name: str, network: str, values: NDArray[np.float64]) -> Table:
    deviations = values.std(0)
    scaled = (values - values.mean(0)) / np.where(deviations > 0, deviations, 1)
    features, content = values.shape[1] - 1, fingerprint(values)
    rows = scaled.astype(np.float32)
    return Table(name, network, content, features, 1, rows, tasks=1, loss="squared")


def _require_facts(name: str, values: NDArray[np.float64], where: str) -> None:
    known, (rows, columns) = TABLES[name], values.shape
    if (rows, columns) != (known.rows, known.inputs + 1):
        raise FsdError(
            f"{name} has {known.rows} rows of {known.inputs} inputs and a target, but {where} has "
            f"{rows} rows of {columns} columns."
        )
    if not abs((mean := values[:, -1].mean()) - known.target_mean) < 1e-3:
        raise FsdError(
            f"The target of {name} has the mean {known.target_mean}, but the last column of "
            f"{where} has {mean:.5g}. Is it another variant, or in another order?"
        )
    if not np.isfinite(values).all():
        raise FsdError(f"{where} holds NaN or infinity.")


def _download(name: str, path: Path) -> None:
    from sklearn.datasets import fetch_openml

    number, what = TABLES[name].openml_id, "this table there, with the target last"
    with downloading(name, path.parent, what, [path.name]) as scratch:
        try:
            # The default parser fails on categories with pandas 3.1 and scikit-learn 1.9.
            found = fetch_openml(
                data_id=number, cache=False, n_retries=1, as_frame=True, parser="liac-arff"
            )
            # Some columns arrive as categories, whose names are the numbers.
            table = found.data.drop(columns="cooling_load", errors="ignore").join(found.target)
            values = table.astype(str).to_numpy(np.float64)
        except (ValueError, TypeError, KeyError) as error:
            raise RuntimeError(f"OpenML's data set {number} is not as expected: {error}") from error
        _require_facts(name, values, f"OpenML's data set {number}")
        np.savetxt(scratch / path.name, values, "%.17g")
        (scratch / path.name).rename(path)
