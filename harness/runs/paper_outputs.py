"""The papers' figures and tables by name, each with the part of an experiment that it needs."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fsdbench.estimators import FsdError
from fsdbench.harness.planning.experiment import Request, listed_experiments
from fsdbench.harness.planning.methods import Method
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.papers import published
from fsdbench.reports.papers.published import CIFAR, benchmark_of


@dataclass(frozen=True)
class Subset:
    """As much of an experiment as a figure or a table needs. Whatever is None is not narrowed."""

    experiment: str
    benchmark: str | None = None
    labels: Collection[str] | None = None
    """The paper's own methods."""
    name: str = ""
    """The experiment, figure or table that was asked for."""

    def covers(self, dataset: str) -> bool:
        return self.benchmark in (None, dataset, benchmark_of(dataset))

    def wants(self, method: Method, request: Request) -> bool:
        """Plugins, methods that the user named and the profile's `beside_papers` always join."""
        if self.labels is None or "estimators" in request.named or not method.is_built_in:
            return True
        beside = request.profile.settings["methods"]["beside_papers"]
        return method.label.removesuffix(published.AUTHORS) in (*self.labels, *beside)


@dataclass(frozen=True)
class PaperOutput:
    description: str
    subsets: Sequence[Subset]
    files: Sequence[str]
    """The stems of its figures and exported tables."""


def _cells(rows: Mapping[str, Collection[str]]) -> list[Subset]:
    """Those that a published table fills."""
    benchmarks = sorted({benchmark for cells in rows.values() for benchmark in cells})
    return [
        Subset(
            "continual", benchmark, [label for label, cells in rows.items() if benchmark in cells]
        )
        for benchmark in benchmarks
    ]


_TABLE_8 = {label: published.TRANSFER[label] for label in published.TABLE_8}
_TABLE_2 = {label: cells for label, cells in published.TRANSFER.items() if label not in _TABLE_8}
_FIGURE_3 = [Subset("fidelity"), Subset("minimization")]

PAPER_OUTPUTS = {
    "figure-1": PaperOutput(
        "Two tasks in one dimension.", [Subset("toy", "toy-curve")], ["figure-1"]
    ),
    "figure-2": PaperOutput(
        "Storage, task by task.",
        [Subset("continual", CIFAR, ["ewc", "ntk", "fromp", "s-fsvi", "bgln-s"])],
        ["figure-2"],
    ),
    "figure-3": PaperOutput("Both of the next two.", _FIGURE_3, ["figure-3a", "figure-3b"]),
    "figure-3a": PaperOutput("Estimated against true FSD.", _FIGURE_3[:1], ["figure-3a"]),
    "figure-3b": PaperOutput("The true FSD under each penalty.", _FIGURE_3[1:], ["figure-3b"]),
    "figure-4": PaperOutput(
        "Linearized activations against NTK.",
        [Subset("linearization")],
        ["figure-4"],
    ),
    "figure-5": PaperOutput(
        "Each task's accuracy at the end.",
        [Subset("continual", CIFAR, ["ntk", "fromp", "bgln-s", "bgln-s-cw"])],
        ["figure-5"],
    ),
    "figure-6": PaperOutput("Finding wrong labels.", [Subset("mislabels")], ["figure-6"]),
    "table-1": PaperOutput(
        "Accuracy and memory.", _cells(published.TABLE_1), ["table-1", "table-1-bytes"]
    ),
    "table-2": PaperOutput("Backward transfer.", _cells(_TABLE_2), ["table-2"]),
    "table-4": PaperOutput(
        "Self-influence against the PBRF.",
        [Subset("influence", labels=[*published.TABLE_4, "pbrf", "none", "loss"])],
        ["table-4", "table-4-factor"],
    ),
    "table-8": PaperOutput("Backward transfer of BGLN's ablations.", _cells(_TABLE_8), ["table-8"]),
    "s-fsvi-table": PaperOutput("The S-FSVI poster's.", _cells(published.POSTER), ["s-fsvi-table"]),
    "uncertainty": PaperOutput(
        "The poster's picture.", [Subset("toy", "toy-plane")], ["uncertainty"]
    ),
}


def canonical(name: str) -> str:
    """An experiment's name or a paper output's. "Figure 3a" and "fig3a" are `figure-3a`."""
    numbered = re.fullmatch(r"(fig|tab)(?:ure|le)?[-_. ]*(\d+[a-z]?)", name.lower())
    if numbered:
        name = f"{'figure' if numbered[1] == 'fig' else 'table'}-{numbered[2]}"
    if name not in (known := [*listed_experiments(), *PAPER_OUTPUTS]):
        raise FsdError.unknown("experiment, figure or table", name, known)
    return name


def subsets_of(names: Sequence[str]) -> list[Subset]:
    return [
        replace(subset, name=name)
        for name in names
        for subset in (PAPER_OUTPUTS[name].subsets if name in PAPER_OUTPUTS else [Subset(name)])
    ]


def output_files(names: Sequence[str], folder: Path) -> Iterator[str]:
    """A line for each figure or table among the names."""
    written = OwnedFiles(folder, REPORT_RECORD).recorded()
    for name in (name for name in dict.fromkeys(names) if name in PAPER_OUTPUTS):
        files = [
            str(folder / file)
            for stem in PAPER_OUTPUTS[name].files
            for kind in ("figures", "exports")
            for file in written
            if file.startswith((f"{kind}/{stem}.", f"{kind}/{stem}--"))
        ]
        yield f"{name}: {', '.join(files) or 'not drawn, as its methods gave no rows'}"
