"""Tables 1, 2 and 8 and the S-FSVI poster's: each method's results after the last task."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from fsdbench.reports.core import verdicts
from fsdbench.reports.core.chapter import Chapter, Note
from fsdbench.reports.core.grid import Column, columns_of, grid_table, methods_of
from fsdbench.reports.core.section import Observed, Output, Section
from fsdbench.reports.folder.schema import GROUP, RawTable
from fsdbench.reports.folder.studies import Study
from fsdbench.reports.papers.published import (
    CIFAR,
    MEMORY,
    POSTER,
    TABLE_8,
    WIDE,
    benchmark_of,
    is_subset,
    official_name,
    published_epochs,
)
from fsdbench.reports.render import text
from fsdbench.reports.render.tables import Printed, ScoreRow, TextTable
from fsdbench.reports.sections.continual.chapter import (
    PENALTY_COLUMNS,
    SCHEDULE_COLUMNS,
    SETTING_COLUMNS,
    ContinualChapter,
    mean_and_deviation,
    setting_lines,
    unlike_settings,
    with_deviation,
)
from fsdbench.reports.sections.continual.figures import (
    accuracy_bytes_figure,
    figure_2,
    figure_5,
    whole_runs,
)

_RUNS = RawTable(
    "continual",
    {
        "method": str,
        "scenario": str,
        "network": str,
        "tasks": int,
        "epochs": int,
        **PENALTY_COLUMNS,
        "chosen_by": str,
        "at_edge": bool,
        "diverged": bool,
        "accuracy": float,
        "backward_transfer": float,
        "nbytes": int,
    },
    keys=(),
    # A learner that takes all tasks at once, as `joint` does, has no backward transfer.
    optional=(*PENALTY_COLUMNS, "chosen_by", "backward_transfer"),
    blank_if_diverged=("accuracy", "nbytes"),
    added={**SCHEDULE_COLUMNS, "rate_searched": bool, "used_options": str},
)
_CELLS = {"learned": int, "task": int, "accuracy": float, "nbytes": int, "datapoints": int}
_CELL_KEYS = ("learned", "task")
# In points of accuracy: less than the tables show.
_ROUNDING = 0.005
# In points of accuracy, below the median method.
_HARDLY_LEARNED = 20
_QUOTED = "as mean ± deviation (seeds). Values after “paper” and “poster” are quoted, not measured"
_SEARCHED = {"shipped", "file", "search"}
_CHOSEN = {"file": "from a file", "search": "searched here", "user": "set by hand"}


def continual_scores(study: Study) -> pd.DataFrame:
    """A row per method and setting. Its scores are blank if any seed diverged."""
    keys, rows = [*GROUP, "method", *SETTING_COLUMNS, "name"], []
    table = study.tables["continual"]
    searched = table["chosen_by"].isin(_SEARCHED) if _searches_no_rate(study) else False
    table = table.assign(full_search=table["rate_searched"] | searched)
    for key, runs in table.groupby(keys, dropna=False):
        row = dict(zip(keys, key, strict=True))
        finished = runs[~runs["diverged"]]
        scored = finished if len(finished) == len(runs) else finished[:0]
        row |= {
            "chosen_by": " and ".join(sorted(set(runs["chosen_by"]) - {""})),
            "at_edge": bool(runs["at_edge"].any()),
            "full_search": bool(runs["full_search"].all()),
            "seeds": len(runs),
            "seeds_diverged": len(runs) - len(finished),
            **mean_and_deviation(scored[["accuracy", "backward_transfer"]]),
            "nbytes": scored["nbytes"].mean(),
            "finished_accuracy": finished["accuracy"].mean(),
            "published_epochs": published_epochs(row["estimator"], row["label"], row["dataset"]),
        }
        rows.append(row | {"shortened": row["epochs"] < row["published_epochs"]})
    return pd.DataFrame(rows)


def _searches_no_rate(study: Study) -> bool:
    """As on Split CIFAR, where the full search is one of the strength alone."""
    runs = (study.runs[piece["run"]] for piece in study.pieces_of("continual"))
    searches = (run.get("settings", {}).get("continual", {}).get("tuning") or {} for run in runs)
    return all(search.get("only_strength") for search in searches)


def _accuracy_cell(row: ScoreRow) -> list[str]:
    lines = [_over_seeds(row, "accuracy")]
    if 0 < row["seeds_diverged"] < row["seeds"]:
        lines.append(f"the rest: {row['finished_accuracy']:.2f}")
    return lines


def _over_seeds(row: ScoreRow, score: str) -> str:
    value = _divergence(row) or f"{with_deviation(row, score, 2)} ({row['seeds']})"
    if value.startswith(text.BLANK):
        return text.BLANK
    return f"{value}†" if row["shortened"] else value


def _divergence(row: ScoreRow) -> str:
    diverged, seeds = row["seeds_diverged"], row["seeds"]
    if diverged == seeds:
        return f"diverged ({seeds})"
    return f"{diverged} of {seeds} diverged" if diverged else ""


def _with_whole_cifar(columns: list[Column]) -> list[Column]:
    """Published values never share a cell with a subset's. They get a column of their own."""
    names = [official_name(column.dataset) for column in columns]
    if CIFAR in names or not any(map(is_subset, names)):
        return columns
    return [*columns, Column(CIFAR, [], [])]


