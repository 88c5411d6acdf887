import numpy as np
import pandas as pd
import pytest
import torch
from planning import anchor_on, entries_of
from plugins import write_plugin

from fsdbench.estimators import true_fsd
from fsdbench.estimators.coreset import Coreset
from fsdbench.harness.engine.jobs import Result
from fsdbench.harness.experiments import cost as cost_experiment
from fsdbench.harness.experiments import minimization
from fsdbench.harness.experiments.fidelity import FinetuneRun
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import profiles
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import Training
from fsdbench.reports.sections.minimization import best_points


@pytest.fixture(scope="module")
def anchor():
    return anchor_on("permuted-mnist-5k", Training(3, 1e-3, 128))


@pytest.fixture(scope="module")
def trained(anchor):
    return anchor.run()


@pytest.mark.parametrize("profile", profiles().values(), ids=list(profiles()))
def test_every_profile_plans_every_table_on_every_data_set(anchor, profile):
    for dataset in ["permuted-mnist", *profile.overrides]:
        names = ["fidelity", "minimization", "cost", "frontier", "linearization"]
        names += ["merging", "repair"]
        entries = entries_of(names, profile.on(dataset), anchor.data, [Method.from_spec("ewc")])
        tables = {table for table, _, _ in entries} - {"timings"}
        assert tables == {*names, "ablation"}


@pytest.mark.parametrize("profile", profiles().values(), ids=list(profiles()))
@pytest.mark.parametrize("experiment", ["fidelity", "minimization", "cost"])
def test_an_experiment_sets_samples_unless_the_user_has(anchor, profile, experiment):
    methods = [Method.from_spec(spec) for spec in ("bgln-s", "bgln-s[samples=7]", "exact")]
    entries = entries_of([experiment], profile, anchor.data, methods).values()
    samples = {entry.method.label: entry.method.options.get("samples") for entry in entries}
    usual = profile.settings[experiment]["samples"]
    assert (samples["bgln-s"], samples["bgln-s[samples=7]"]) == (usual, 7)
    assert samples["exact"] == (None if experiment == "fidelity" else usual)


@pytest.mark.parametrize("distance", ["euclidean", "kl"])
def test_a_pairs_truth_is_true_fsd_over_all_of_task_1(anchor, trained, distance):
    pairs = FinetuneRun(anchor, distance, 2, 1e-3, [1, 4], 128).run(trained)
    for number, row in enumerate(pairs.rows):
        model = anchor.network(pairs, f"{number}/")
        expected = true_fsd(anchor.network(trained), model, anchor.examples(1), distance=distance)
        assert row["true_fsd"] == pytest.approx(expected, rel=1e-5)
    assert 0 < pairs.rows[0]["true_fsd"] < pairs.rows[1]["true_fsd"]


@pytest.fixture(scope="module")
def free(anchor):
    settings = minimization.Minimization(2, 1e-3, 128, 128, [0.01, 0.1, 1.0], 2, 3, 0.2, 5.0)
    return minimization.Unpenalized(anchor, "euclidean", settings)


def test_the_true_penalty_holds_the_fsd_down_and_the_best_strength_is_refined(free, trained):
    unpenalized = free.run(trained)
    sweep = minimization.Sweep(free, Method.from_spec("exact[samples=128]"))
    rows = pd.DataFrame(sweep.run(trained, unpenalized).rows).assign(seed=1)
    assert set(rows["target_accuracy"]) == {unpenalized.rows[-1]["accuracy"] - 5}
    assert best_points(rows)["true_fsd"].item() < unpenalized.rows[-1]["true_fsd"] / 10
    assert rows["strength"].nunique() == 3 + 2 * 2
    on_grid = best_points(rows[rows["strength"].isin(free.settings.strengths)])["strength"].item()
    assert np.isclose(rows["strength"] / on_grid, 3.16).any()


@pytest.mark.parametrize("experiment", ["minimization", "continual", "fidelity"])
@pytest.mark.parametrize("dataset", ["split-cifar", "permuted-mnist"])
def test_penalties_on_photographs_are_augmented_wherever_they_can_be(anchor, experiment, dataset):
    specs = ["coreset", "balanced", "synthetic", "coreset[augment=false]", "laftr", "mixture"]
    profile, methods = profiles()["standard"].on(dataset), [*map(Method.from_spec, specs)]
    entries = entries_of([experiment], profile, anchor.data, methods, named=["estimators"]).values()
    augmented = {entry.method.label for entry in entries if entry.method.options.get("augment")}
    is_wanted = dataset == "split-cifar" and experiment != "fidelity"
    assert augmented == (set(specs[:3]) if is_wanted else set())


