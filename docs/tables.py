"""Rewrites the manual's tables of results, and the README's figure, from the published folder.

A page marks a table with the lines `<!-- table: NAME -->` and `<!-- end -->`. `TABLES` has the
function for each name.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from fsdbench.reports import open_results
from fsdbench.reports.folder.labels import relabelled
from fsdbench.reports.papers.published import TABLE_1, published_accuracy

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
REGION = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

Read = Callable[[str], pd.DataFrame]
"""Gives a result folder's table by its name, as `Results.table` does."""

MNIST = {"dataset": "permuted-mnist", "distance": "euclidean"}
CIFAR = {"dataset": "split-cifar-unofficial-e6f1f620", "distance": "euclidean"}
TEXT = {"dataset": "text-small", "distance": "kl"}
GPT2 = {"dataset": "gpt2-text", "distance": "kl"}
THREE_TEXTS = {"dataset": "gpt2-three-texts", "distance": "kl"}
RESNET = {"dataset": "resnet-cifar-subset-11f4de4b", "distance": "euclidean"}
BENCHMARKS = {
    "split-mnist": "Split MNIST",
    "split-mnist-single-head": "Single head",
    "split-fashion": "Fashion",
    "permuted-mnist": "Permuted",
    "permuted-mnist-wide": "Permuted, 2×512",
}
README_ESTIMATORS = ["mixture", "coreset", "ntk", "bgln-s-cw", "kfac", "ewc"]
README_LEARNERS = [
    "joint",
    "mixture",
    "coreset[variant=equal-bytes]",
    "der[variant=equal-bytes]",
    "lwf",
    "bgln-s",
    "osla",
    "s-fsvi",
    "finetune",
]
INFLUENCE_METHODS = ["mixture", "bgln-d", "ewc", "cg", "pbrf", "none"]


def significant(value: float, digits: int = 3) -> str:
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(abs(rounded))))}f}"


def decimals(places: int) -> Callable[[float], str]:
    """Rounds a score as its CSV file does first, so that a tie falls the same way from either."""
    return lambda value: f"{float(f'{value:.10g}'):.{places}f}"


def factor(value: float) -> str:
    return decimals(3)(value) if value < 2 else significant(value)