def accuracy_table(chapter: Chapter) -> TextTable | None:
    """Where some cells had their benchmark's full search, those with a smaller one are marked."""
    columns = _with_whole_cifar(columns_of(chapter, "continual"))
    mixed = any(row["full_search"] for column in columns for row in column.rows)

    def cell(row: ScoreRow) -> list[str]:
        first, *rest = _accuracy_cell(row)
        if mixed and _SEARCHED & set(row["chosen_by"].split()) and not row["full_search"]:
            first += "‡"
        return [first, *rest]

    return grid_table(columns, cell, ("accuracy", ["paper", "poster"]))


def memory_table(chapter: Chapter) -> TextTable | None:
    table = grid_table(
        columns_of(chapter, "continual"),
        lambda row: [_divergence(row) or text.nbytes(row["nbytes"])],
    )
    if table is None:
        return None
    lines = [replace(line, cells=[*line.cells, MEMORY.get(line.name, "")]) for line in table.lines]
    return replace(table, headings=[*table.headings, "Paper's formula\nfor each task"], lines=lines)


def _disagreements(study: Study) -> Iterator[str]:
    """A run's accuracy is the mean of its matrix's last row."""
    if not {"continual", "continual_matrix"} <= study.tables.keys():
        return
    matrix, runs = study.tables["continual_matrix"], study.tables["continual"]
    final = (
        matrix[matrix["learned"] == matrix["tasks"]].groupby(["name", "seed"])["accuracy"].mean()
    )
    gaps = (runs.set_index(["name", "seed"])["accuracy"] - final).abs()
    if names := sorted({name for name, _ in gaps.index[gaps > _ROUNDING]}):
        yield f"continual.csv and continual_matrix.csv disagree about {', '.join(names)}."


def _unlearned(study: Study) -> Iterator[tuple[str, str]]:
    """The label of each method that hardly learned some task, with a caution about it."""
    if (matrix := study.tables.get("continual_matrix")) is None:
        return
    fresh = matrix[matrix["learned"] == matrix["task"]].groupby(["name", "task"])["accuracy"].mean()
    behind = fresh[fresh < fresh.groupby("task").transform("median") - _HARDLY_LEARNED]
    for name, rows in behind.reset_index().astype({"task": int}).groupby("name"):
        tasks = f"{text.plural('task', len(rows))} {', '.join(map(str, rows['task']))}"
        caution = (
            f"{name} was over {_HARDLY_LEARNED} points behind the median method right after "
            f"learning {tasks}. That lowers its accuracy, and flatters its backward transfer."
        )
        yield matrix["label"][matrix["name"] == name].iloc[0], caution


class Accuracy(Section):
    name, chapter, position = "continual", ContinualChapter, 110
    across_datasets = unfolded = True
    raw_tables = (_RUNS,)
    paired = ("accuracy", "backward_transfer")
    tables = (
        Output("table-1", accuracy_table, f"Accuracy after the last task (%), {_QUOTED}"),
        Output(
            "table-1-bytes",
            memory_table,
            "Measured bytes after the last task, beside the paper's formulas",
        ),
    )
    figures = (Output("accuracy-bytes", accuracy_bytes_figure),)

    def score(self, study: Study) -> pd.DataFrame:
        return continual_scores(study)

    def observed(self, rows: pd.DataFrame) -> dict[str, Observed]:
        return {name: Observed(rows[name].to_numpy(float)) for name in self.paired}

    def reductions(self, study: Study) -> list[str]:
        shortened = study.scores[self.name]["shortened"].any()
        return ["fewer epochs a task for some methods"] if shortened else []

    def flags(self, study: Study) -> dict[str, pd.Series]:
        scores = study.scores["continual"]
        return unlike_settings(study, self.name) | {
            "Training diverged on at least one seed": scores["seeds_diverged"] > 0,
            "The tuned strength lies at the edge of those tried": scores["at_edge"],
        }

    def notes(self, chapter: Chapter) -> Iterator[Note]:
        for study in chapter.studies:
            yield from (chapter.caution(study, line) for line in _disagreements(study))
            yield from (chapter.caution(study, line, label) for label, line in _unlearned(study))
        yield from super().notes(chapter)

    def for_terminal(self, subject: Chapter) -> Iterator[Printed]:
        if table := grid_table(columns_of(subject, "continual"), _accuracy_cell):
            yield from ("Accuracy after the last task (%), as mean ± deviation (seeds):", table)

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        counts = change.matched([], "diverged").sum(1)
        yield verdicts.of_counts(f"{change.title}: the count of diverged seeds", *counts)