def test_experiments_accept_any_mixture_unless_the_user_sets_a_bound():
    assert Method.from_spec("mixture").estimator().max_factor is None
    assert Method.from_spec("mixture[max_factor=1.3]").estimator().max_factor == 1.3


def test_the_test_set_chooses_nothing(free, trained, monkeypatch):
    def sweep():
        job = minimization.Sweep(free, Method.from_spec("ewc"))
        return pd.DataFrame(job.run(trained, free.run(trained)).rows)

    honest, examples = sweep(), Anchor.examples

    def wrong_test_labels(self, task, split="train"):
        found = examples(self, task, split)
        return found._replace(labels=(found.labels + 1) % 10) if split == "test" else found

    monkeypatch.setattr(Anchor, "examples", wrong_test_labels)
    assert list((honest != sweep()).any().loc[lambda differs: differs].index) == ["test_accuracy"]


def test_a_strength_that_diverges_is_marked_and_the_rest_count(run, tiny, tmp_path):
    tiny["minimization"]["strengths"] = [0.1, 1e60]
    assert run("minimization", "--estimators", "weights").status == 0
    rows = pd.read_csv(tmp_path / "out/tables/minimization.csv").query("estimator == 'weights'")
    assert set(rows["strength"][rows["diverged"]]) == {1e60}
    assert list(rows["true_fsd"].isna()) == list(rows["diverged"])


@pytest.mark.parametrize("experiment", ["minimization", "cost"])
def test_a_detached_estimate_fails(run, tmp_path, experiment):
    plugin = write_plugin(tmp_path / "p.py", estimate="value = value.detach()")
    done = run(experiment, "--estimators", "first-rows", "--plugin", plugin)
    assert done.status == 1
    assert "no gradient" in done.err


def test_costs_against_counts_by_hand(run, tmp_path):
    assert run("cost", "--estimators", "ewc,bgln-d-var,ntk,coreset[reuse=2]", jobs=2).status == 0
    cost = pd.read_csv(tmp_path / "out/tables/cost.csv").set_index("estimator")
    weights = 784 * 100 + 100 * 100 + 100 * 10
    p = weights + 210
    assert set(cost["anchor_nbytes"]) == {4 * p}
    assert cost["nbytes"]["ewc"] == cost["paper_nbytes"]["ewc"] == 4 * 2 * p
    assert cost["nbytes"]["bgln-d-var"] - 4 == cost["paper_nbytes"]["bgln-d-var"]
    assert cost["paper_nbytes"]["bgln-d-var"] == 4 * (p + 200 + 2 * 784)
    assert cost["paper_nbytes"]["ntk"] == 4 * (2 * p + 200 * 784)
    assert cost["nbytes"]["ntk"] == 4 * p + 200 * 784 + 4 * 256
    assert cost["value_flops"]["ewc"] == pytest.approx(4 * p, rel=1e-3)
    assert cost["value_flops"]["coreset"] == pytest.approx(2 * 128 * weights, rel=0.01)
    assert cost["gradient_flops"]["coreset"] == pytest.approx(
        2 * 128 * (3 * weights - 784 * 100), rel=0.01
    )
    # Two pooled probes of 128 rows, and the anchor's outputs on all 200.
    assert cost["cache_nbytes"]["coreset"] == 4 * (2 * 128 * 794 + 200 * 794)
    assert (cost["working_nbytes"] >= cost["cache_nbytes"] + 4 * p).all()
    assert set(cost["threads"]) == {1}


@pytest.mark.parametrize("one_slot", [False, True])
def test_a_timed_block_draws_once_for_each_reuse(anchor, trained, one_slot, monkeypatch):
    draws, shares, draw = [], [], Coreset.draw
    monkeypatch.setattr(Coreset, "draw", lambda *given: draws.append(1) or draw(*given))

    def count(works, calls, *_):
        for work in works:
            draws.clear()
            for _ in range(calls):
                work()
            shares.append(len(draws) / calls)
        return [1.0] * len(works)

    monkeypatch.setattr(cost_experiment, "best_seconds", count)
    method = Method.from_spec("coreset[samples=8,reuse=8]")
    settings = cost_experiment.Costs(8, 1, 1, one_slot=one_slot)
    cost_experiment.Metering(anchor, "euclidean", settings, method, method, "").run(trained)
    assert shares[:2] == [1 / 8] * 2


def test_the_anchor_depends_on_its_seed_alone(anchor, trained):
    torch.manual_seed(123)
    assert torch.equal(anchor.run(Result()).tensors["4.weight"], trained.tensors["4.weight"])