def size(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{significant(nbytes / scale)} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    return f"{significant(seconds, 2)} s" if seconds >= 1 else f"{significant(seconds * 1e3, 2)} ms"


def code(name: str) -> str:
    return f"`{name}`"


def accuracy(run: Any) -> str:
    """With the deviation over seeds if there is one, and ‡ if it lacked the full search."""
    if pd.isna(run.accuracy):
        return "Diverged"
    shown = decimals(2)(run.accuracy)
    if pd.notna(run.accuracy_std):
        shown += f" ± {decimals(2)(run.accuracy_std)}"
    return shown if run.is_fair else f"{shown} ‡"


FORMATS: dict[str, tuple[str, Callable[[float], str]]] = {
    "state_nbytes": ("Extra bytes", size),
    "extra_nbytes": ("Extra bytes", size),
    "factor": ("Factor", factor),
    "gradient_cosine": ("Cosine", decimals(3)),
    "spearman": ("Spearman", decimals(4)),
    "kendall": ("Kendall", decimals(3)),
    "band_spearman": ("Band", decimals(3)),
    "penalty_fsd": ("Penalty FSD", significant),
    "old_accuracy": ("Old task", significant),
    "test_accuracy": ("New task", significant),
    "gradient_seconds": ("Gradient", duration),
    "area": ("Area", decimals(3)),
    "check_factor": ("First-order factor", factor),
    "finetuned": ("Fine-tuned", significant),
    "lora": ("LoRA", significant),
    "quantized": ("Quantized", significant),
    "pruned": ("Pruned", significant),
    "nbytes": ("Extra bytes", size),
    "accuracy": ("Accuracy", decimals(2)),
    "test_loss": ("Loss", decimals(3)),
    "gap_closed": ("Gap closed", lambda share: f"{share:.0f}%"),
    "true_fsd": ("True FSD", significant),
    "per_position": ("KL a token", decimals(3)),
    "fsd_removed": ("Removed", lambda share: f"{share:.0f}%"),
    "over_exact": ("÷ `exact`", decimals(2)),
    "real": ("Real activations", factor),
    "anchor": ("The anchor's gates", factor),
    "bernoulli": ("Bernoulli gates", factor),
}
"""For each column of scores, its heading and how to write a value."""


def select(read: Read, table: str, **wanted: object) -> pd.DataFrame:
    """The rows of the `standard` profile that have these values."""
    rows = read(table)
    if table.startswith("continual"):  # `read` may give the file as an earlier release wrote it.
        records = rows[["label", "options"]].to_dict("records")
        rows = rows.assign(label=[relabelled(record)["label"] for record in records])
    for column, value in {"profile": "standard", **wanted}.items():
        rows = rows[rows[column] == value]
    if rows.empty:
        raise LookupError(f"{table} has no rows with {wanted}.")
    return rows


def by_name(read: Read, table: str, study: Mapping[str, str]) -> pd.DataFrame:
    return select(read, table, **study).set_index("name")


def formatted(scores: pd.DataFrame, columns: Iterable[str], first: str) -> pd.DataFrame:
    """These columns as text, after one that is headed `first` and names each row."""
    cells = {first: [code(label) for label in scores.get("label", scores.index)]}
    for column in columns:
        heading, write = FORMATS[column]
        cells[heading] = scores[column].map(write, na_action="ignore").to_numpy()
    return pd.DataFrame(cells)


def headline(read: Read) -> pd.DataFrame:
    names = [*README_ESTIMATORS, "mixture[budget=156800]", "balanced", "layerwise"]
    scores = by_name(read, "leaderboard", MNIST).loc[names].sort_values("factor")
    return formatted(scores, ["factor", "penalty_fsd", "extra_nbytes"], "Estimator")


def leaderboard(read: Read, study: Mapping[str, str], *costs: str) -> pd.DataFrame:
    scores = by_name(read, "leaderboard", study).query("name == estimator and factor.notna()")
    scores = scores.sort_values("factor")
    columns = ["factor", "spearman", "band_spearman", "gradient_cosine", "penalty_fsd"]
    return formatted(scores, [*columns, *costs], "Estimator")


def predictors(read: Read) -> pd.DataFrame:
    """Rank correlations with Penalty FSD, turned so that 1 is a perfect prediction."""
    scores = by_name(read, "leaderboard", MNIST).query("name == estimator and not reference")
    rest = scores.drop(["kfac", "ekfac", "layerwise"])
    groups = {f"All {len(scores)}": scores, "Without `kfac`, `ekfac` and `layerwise`": rest}
    signs = {"gradient_cosine": -1, "factor": 1}
    cells = {
        heading: [
            decimals(2)(sign * group[score].corr(group["penalty_fsd"], method="spearman"))
            for score, sign in signs.items()
        ]
        for heading, group in groups.items()
    }
    return pd.DataFrame({"Score": list(map(code, signs)), **cells})


def frontier(read: Read, study: Mapping[str, str], estimators: list[str]) -> pd.DataFrame:
    scores = by_name(read, "frontier_scores", study).sort_values("state_nbytes")
    scores = scores[scores["estimator"].isin(estimators)]
    return formatted(scores, ["state_nbytes", "factor", "penalty_fsd"], "Estimator")


def ablation(read: Read) -> pd.DataFrame:
    rows = select(read, "ablation_scores", **MNIST)
    scores = rows.pivot(index="inputs", columns="gates", values="factor")
    scores = scores.loc[["real", "mixture", "gaussian", "diagonal"]]
    return formatted(scores, ["real", "anchor", "bernoulli"], "Inputs")


def fidelity(read: Read, study: Mapping[str, str]) -> pd.DataFrame:
    scores = by_name(read, "fidelity_scores", study).sort_values("factor")
    return formatted(scores, ["factor", "spearman", "kendall"], "Estimator")


def families(read: Read, study: Mapping[str, str]) -> pd.DataFrame:
    rows = select(read, "families_scores", **study)
    scores = by_name(read, "fidelity_scores", study).sort_values("factor")
    scores = scores.join(rows.pivot(index="name", columns="family", values="factor"))
    columns = ["factor", "spearman", "finetuned", "lora", "quantized", "pruned"]
    return formatted(scores, columns, "Estimator")


def penalties(read: Read, study: Mapping[str, str]) -> pd.DataFrame:
    scores = by_name(read, "minimization_scores", study).sort_values("true_fsd")
    scores = scores.rename(columns={"true_fsd": "penalty_fsd"})
    return formatted(scores, ["penalty_fsd", "old_accuracy", "test_accuracy"], "Penalty")


def on_summaries(read: Read, table: str, study: Mapping[str, str], *columns: str) -> pd.DataFrame:
    """Of `merging` or `repair`, with the best by the first column on top."""
    scores = by_name(read, table, study).rename(columns={"test_accuracy": "accuracy"})
    scores = scores.sort_values(columns[0], ascending=columns[0] != "accuracy", kind="stable")
    scores["nbytes"] = scores["nbytes"].where(scores["estimate_before"].notna())
    return formatted(scores, [*columns, "nbytes"], "Method")


def influence(read: Read) -> pd.DataFrame:
    rows = select(read, "influence_scores", damping=0.001)
    table = rows.pivot(index="name", columns="dataset", values="factor").loc[INFLUENCE_METHODS]
    table = table.map(significant, na_action="ignore")
    return table.rename(index=code, columns=code).reset_index(names="Method")


def mislabels(read: Read) -> pd.DataFrame:
    scores = by_name(read, "mislabels_scores", {"dataset": "mnist"})
    scores = scores.sort_values("area", ascending=False)
    return formatted(scores, ["area", "check_factor"], "Method")


def continual_runs(read: Read) -> pd.DataFrame:
    """`given` marks the runs whose settings are the authors', or were given with the command."""
    runs = select(read, "continual_scores", distance="tuned")
    by_authors = runs["label"].str.contains("variant=authors")
    nothing_to_tune = runs["chosen_by"].fillna("") == ""
    runs = runs.assign(is_fair=runs["full_search"] | by_authors | nothing_to_tune)
    return runs.assign(
        cell=[accuracy(run) for run in runs.itertuples()],
        given=(runs["chosen_by"] == "user") | by_authors,
    )


def continual(read: Read) -> pd.DataFrame:
    runs = continual_runs(read).query("not given")
    runs = runs[runs["dataset"].isin(BENCHMARKS)]
    table = runs.pivot(index="label", columns="dataset", values="cell")[list(BENCHMARKS)]
    permuted = runs[runs["dataset"] == "permuted-mnist"].set_index("label")
    table["Stored"] = permuted["nbytes"].map(size)
    return table.rename(index=code, columns=BENCHMARKS).reset_index(names="Method")


def continual_headline(read: Read) -> pd.DataFrame:
    table = continual(read).set_index("Method").loc[[code(name) for name in README_LEARNERS]]
    return table[["Split MNIST", "Single head", "Permuted", "Stored"]].reset_index()


def first_task(read: Read, run: Any) -> str:
    """The accuracy on task 1 after the last task."""
    same = {"dataset": run.dataset, "label": run.label, "learned": run.tasks}
    return decimals(1)(select(read, "continual_matrix", **same, task=1)["accuracy"].mean())


def given_settings(read: Read) -> pd.DataFrame:
    rows = [
        [BENCHMARKS[run.dataset], code(run.label), run.cell, first_task(read, run)]
        for run in continual_runs(read).query("given").itertuples()
    ]
    return pd.DataFrame(sorted(rows), columns=["Benchmark", "Method", "Accuracy", "First task"])


def cifar(read: Read, longer: bool = False) -> pd.DataFrame:
    """With the profile's schedule, or with the `longer` one that their labels name."""
    runs = continual_runs(read).sort_values("accuracy", ascending=False)
    runs = runs[runs["dataset"] == CIFAR["dataset"]]
    rows = []
    for run in runs[runs["label"].str.contains("epochs=") == longer].itertuples():
        paper = ""
        if "split-cifar" in TABLE_1.get(run.method, {}):
            paper = decimals(2)(published_accuracy("paper", run.method, "split-cifar"))
        rows.append([code(run.method), run.cell, paper, first_task(read, run), size(run.nbytes)])
    return pd.DataFrame(rows, columns=["Method", "Accuracy", "Paper", "First task", "Stored"])


def toy(read: Read) -> pd.DataFrame:
    scores = by_name(read, "toy_scores", {"dataset": "toy-curve"}).sort_values("task1_error")
    write = decimals(3)
    cells = {
        heading: scores[error].map(write) + " ± " + scores[f"{error}_std"].map(write)
        for heading, error in {"Task 1": "task1_error", "Task 2": "task2_error"}.items()
    }
    return pd.DataFrame(cells).rename(index=code).reset_index(names="Method")


def claims(read: Read) -> pd.DataFrame:
    verdicts = ["Reproduced", "Not reproduced", "Level", "Not tested"]
    rows = []
    for claim, checks in read("claims").groupby("claim", sort=False):
        statement = checks["statement"].iloc[0].split(". ")[0].removesuffix(".")
        counts = [checks["verdict"].str.startswith(verdict.lower()).sum() for verdict in verdicts]
        rows.append([code(claim), statement, *(str(count or "") for count in counts)])
    return pd.DataFrame(rows, columns=["Claim", "Statement", *verdicts])


TABLES: dict[str, Callable[[Read], pd.DataFrame]] = {
    "headline": headline,
    "leaderboard": lambda read: leaderboard(read, MNIST, "extra_nbytes", "gradient_seconds"),
    "kl-leaderboard": partial(leaderboard, study=MNIST | {"distance": "kl"}),
    "predictors": predictors,
    "mnist-frontier": partial(frontier, study=MNIST, estimators=["mixture", "coreset"]),
    "ablation": ablation,
    "cifar-fidelity": partial(fidelity, study=CIFAR),
    "influence": influence,
    "mislabels": mislabels,
    "text-fidelity": partial(families, study=TEXT),
    "text-penalties": partial(penalties, study=TEXT),
    "text-frontier": partial(frontier, study=TEXT, estimators=["coreset", "ngram", "self-sample"]),
    "gpt2-fidelity": partial(families, study=GPT2),
    "gpt2-penalties": partial(penalties, study=GPT2),
    "resnet-fidelity": partial(families, study=RESNET),
    "resnet-penalties": partial(penalties, study=RESNET),
    "mnist-merging": lambda read: on_summaries(
        read, "merging_scores", MNIST, "accuracy", "true_fsd"
    ),
    "gpt2-merging": lambda read: on_summaries(
        read, "merging_scores", THREE_TEXTS, "test_loss", "gap_closed", "per_position"
    ),
    "mnist-repair": lambda read: on_summaries(read, "repair_scores", MNIST, "accuracy", "true_fsd"),
    "gpt2-repair": lambda read: on_summaries(
        read, "repair_scores", GPT2, "per_position", "fsd_removed", "test_loss"
    ),
    "resnet-repair": lambda read: on_summaries(
        read, "repair_scores", RESNET, "true_fsd", "over_exact", "accuracy"
    ),
    "continual": continual,
    "continual-headline": continual_headline,
    "cifar": cifar,
    "cifar-longer": partial(cifar, longer=True),
    "given-settings": given_settings,
    "toy": toy,
    "claims": claims,
}


def markdown(table: pd.DataFrame) -> str:
    """Columns of numbers are aligned on the right."""
    table = table.fillna("")
    rules = ["--:" if table[column].str.match(r"\d").any() else "---" for column in table]
    heading, *rows = ("| " + " | ".join(row) + " |\n" for row in [table.columns, *table.to_numpy()])
    return "".join([heading, "|" + "|".join(rules) + "|\n", *rows])


def with_tables(text: str, read: Read) -> str:
    """A page's text, with every marked table made anew."""
    return REGION.sub(lambda found: found[1] + markdown(TABLES[found[2]](read)) + found[3], text)


def main() -> None:
    results = open_results(DOCS / "results")
    read = cache(results.table)
    for page in PAGES:
        text = page.read_text("utf-8")
        if (new := with_tables(text, read)) != text:
            page.write_text(new, "utf-8")
            print(f"Updated {page.name}. Check that its prose still fits the tables.")
    figure = results.figure(
        "figure-3a-ratio",
        estimators=README_ESTIMATORS,
        profile="standard",
        dataset=MNIST["dataset"],
        distance=MNIST["distance"],
    )
    figure.savefig(DOCS / "fidelity.png")


if __name__ == "__main__":
    main()
