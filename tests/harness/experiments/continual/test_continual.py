"""The experiments continual and toy, and tuning, through the command line."""

import dataclasses
import json
import tomllib
from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from digits import ROOT
from planning import entries_of
from plugins import write_plugin

from fsdbench.datasets import load_dataset
from fsdbench.datasets.builtin.mnist import PairedDigits
from fsdbench.estimators import Unsupported, available
from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine import store
from fsdbench.harness.experiments.continual.experiment import summarize
from fsdbench.harness.experiments.continual.search import Search, best_of
from fsdbench.harness.experiments.continual.tuned import SHIPPED, TunedValue, TunedValues
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.bounds import Finetune
from fsdbench.harness.learners.penalized import Penalized
from fsdbench.harness.planning.profiles import profiles
from fsdbench.harness.planning.selection import read_method
from fsdbench.reports import open_results
from fsdbench.reports.folder.reading import read_manifest, read_rows, unlisted_rows

DATA = ("--dataset", "split-mnist-5k")


@pytest.fixture
def short(tiny):
    tiny["continual"] |= {"tasks": 3}
    tiny["continual"]["options"] |= {"epochs": 1}
    tiny["continual"]["tuning"] |= {"trials": 5, "strengths": [0.01, 100]}
    return tiny["continual"]


@pytest.fixture
def fsdbench(command, short, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)
    return lambda *words, out="out", jobs=1: command(
        *words, "--out", tmp_path / out, "--jobs", jobs
    )


@pytest.fixture
def table(tmp_path):
    return lambda name="continual", out="out": pd.read_csv(tmp_path / out / f"tables/{name}.csv")


def test_accuracy_and_backward_transfer_by_hand():
    r = {(1, 1): 90, (2, 1): 50, (2, 2): 80, (3, 1): 70, (3, 2): 84, (3, 3): 95}
    cells = [{"learned": i, "task": j, "accuracy": a, "nbytes": i} for (i, j), a in r.items()]
    assert summarize(cells) == {"accuracy": 83, "backward_transfer": -8, "nbytes": 3}


def test_a_run_gives_a_row_and_a_matrix_for_each_method(fsdbench, table):
    chosen = "finetune,joint,si[strength=1],coreset[strength=1,anchors=latest,size=10]"
    assert fsdbench("run", "continual", *DATA, "--estimators", chosen).status == 0
    runs, matrix = table().set_index("method"), table("continual_matrix")
    assert list(runs["headline"][["finetune", "joint", "si", "coreset"]]) == [1, 1, 0, 0]
    assert set(runs["scenario"]) == {"multi-head"}
    assert list(runs["backward_transfer"].isna()) == list(runs.index == "joint")
    assert set(matrix.groupby("estimator").size()) == {6}
    last = matrix[matrix["learned"] == 3].groupby("estimator")
    assert last["accuracy"].mean().to_dict() == pytest.approx(runs["accuracy"].to_dict())
    network = 4 * (785 * 100 + 101 * 100 + 101 * 10)
    assert (runs["nbytes"]["finetune"], runs["nbytes"]["si"]) == (network, 2 * network)
    assert 0 < runs["nbytes"]["coreset"] - network - 3 * 10 * 784 <= 3 * 4 * 256
    assert last["datapoints"].first().to_dict() == {
        "coreset": 30,
        "finetune": 0,
        "joint": 2400,
        "si": 0,
    }


def test_an_interrupted_run_resumes_at_a_task_boundary(fsdbench, table, monkeypatch, tmp_path):
    arguments = ("run", "continual", *DATA, "--estimators", "finetune")
    fsdbench(*arguments, out="whole")
    learn, begun = Finetune.learn, []

    def watched(self, state, task, *rest):
        begun.append(task)
        if begun == [1, 2, 3]:
            raise MemoryError
        return learn(self, state, task, *rest)

    monkeypatch.setattr(Finetune, "learn", watched)
    monkeypatch.setattr(store, "SECONDS_PER_BYTE", 0)
    assert [fsdbench(*arguments).status for _ in range(2)] == [1, 0]
    assert begun == [1, 2, 3, 3]
    assert table("continual_matrix").equals(table("continual_matrix", "whole"))
    assert not list((tmp_path / "out/.cache").glob("*.unfinished"))


