"""Data sets and networks from plugins."""

import re
from importlib.metadata import EntryPoint

import pandas as pd
import pytest
from digits import ROOT
from plugins import write_plugin

from fsdbench.datasets import DATASETS, load_dataset, register_dataset
from fsdbench.estimators import FsdError, available, create, load_plugin
from fsdbench.estimators.basics import registry
from fsdbench.estimators.core.interface import ESTIMATORS
from fsdbench.harness.architectures import NETWORKS, register_network
from fsdbench.harness.planning import profiles
from fsdbench.harness.planning.methods import Method

PAGE = (ROOT / "docs/adding-data-and-networks.md").read_text("utf-8")
SPIRALS = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]

LAZY = """
from dataclasses import dataclass

import torch

from fsdbench.datasets import Examples, TaskSequence, register_dataset

@dataclass(frozen=True, eq=False)
class Waves(TaskSequence):
    def examples(self, task, split):
        inputs = torch.arange(120.0).reshape(40, 3).mul(task).sin()
        return Examples(inputs, inputs.argmax(1))

@register_dataset("waves", network="tanh-mlp")
def waves(data_dir):
    return Waves("", "", "1", 3, 3, tasks=2, multi_head=True)
"""


@pytest.fixture
def plugged(command, tiny, tmp_path, monkeypatch):
    """Fidelity with `spirals.py`, in a folder of its own. Draws no figure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)
    profiles.profiles()["quick"].overrides["own"]["anchor"]["least_steps"] = 5
    (tmp_path / "spirals.py").write_text(SPIRALS)
    (tmp_path / "waves.py").write_text(LAZY)
    fixed = ["--estimators", "laftr", "--plugin", "spirals.py", "--jobs", 1]
    return lambda *more: command("run", "fidelity", *fixed, *more)


def names():
    return sorted(set(pd.read_csv("results/tables/fidelity.csv")["dataset"]))


def test_the_manuals_example_is_listed_and_runs(plugged, command):
    listing = command("list", "--plugin", "spirals.py").out
    assert "Two spiral arms" in listing
    assert "32 tanh units" in listing
    assert plugged("--dataset", "spirals").status == 0
    assert plugged("--dataset", "spirals", "--network", "mlp-2x100").status == 0
    assert [name[:-9] for name in names()] == ["mlp-2x100-on-spirals", "tanh-mlp-on-spirals"]


@pytest.mark.parametrize(
    ("file", "old", "new"), [("spirals.py", "nn.Tanh", "nn.GELU"), ("waves.py", ".sin", ".cos")]
)
def test_an_edited_network_or_data_set_runs_again_under_another_name(
    plugged, tmp_path, file, old, new
):
    arguments = ["--plugin", "waves.py", "--dataset", "waves"]
    assert "5 jobs to run" in plugged(*arguments).err
    assert "0 jobs to run" in plugged(*arguments).err
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert "5 jobs to run" in plugged(*arguments).err
    assert len(names()) == 2


def test_workers_get_a_plugins_classes_as_they_were_when_the_run_began(plugged, tmp_path):
    spoiler = f"__import__('pathlib').Path({str(tmp_path / 'waves.py')!r}).write_text('def (')"
    (tmp_path / "waves.py").write_text(LAZY.replace("  inputs =", f"  {spoiler}; inputs ="))
    done = plugged("--plugin", "waves.py", "--dataset", "waves", "--jobs", 2)
    assert done.status == 0, done.err
    assert names()[0].startswith("tanh-mlp-on-waves-")


def test_an_edit_during_a_run_does_not_reach_an_estimators_jobs(tmp_path):
    load_plugin(path := write_plugin(tmp_path / "p.py", rows=3))
    method = Method.from_spec("first-rows", [path])
    write_plugin(path, summarize="1 / 0")
    (tmp_path / "spirals.py").write_text(SPIRALS)
    load_plugin(tmp_path / "spirals.py")
    data = load_dataset("spirals")
    summary = method.fit(NETWORKS["tanh-mlp"].build(data), data.examples(1, "train"), "kl", 0)
    assert len(summary.state["inputs"]) == create("first-rows").rows == 3


def test_a_file_that_fails_halfway_registers_nothing_and_breaks_nothing_else(plugged, tmp_path):
    (tmp_path / "waves.py").write_text(f"{LAZY}\nimport absent_module")
    done = plugged("--plugin", "waves.py", "--dataset", "spirals")
    assert (done.status, len(names())) == (1, 1)
    assert "waves.py failed to import" in done.err
    assert "waves" not in DATASETS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    return [Task", "    1 / 0\n    return [Task", "spirals failed to load: ZeroDivision"),
        ("[Task(points", "[(points", "must return Task"),
        ('network="tanh-mlp"', 'network="tanh_mlp"', "Did you mean 'tanh-mlp'"),
        ("data.outputs", "data.output", "tanh-mlp failed: AttributeError"),
        ("return nn.Sequential", "nn.Sequential", "NoneType, not a torch.nn.Module"),
        ("data.features", "7", "fails on examples of shape (2,)"),
    ],
)
def test_a_faulty_function_is_named_before_any_job(plugged, tmp_path, old, new, message):
    (tmp_path / "spirals.py").write_text(SPIRALS.replace(old, new))
    done = plugged("--dataset", "spirals")
    assert (done.status, (tmp_path / "results").exists()) == (2, False)
    assert message in done.err


@pytest.mark.parametrize("name", ["", "=SUM(1)", "a/b", "a,b", print])
def test_troublesome_names_are_refused(name):
    with pytest.raises(FsdError, match="cannot name a network"):
        register_network(name)


def test_a_taken_name_is_refused():
    with pytest.raises(FsdError, match="taken"):
        register_dataset("split-cifar", network="cifar-cnn")(names)


def test_entry_points_are_found_and_a_broken_one_leaves_nothing_behind(tmp_path, monkeypatch):
    (tmp_path / "installed_spirals.py").write_text(SPIRALS)
    (tmp_path / "installed_waves.py").write_text(f"{LAZY}\n1 / 0")
    path = write_plugin(tmp_path / "installed_rows.py")
    path.write_text(f"{path.read_text()}\n1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    modules = {"datasets": ["installed_waves", "installed_spirals"], "estimators": [path.stem]}

    def entry_points(group):
        return [EntryPoint(name, name, group) for name in modules[group.removeprefix("fsdbench.")]]

    monkeypatch.setattr(registry, "entry_points", entry_points)
    for table, group in ((DATASETS, "fsdbench.datasets"), (ESTIMATORS, "fsdbench.estimators")):
        monkeypatch.setattr(table, "_group", group)
        monkeypatch.setattr(table, "_failures", [])
    assert load_dataset("spirals").tasks == 3
    with pytest.raises(FsdError, match=r"Unknown data set.*installed_waves.*ZeroDivisionError"):
        load_dataset("waves")
    (message,) = ESTIMATORS.discover()
    assert "installed_rows" in message
    assert "first-rows" not in available()
