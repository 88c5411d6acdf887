"""Multi-head CNNs with dropout, through the experiments."""

import pandas as pd
import pytest
import torch
from images import write_cifar
from planning import anchor_on
from torch import nn

from fsdbench.datasets import load_dataset
from fsdbench.estimators import true_fsd
from fsdbench.harness.architectures import new_network, task_view
from fsdbench.harness.experiments import minimization
from fsdbench.harness.experiments.fidelity import FinetuneRun
from fsdbench.harness.planning import profiles
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.loop import Training, outputs_of, train


@pytest.fixture(scope="module")
def anchor():
    return anchor_on("turned-mnist-5k", Training(1, 3e-3, 64))


@pytest.fixture(scope="module")
def trained(anchor):
    return anchor.run()


def test_the_cifar_network_is_fromps_and_a_view_gives_one_head(tmp_path):
    write_cifar(tmp_path)
    data = load_dataset("split-cifar", tmp_path)
    network, inputs = new_network(data, 0).eval(), data.examples(1, "test").inputs
    shapes = [tuple(p.shape[:2]) for p in network.parameters() if p.ndim > 1]
    assert shapes == [(32, 3), (32, 32), (64, 32), (64, 64), (512, 2304), (60, 512)]
    assert [m.p for m in network if isinstance(m, nn.Dropout)] == [0.25, 0.25, 0.5]
    view = task_view(task_view(network, data, 1), data, 3)
    assert torch.equal(view(inputs), network(inputs)[:, 20:30])
    assert list(map(id, view.parameters())) == list(map(id, network.parameters()))


def test_a_pair_trains_its_own_head_and_is_measured_on_the_first(anchor, trained):
    pairs = FinetuneRun(anchor, "kl", 3, 1e-3, [2], 32).run(trained)
    old, new = anchor.network(trained), anchor.network(pairs, "0/")
    moved = (new.network[-1].weight != old.network[-1].weight).any(1)
    assert moved.nonzero().flatten().tolist() == list(range(20, 30))
    inputs = anchor.examples(1).inputs
    assert new(inputs[:2]).shape == (2, 10)
    expected = true_fsd(old, new, inputs, distance="kl")
    assert pairs.rows[0]["true_fsd"] == pytest.approx(expected, rel=1e-3)


def test_the_penalty_guards_head_1_while_head_2_learns(anchor, trained):
    settings = minimization.Minimization(1, 3e-3, 128, 64, [1.0], 0, 1, 0.2, 5.0)
    free = minimization.Unpenalized(anchor, "euclidean", settings)
    unpenalized = free.run(trained)
    sweep = minimization.Sweep(free, Method.from_spec("exact[samples=64]"))
    (held,), (loose,) = sweep.run(trained, unpenalized).rows, unpenalized.rows
    assert held["true_fsd"] < loose["true_fsd"] / 10
    assert min(held["accuracy"], loose["accuracy"]) > 30


def test_dropout_is_on_and_follows_the_runs_seed_alone(anchor):
    one = anchor.examples(1).select(torch.tensor([0]))

    def weights(seed, **extra):
        model = new_network(anchor.data, 0).eval()
        for _ in train(model, one, lr=1e-3, batch_size=1, stops=[1, 2], seed=seed, **extra):
            torch.rand(3)
        return model[0].weight

    drawing = weights(1, penalty=lambda model: 0 * torch.rand(()))
    assert torch.equal(weights(1), drawing)
    assert not torch.equal(weights(1), weights(2))


def test_images_are_evaluated_a_few_at_a_time():
    sizes, model = [], nn.Flatten()
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    images = torch.rand(300, 3, 32, 32)
    assert torch.equal(outputs_of(model, images), images.flatten(1))
    assert max(sizes) < 100


def test_a_run_on_a_subset_says_so_and_takes_the_data_sets_overrides(run, tmp_path):
    write_cifar(tmp_path / "data")
    profiles.profiles()["quick"].overrides["split-cifar"]["fidelity"] |= {"steps": [2]}
    done = run("fidelity", "--dataset", "split-cifar", "--estimators", "laftr")
    assert done.status == 0
    assert "cifar10-few.npz" in done.err
    table = pd.read_csv(tmp_path / "out/tables/fidelity.csv")
    assert table["dataset"].str.fullmatch("split-cifar-subset-[0-9a-f]{8}").all()
    assert set(table["steps"]) == {2}


@pytest.mark.parametrize("profile", profiles.profiles().values(), ids=list(profiles.profiles()))
def test_overrides_change_the_settings_that_they_name_and_no_others(profile):
    def leaves(table):
        return pd.json_normalize(table, sep="|").to_dict("records")[0]

    for dataset, changes in profile.overrides.items():
        settings = profile.on(dataset).settings
        assert leaves(settings) == leaves(profile.settings) | leaves(changes)
        assert settings["anchor"]["lr"] > 0
    assert profile.on("turned-some-other-way").settings == profile.settings