def test_numbers_depend_on_neither_processes_nor_company(fsdbench, table):
    both = "bgln-s-var[strength=1],si[strength=1]"
    fsdbench("run", "continual", *DATA, "--estimators", both, out="a", jobs=2)
    for spec in reversed(both.split(",")):
        fsdbench("run", "continual", *DATA, "--estimators", spec, out="b")
    assert table("continual_matrix", "a").equals(table("continual_matrix", "b"))


def test_a_run_that_diverges_is_recorded_and_is_no_failure(fsdbench, table):
    done = fsdbench("run", "continual", *DATA, "--estimators", "weights[strength=1,lr=1e30]")
    assert done.status == 0
    assert table()["diverged"].item()
    assert table()[["accuracy", "backward_transfer", "nbytes"]].isna().all(axis=None)


def test_a_plugin_is_tuned_before_it_runs(fsdbench, table, tmp_path):
    chosen = ("--estimators", "first-rows", "--plugin", write_plugin(tmp_path / "p.py"))
    assert fsdbench("run", "continual", *DATA, *chosen).status == 0
    trials, run = table("tuning"), table().iloc[0]
    best = trials.loc[trials["accuracy"].idxmax()]
    assert (len(trials), set(trials["seed"]), run["chosen_by"]) == (5, {42}, "search")
    assert list(run[["strength", "penalty_distance"]]) == list(
        best[["strength", "penalty_distance"]]
    )


def test_tuned_values_are_used_until_their_plugin_changes(fsdbench, table, tmp_path):
    plugin = write_plugin(tmp_path / "p.py", name='a "b".c')
    chosen = (*DATA, "--estimators", 'a "b".c', "--plugin", plugin)
    assert fsdbench("tune", *chosen).status == 0
    saved = tomllib.loads((tmp_path / "out/tuned.toml").read_text())
    fsdbench("run", "continual", *chosen, "--tuned", tmp_path / "out/tuned.toml", out="other")
    run = table(out="other").iloc[0]
    assert run["chosen_by"] == "file"
    assert run["strength"] == saved["quick"]["split-mnist-5k"]['a "b".c']["strength"]
    write_plugin(plugin, name='a "b".c', estimate="value = 100 * value")
    fsdbench("run", "continual", *chosen)
    assert table()["chosen_by"].item() == "search"


def test_every_method_gets_the_same_number_of_trials_and_no_test_set(fsdbench, table, monkeypatch):
    examples = PairedDigits.examples

    def training_only(self, task, split):
        assert split == "train"
        return examples(self, task, split)

    monkeypatch.setattr(PairedDigits, "examples", training_only)
    assert fsdbench("tune", *DATA, "--estimators", "bgln-d-var,coreset,si,finetune").status == 0
    trials = table("tuning").fillna({"penalty_distance": ""}).groupby("estimator")
    assert trials.size().to_dict() == {"bgln-d-var": 5, "coreset": 5, "si": 5}
    distances = trials["penalty_distance"].agg(set).to_dict()
    assert distances == {"bgln-d-var": {"euclidean"}, "coreset": {"euclidean", "kl"}, "si": {""}}


def test_a_best_strength_at_the_edge_is_named(fsdbench, short, table):
    short["tuning"] |= {"trials": 2, "strengths": [1.0, 10.0]}
    done = fsdbench("tune", *DATA, "--estimators", "si")
    assert "si on split-mnist-5k" in done.err
    assert "at the edge" in done.err
    fsdbench("run", "continual", *DATA, "--estimators", "si")
    assert table()["at_edge"].item()


