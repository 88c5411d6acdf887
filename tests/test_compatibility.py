"""Programs that were written against an earlier release keep working."""

import dataclasses
import inspect
import re
import shutil
from importlib import import_module, metadata

import pytest
import torch
import typer
from checkout import Checkout
from digits import ROOT
from torch import nn

import fsdbench.datasets
import fsdbench.estimators
from fsdbench.harness import cli

FIXTURES = ROOT / "tests" / "fixtures"
SHOWN = (FIXTURES / "manual-0.1.0.txt").read_text().splitlines()
"""What that release's manual shows: `module:name(arguments)`, commands and `name[options]`."""


@pytest.fixture
def networks():
    anchor, model = (nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3)) for _ in range(2))
    return anchor, model


@pytest.fixture
def data():
    return torch.randn(90, 3), torch.arange(90) % 3


def offered(kind, name):
    """The flags, options or arguments that it has today. This fails if it is gone."""
    if kind == "command":
        command = typer.main.get_command(inspect.getmodule(cli.main).app).commands[name]
        return {word for flag in command.params for word in flag.opts}
    if kind == "estimator":
        return {field.name for field in dataclasses.fields(fsdbench.estimators.create(name))}
    module, _, path = name.partition(":")
    owner, _, member = path.partition(".")
    found = getattr(import_module(module), owner)
    if member:
        is_field = any(member in inspect.get_annotations(base) for base in found.__mro__)
        found = getattr(found, member, None) if is_field else getattr(found, member)
    return set(inspect.signature(found).parameters) if inspect.isfunction(found) else set()


def test_every_name_argument_option_and_flag_that_the_manual_showed_is_still_there():
    for line in SHOWN:
        name, *words = re.findall(r"[\w.:-]+", line.removeprefix("fsdbench "))
        kind = "command" if line.startswith("fsdbench ") else "estimator" if "[" in line else "name"
        assert set(words) <= offered(kind, name), line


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