def transfer_table(chapter: Chapter) -> TextTable | None:
    """Table 2, with the rows of Table 8."""
    return grid_table(
        _with_whole_cifar(columns_of(chapter, "continual")),
        lambda row: [_over_seeds(row, "backward_transfer")],
        ("backward_transfer", ["paper"]),
    )


def table_8(chapter: Chapter) -> TextTable | None:
    table = transfer_table(chapter)
    lines = [line for line in table.lines if line.name in TABLE_8] if table else []
    return replace(table, lines=lines) if table and lines else None


def _is_on_the_poster(dataset: str) -> bool:
    return benchmark_of(dataset) in POSTER["s-fsvi"] and dataset != WIDE


def poster_table(chapter: Chapter) -> TextTable | None:
    """The S-FSVI poster's rows and columns, with its methods' variants. None without S-FSVI."""
    columns = [
        column for column in columns_of(chapter, "continual") if _is_on_the_poster(column.dataset)
    ]
    if "s-fsvi" not in methods_of(columns).values():
        return None
    variants = [label for label, name in methods_of(columns).items() if name in POSTER]
    labels = list(dict.fromkeys([*POSTER, *variants]))
    return grid_table(columns, _accuracy_cell, ("accuracy", ["poster"]), labels)


def settings_table(chapter: Chapter) -> TextTable | None:
    def cell(row: ScoreRow) -> list[str]:
        if row["shortened"]:
            epochs = f"{row['epochs']:g} of {row['published_epochs']:g} epochs"
        else:
            epochs = f"{row['epochs']:g} {text.plural('epoch', row['epochs'])}"
        chosen_by: str = row["chosen_by"]
        return [epochs, *setting_lines(row), _CHOSEN.get(chosen_by, chosen_by)]

    return grid_table(columns_of(chapter, "continual"), cell)


class Matrix(Section):
    name, chapter, position = "continual_matrix", ContinualChapter, 120
    # A learner that takes all tasks at once has no accuracy before the last.
    raw_tables = (
        RawTable(name, _CELLS, _CELL_KEYS, optional=("accuracy", "nbytes", "datapoints")),
    )
    figures = (Output("figure-2", figure_2), Output("figure-5", figure_5))

    def subjects(self, chapter: Chapter) -> list[Study]:
        """Split CIFAR as in the paper and then its subsets, or else the data with most methods."""

        def merit(study: Study) -> tuple[bool, int, float]:
            rows = whole_runs(study.tables[self.name])
            return official_name(study.dataset) == CIFAR, rows["name"].nunique(), rows["task"].max()

        studies = [s for s in chapter.having(self.name) if len(whole_runs(s.tables[self.name]))]
        studies.sort(key=merit, reverse=True)
        return [study for study in studies if benchmark_of(study.dataset) == CIFAR] or studies[:1]

    def compare(self, change: verdicts.Change) -> Iterator[verdicts.Verdict]:
        old = change.old.dropna(subset="accuracy")
        last = old[old["learned"] == change.old["learned"].max()]
        accuracies = replace(change, old=last).matched(_CELL_KEYS, "accuracy")
        yield verdicts.of_accuracies(f"{change.title}: the accuracy", *accuracies)


class Details(Section):
    name, source, chapter, position = "continual_details", "continual", ContinualChapter, 130
    across_datasets = True
    tables = (
        Output("table-2", transfer_table, f"Backward transfer (points), {_QUOTED}"),
        Output("table-8", table_8, f"Backward transfer of BGLN's ablations (points), {_QUOTED}"),
        Output("s-fsvi-table", poster_table, f"Accuracy after the last task (%), {_QUOTED}"),
        Output(
            "schedules",
            settings_table,
            "Epochs a task, strength, distance, temperature (T) and rate",
        ),
    )