def test_a_chosen_distance_is_kept_and_tuned_for(fsdbench, table):
    fsdbench("run", "continual", *DATA, "--estimators", "coreset,bgln-d-var", "--distance", "kl")
    assert set(table("tuning")["penalty_distance"]) == {"kl"}
    assert table()[["method", "distance", "penalty_distance"]].values.tolist() == [
        ["coreset", "kl", "kl"]
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run fidelity --estimators si", "continual and toy only"),
        ("run cost --estimators ewc[strength=2]", "continual and toy only"),
        ("run continual --estimators s-fsv", "Did you mean 's-fsvi'"),
        ("run continual --estimators ewc[strenght=2]", "Did you mean 'strength'"),
        ("run continual --estimators ewc[strength=-1]", "at least 0"),
        ("run continual --estimators ewc[anchors=all]", "'each' or 'latest'"),
        ("run continual --estimators ewc[temperature=2]", "only to distances of logits"),
        ("run continual --estimators si[network=mlp-2x25]", "Did you mean 'mlp-2x256'"),
        ("run continual --estimators si[variant=wider]", "Unknown variant of si"),
        ("run continual --estimators si[distance=kl]", "Unknown si option"),
        ("run continual --tuned absent.toml", "Cannot read the tuned values"),
        ("run continual --estimators finetune[strength=5]", "takes no strength"),
        ("run continual --estimators si[least_steps=-4]", "at least 0"),
        ("run continual --estimators ewc[distance=euclidean] --distance kl", "contradicts"),
        ("tune --estimators finetune", "none of these methods has a strength"),
        ("run tuning", "Unknown experiment"),
        ("tune --seeds 20", "--seeds"),
    ],
)
def test_a_wrong_call_writes_nothing(fsdbench, tmp_path, words, message):
    done = fsdbench(*words.split())
    assert (done.status, (tmp_path / "out").exists()) == (2, False)
    assert message in done.err


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("si = 3", "si: Input should be a valid dict"),
        ("si = {}", "strength: Field required"),
        ("si = { strength = nan }", "finite number"),
        ("si = { strength = true }", "strength: Input should be a valid number"),
        ("si = { strenght = 1 }", "strenght"),
        ("si = { strength = 1,5 }", "Cannot read"),
    ],
)
def test_a_damaged_file_of_tuned_values_is_refused_and_kept(fsdbench, tmp_path, entry, message):
    path = tmp_path / "values.toml"
    path.write_text(text := f"[quick.split-mnist-5k]\n{entry}\n")
    done = fsdbench("tune", *DATA, "--estimators", "si", "--tuned", path)
    assert (done.status, path.read_text()) == (2, text)
    assert message in done.err


def test_a_file_of_tuned_values_cannot_change_the_distance_asked_for(fsdbench, table, tmp_path):
    path, head = tmp_path / "values.toml", '[quick.split-mnist-5k]\n"coreset[distance=kl]" = '
    arguments = ("run", "continual", *DATA, "--estimators", "coreset", "--tuned", path)
    path.write_text(head + "{ strength = 5, temperature = 2 }")
    assert fsdbench(*arguments, "--distance", "kl").status == 0
    assert list(table().iloc[0][["strength", "penalty_distance", "temperature"]]) == [5, "kl", 2]
    assert "take the shipped ones: coreset" in fsdbench(*arguments).err
    path.write_text(head + "{ strength = 5, distance = 'euclidean' }")
    assert "kl was asked for" in fsdbench(*arguments, "--distance", "kl").err
    path.write_text("[quick.split-mnist-5k]\ncoreset = { strength = 5, distance = 'l2' }")
    assert "Unknown distance 'l2'" in fsdbench(*arguments).err


def test_tuning_keeps_the_files_other_values_and_comments(fsdbench, tmp_path):
    path = tmp_path / "values.toml"
    path.write_text(text := "# Mine.\n[quick.split-mnist-5k]\newc = { strength = 3 }  # A guess.\n")
    assert fsdbench("tune", *DATA, "--estimators", "si", "--tuned", path).status == 0
    assert path.read_text().startswith(text)
    assert {label for _, _, label in TunedValues.read(path).entries} == {"ewc", "si"}


def test_a_raised_version_voids_a_tuned_value(monkeypatch):
    assert ("tuning", 42, "si") not in planned("quick", "continual", DATA[1], specs=["si"])
    monkeypatch.setattr(LEARNERS.find("si"), "version", 2)
    assert ("tuning", 42, "si") in planned("quick", "continual", DATA[1], specs=["si"])


def test_a_plugin_cannot_pass_for_a_learner(fsdbench, tmp_path):
    plugin = write_plugin(tmp_path / "p.py", name="si")
    done = fsdbench("run", "continual", *DATA, "--estimators", "si", "--plugin", plugin)
    assert done.status == 0
    assert "skipped. si is also a learner's name" in done.err


def test_a_table_without_a_test_split(fsdbench, table, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 5))
    pd.DataFrame(rows, columns=list("abcde")).assign(y=1 * (rows[:, 0] > 0)).to_csv(
        tmp_path / "t.csv", index=False
    )
    data = ("--data", tmp_path / "t.csv", "--target", "y", "--network", "mlp-2x100")
    assert (
        fsdbench("run", "continual", *data, "--estimators", "finetune,joint[epochs=2]").status == 0
    )
    first = table("continual_matrix").query("learned == 1").set_index("estimator")
    assert first["datapoints"]["joint"] == 160
    assert first["accuracy"]["finetune"] > 85
    assert "least_steps=0," in first["options"]["joint"]
    assert "least_steps=100," in first["options"]["finetune"]


