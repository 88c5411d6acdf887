"""Programs that were written against an earlier release keep working."""

import json
import shutil
from importlib import import_module, metadata

import pytest
import torch
from checkout import Checkout
from digits import ROOT
from public_interface import facts
from torch import nn

import fsdbench.datasets
import fsdbench.estimators

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = json.loads((FIXTURES / "interface-v1.json").read_text())
CLASSES = dict(line.split(" is ") for line in RELEASED if " is fsdbench." in line)


@pytest.fixture
def networks():
    anchor, model = (nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3)) for _ in range(2))
    return anchor, model


@pytest.fixture
def data():
    return torch.randn(90, 3), torch.arange(90) % 3


def test_every_name_argument_default_option_and_flag_is_still_there():
    """But for the defaults that now follow from the model, or from the kind of data."""
    assert set(RELEASED) - set(facts()) == {
        "fit(distance='euclidean')",
        "true_fsd(distance='euclidean')",
        "fsdbench measure --distance, by default euclidean",
        "fsdbench measure --samples, by default 4000",
    }


@pytest.mark.parametrize("name", CLASSES)
def test_an_estimators_class_is_where_it_was_and_fits(name, networks, data):
    module, _, kind = CLASSES[name].rpartition(".")
    (anchor, model), estimator = networks, getattr(import_module(module), kind)()
    summary = fsdbench.estimators.fit(estimator, anchor, data)
    assert summary.name == name
    assert summary(model) == fsdbench.estimators.fit(name, anchor, data)(model) > 0


def test_a_program_that_uses_the_whole_library(networks, data, tmp_path):
    from fsdbench.estimators import (
        Batches,
        Context,
        Estimator,
        FsdError,
        Influence,
        Probe,
        SampledEstimator,
        State,
        Summary,
        Unsupported,
        available,
        create,
        estimate_together,
        fit,
        load,
        load_plugin,
        register,
        self_influence,
        total_nbytes,
        true_fsd,
    )

    @register("every-row")
    class EveryRow(SampledEstimator):
        def summarize(self, anchor, data, context) -> State:
            assert (type(data), type(context)) == (Batches, Context)
            if context.distance.name == "kl":
                raise Unsupported("Not this one.")
            return {"inputs": torch.cat([inputs for inputs, _ in data])}

        def draw(self, state, anchor, context):
            return Probe(state["inputs"], anchor(state["inputs"]))

    anchor, model = networks
    by_hand = (model(data[0]) - anchor(data[0])).square().sum(1).mean().item() / 2
    assert true_fsd(anchor, model, data) == pytest.approx(by_hand)
    summary = fit(create("every-row", samples=90), anchor, data)
    with pytest.raises(FsdError, match="Not this one"):
        fit("every-row", anchor, data, distance="kl")
    summary.save(tmp_path / "summary")
    both = [summary, load(tmp_path / "summary", model)]
    assert {type(each) for each in both} == {Summary}
    assert estimate_together(both, model).tolist() == pytest.approx([by_hand] * 2)
    assert total_nbytes(both) == summary.anchor_nbytes + 2 * data[0].nbytes
    assert (summary.count, summary.seed, summary.options["samples"]) == (90, 0, 90)
    load_plugin(FIXTURES / "identities-v1" / "rows.py")
    assert issubclass(available()["first-rows"], Estimator)
    found = self_influence(fit("ewc", anchor, data, distance="kl"), (data[0][:2], data[1][:2]))
    assert (type(found), len(found.scores)) == (Influence, 2)


def test_a_program_that_adds_data_and_a_network(data, capsys):
    from fsdbench.datasets import (
        DATASETS,
        Examples,
        Task,
        TaskSequence,
        load_dataset,
        register_dataset,
    )
    from fsdbench.harness.architectures import register_network

    register_network("linear")(lambda tasks: nn.Linear(tasks.features, tasks.outputs))
    register_dataset("noise", network="linear")(lambda data_dir: [Task(*data), Task(*data)])
    tasks = load_dataset("noise")
    assert isinstance(tasks, TaskSequence)
    assert (type(tasks.examples(2, "train")), tasks.tasks) == (Examples, 2)
    assert DATASETS["noise"].network == "linear"
    (script,) = metadata.entry_points(group="console_scripts", name="fsdbench")
    assert script.value == "fsdbench.harness.cli:main"
    with pytest.raises(SystemExit, match="0"):
        script.load()(["run", "fidelity", "--dataset", "noise", "--estimators", "ewc", "--dry-run"])
    assert "linear-on-noise" in capsys.readouterr().out


def test_a_dropped_file_and_the_three_entry_point_groups(tmp_path):
    checkout, plugins = Checkout(tmp_path), FIXTURES / "identities-v1"
    shutil.copy(plugins / "rows.py", checkout.source / "estimators")
    site = checkout.source.parent
    shutil.copy(plugins / "subclass.py", site / "by_estimators.py")
    shutil.copy(plugins / "grid.py", site / "by_datasets.py")
    (site / "by_networks.py").write_text(
        "from fsdbench.harness.architectures import register_network\n"
        "register_network('installed-network')(print)"
    )
    (record := site / "theirs-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    groups = ("estimators", "datasets", "networks")
    (record / "entry_points.txt").write_text(
        "".join(f"[fsdbench.{g}]\na = by_{g}\n" for g in groups)
    )
    assert {"first-rows", "my-ewc", "grid", "installed-network"} <= {
        *checkout.fsdbench("list").split()
    }


def test_a_summary_that_is_an_attribute_adds_no_parameters(networks, data):
    anchor, model = networks
    model.summary = fsdbench.estimators.fit("ewc", anchor, data)
    assert list(model.state_dict()) == list(anchor.state_dict())