def test_other_data_gets_continual_only_by_name(run, tmp_path):
    done = run("--estimators", "weights")
    assert "only if you name them: continual, influence, mislabels" in done.err
    pieces = json.loads((tmp_path / "out/run.json").read_text())["pieces"]
    assert not {"continual", "toy"} & {piece["experiment"] for piece in pieces}


def planned(profile, experiment, dataset, named=(), specs=None):
    """With a stand-in of the right shape under the data set's name."""
    chosen = profiles()[profile]
    stand_in = "split-mnist-single-head-5k" if "single-head" in dataset else "split-mnist-5k"
    source = dataset if dataset.startswith("toy") else stand_in
    name = "split-cifar-unofficial-e6f1f620" if dataset == "split-cifar" else dataset
    data = dataclasses.replace(load_dataset(source), name=name)
    methods = [read_method(spec) for spec in specs or [*available(), *LEARNERS.available()]]
    return entries_of([experiment], chosen.on(dataset), data, methods, chosen.seeds, named=named)


CELLS = [
    (profile, experiment, dataset)
    for profile, chosen in profiles().items()
    for experiment, datasets in chosen.sequences.items()
    for dataset in datasets
    if experiment in ("continual", "toy")
]


@pytest.mark.parametrize(("profile", "experiment", "dataset"), CELLS)
def test_every_cell_can_be_planned_and_the_quick_ones_need_no_search(profile, experiment, dataset):
    cells = planned(profile, experiment, dataset)
    assert {table for table, _, _ in cells} & {"continual", "toy", "uncertainty"}
    assert profile != "quick" or not [label for table, _, label in cells if table == "tuning"]


def test_the_shipped_values_are_the_best_of_the_published_searches():
    searches = defaultdict(list)
    for trial in read_rows(ROOT / "docs" / "results", "tuning"):
        if "strength=" not in trial["label"]:
            searches[trial["profile"], trial["dataset"], trial["label"]].append(trial)
    expected = {
        key: TunedValue.of(read_method(key[2]), best_of(trials)) for key, trials in searches.items()
    }
    shipped = TunedValues.read(SHIPPED).entries
    assert expected == {key: shipped[key] for key in expected}
    budgets = {(trials[0].get("lr") is not None, len(trials)) for trials in searches.values()}
    assert budgets <= {(True, 24), (False, 15), (False, 5)}


def test_the_standard_profile_fills_the_cells_of_the_design():
    def seeds(dataset, **more):
        cells = [
            key
            for key in planned("standard", "continual", dataset, **more)
            if key[0] == "continual"
        ]
        return pd.Series([label for _, _, label in cells]).value_counts().to_dict()

    everyone = [*available(), *LEARNERS.available()]
    only_if_named = {"balanced", "ekfac", "layerwise", "ngram", "self-sample", "synthetic"}
    split = seeds("split-mnist")
    assert {split[name] for name in everyone if name not in {"var-gp", *only_if_named}} == {3}
    assert not only_if_named & split.keys()
    assert seeds("split-mnist", named=["estimators"], specs=["ekfac"]) == {"ekfac": 1}
    permuted = seeds("permuted-mnist")
    for name in ("mixture", "bgln-s", "bgln-d", "ntk", "coreset", "s-fsvi"):
        assert permuted[name] == 3
    assert permuted["ewc"] == 1
    assert "kfac" not in seeds("split-cifar")
    assert seeds("split-cifar", named=["estimators"], specs=["kfac"]) == {"kfac": 1}
    assert seeds("split-cifar", named=["estimators", "seeds"], specs=["kfac"]) == {"kfac": 3}


@pytest.mark.parametrize(("dataset", "examples"), [("split-mnist", 40), ("permuted-mnist", 200)])
def test_the_mixture_gets_the_bytes_of_the_rivals_coreset(dataset, examples):
    entries = planned("standard", "continual", dataset)
    options = {label: entry.method.options for (_, _, label), entry in entries.items()}
    assert options["mixture"]["budget"] == 4 * 784 * examples
    assert {options[name]["size"] for name in ("coreset", "ntk", "fromp", "s-fsvi")} == {examples}


def test_the_toys_draw_their_functions_whatever_data_is_chosen(fsdbench, table):
    assert fsdbench("run", "toy", *DATA, "--estimators", "finetune,mixture,s-fsvi").status == 0
    curves = table("toy").query("kind == 'function' and task == 2 and -1.9 < x < -0.3")
    errors = (curves["y"] - np.sin(4 * curves["x"]) - curves["x"] / 2).abs()
    by_method = errors.groupby(curves["estimator"]).mean()
    assert by_method["mixture"] < 0.15 < 0.4 < by_method["finetune"]
    plane = table("uncertainty").query("kind == 'prediction'")
    assert (set(plane["estimator"]), set(plane["task"])) == ({"s-fsvi"}, {1, 2})
    assert plane["value"].between(0, 1).all()


@pytest.mark.parametrize("profile", ["quick", "standard"])
def test_in_figure_1_a_newcomer_gets_the_search_that_its_rivals_had(profile, monkeypatch):
    published = [
        trial
        for trial in read_rows(ROOT / "docs" / "results", "tuning")
        if (trial["dataset"], trial["label"]) == ("toy-curve", "ewc")
    ]
    accuracies, rates = {trial["strength"]: trial["accuracy"] for trial in published}, set()

    def accuracy(search, point, _):
        if point.distance != "euclidean":
            raise Unsupported("As for every regression.")
        learner = point.learner(search.configured)
        rates.add((learner.lr, learner.epochs))
        return accuracies[point.strength]

    monkeypatch.setattr(Search, "_accuracy", accuracy)
    cells = planned(profile, "toy", "toy-curve", named=["estimators"], specs=["coreset"])
    trials = cells["tuning", 42, "coreset"].job.run().rows
    assert [trial["strength"] for trial in trials] == [trial["strength"] for trial in published]
    assert rates == {(0.01, 400)}
    assert TunedValues.read(SHIPPED).entries[profile, "toy-curve", "ewc"].strength == 17.8


@pytest.mark.parametrize("authors_win", [False, True])
def test_a_run_has_the_schedule_of_its_best_trial(fsdbench, table, short, monkeypatch, authors_win):
    short["tuning"] |= {"trials": 6, "long_trials": 2, "epoch_share": 0.5}
    short["options"] |= {"epochs": 2}
    short["methods"]["ewc/authors"] = {"strength": 7.0, "lr": 0.02, "epochs": 3, "batch_size": 99}
    trained, learn = [], Penalized.learn
    monkeypatch.setattr(Penalized, "learn", lambda s, *a: trained.append(s) or learn(s, *a))
    tried = {}

    def accuracy(search, point, _):
        score = 50 + point.authors * (1 if authors_win else -1) - len(tried) / 100
        tried[score] = point.learner(search.configured)
        return score

    monkeypatch.setattr(Search, "_accuracy", accuracy)
    assert fsdbench("tune", *DATA, "--estimators", "ewc").status == 0
    assert fsdbench("run", "continual", *DATA, "--estimators", "ewc").status == 0
    assert set(trained) == {best := tried[max(tried)]}
    assert (best.epochs, best.batch_size) == ((3, 99) if authors_win else (1, 128))
    (row,) = table().to_dict("records")
    assert (row["lr"], row["epochs"], row["authors"]) == (best.lr, best.epochs, authors_win)
    assert f"batch_size={best.batch_size}," in row["used_options"]
    assert row["rate_searched"]
    assert "lr=" not in row["options"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bgln-d", (1e-4, 15, 128, 0.005, "euclidean")),
        ("bgln-s", (1e-3, 15, 128, 1, "euclidean")),
        ("ntk", (1e-3, 5, 256, 1, "euclidean")),
    ],
)
def test_the_paper_profile_has_the_authors_protocol(name, settings):
    cells = planned("paper", "continual", "permuted-mnist-wide")
    found = next(e for key, e in cells.items() if key[2] == f"{name}[variant=authors]")
    run = found.job.prepare(())[0]
    assert (run.lr, run.epochs, run.batch_size, run.strength, run.distance) == settings
    assert (run.decay, run.reduction, run.keep_adam, run.visits) == ("none", "mean", True, None)


@pytest.mark.parametrize(
    ("dataset", "parameters", "tasks"),
    [
        ("split-mnist", 269_322, 5),
        ("split-mnist-single-head", 269_322, 5),
        ("permuted-mnist", 89_610, 10),
        ("permuted-mnist-wide", 669_706, 10),
    ],
)
def test_equal_bytes_are_those_that_the_mixture_may_keep(dataset, parameters, tasks):
    settings = profiles()["standard"].on(dataset).settings["continual"]
    budget, network = 4 * 784 * settings["options"]["size"], 4 * parameters
    outputs = 2 if dataset == "split-mnist" else 10
    # The networks that each keeps, and the bytes of an example.
    kept = {"coreset": (tasks, 784), "replay": (1, 792), "der": (1, 792 + 4 * outputs)}
    for name, (networks, example) in (kept | {"s-fsvi": (2, 784)}).items():
        size = settings["methods"][f"{name}/equal-bytes"]["size"]
        total = networks * network + tasks * (size * example + 4 * 256)
        assert total == pytest.approx(tasks * (network + budget), rel=0.002)


def test_both_versions_of_tuned_values_are_read():
    first, second = (TunedValues.read(ROOT / f"tests/fixtures/tuned/v{n}.toml") for n in (1, 2))
    old = first.entries["quick", "split-mnist-5k", "ewc"]
    assert old.strength > 0
    assert (old.lr, old.epochs, old.authors) == (None, None, False)
    new = second.entries["quick", "permuted-mnist-5k", "ntk"]
    assert (new.strength, new.lr, new.epochs, new.authors) == (10, 0.001, 5, True)


@pytest.mark.parametrize("dataset", ["split-mnist", "permuted-mnist-wide"])
@pytest.mark.parametrize("name", ["bgln-s", "bgln-s-cw", "ntk"])
def test_the_softmax_form_differs_from_the_papers_in_its_distance_alone(dataset, name):
    specs = [f"{name}[variant=authors]", f"{name}[variant=authors-softmax]"]
    cells = planned("standard", "continual", dataset, named=["estimators"], specs=specs)
    paper, code = (cells["continual", 20, spec].method.options for spec in specs)
    assert (paper["distance"], code) == ("euclidean", paper | {"distance": "probability"})


def test_a_stored_run_of_the_softmax_form_gets_the_label_that_would_repeat_it(tmp_path):
    folder, dataset = ROOT / "tests/fixtures/results-softmax", "permuted-mnist-wide"
    rows = {row["label"]: row for row in read_rows(folder, "continual")}
    assert {label: row["penalty_distance"] for label, row in rows.items()} == {
        "bgln-d[variant=authors]": "euclidean",
        "ntk[distance=euclidean,variant=authors]": "euclidean",
        "ntk[variant=authors-softmax]": "probability",
    }
    assert not unlisted_rows("continual", rows.values(), read_manifest(folder)["pieces"])
    cells = planned("standard", "continual", dataset, named=["estimators"], specs=list(rows))
    for label, row in rows.items():
        assert format_options(cells["continual", 20, label].method.options) == row["options"]


def test_a_tuned_value_that_chose_the_softmax_form_keeps_it(fsdbench, short, table, tmp_path):
    short["methods"]["ntk/authors"] = {"strength": 7.0, "distance": "euclidean", "batch_size": 999}
    (path := tmp_path / "values.toml").write_text(
        '[quick.split-mnist-5k]\nntk = { strength = 1, distance = "probability", authors = true }'
    )
    assert fsdbench("run", "continual", *DATA, "--estimators", "ntk", "--tuned", path).status == 0
    (row,) = table().to_dict("records")
    assert (row["label"], row["penalty_distance"], row["authors"]) == ("ntk", "probability", True)


def test_given_strengths_are_tried_on_validation_data_and_not_filed(
    fsdbench, short, table, tmp_path, monkeypatch
):
    short["methods"]["weights/authors"] = {"strength": 7.0, "epochs": 2, "batch_size": 999}
    short["tuning"] |= {"tasks": 2, "epoch_share": 0.5}
    examples, splits = PairedDigits.examples, set()
    monkeypatch.setattr(PairedDigits, "examples", lambda *a: splits.add(a[2]) or examples(*a))
    trained, learn = [], Penalized.learn
    monkeypatch.setattr(Penalized, "learn", lambda s, *a: trained.append(s) or learn(s, *a))
    done = fsdbench("tune", *DATA, "--estimators", "weights[variant=authors,strength=5|50]")
    assert (done.status, splits, "edge" in done.err) == (0, {"train"}, False)
    assert [(s.strength, s.epochs, s.batch_size) for s in trained[::3]] == [
        (5, 2, 999),
        (50, 2, 999),
    ]
    assert table("tuning")[["strength", "seed", "tasks"]].values.tolist() == [
        [5, 42, 3],
        [50, 42, 3],
    ]
    assert not TunedValues.read(tmp_path / "out/tuned.toml").entries
    assert not open_results(tmp_path / "out").table("tuning_scores")["at_edge"].any()
