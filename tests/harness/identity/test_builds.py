"""A model that depends on more than its code: on other files, and on libraries."""

import json
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from planning import anchor_on

from fsdbench.estimators import FsdError, load_plugin
from fsdbench.harness.engine import jobs
from fsdbench.harness.identity import imports
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning.problem import load_problem
from fsdbench.harness.runs.results import FormerNames
from fsdbench.harness.training.loop import Training

MODEL = """
import json
from pathlib import Path
import torch
from torch import nn

def read():
    return json.loads(Path(__file__).with_name("settings.json").read_text())

SCALE, KEPT = read()["scale"], {}

class Net(nn.Sequential):
    def __init__(self, data=None):
        given = read()
        super().__init__(
            nn.Linear(4, given["width"]),
            nn.LeakyReLU(given["slope"]),
            nn.Dropout(given["dropout"]),
            nn.Linear(given["width"], 2),
        )
        self[0].bias.data.fill_(given["bias"])
        self[0].weight.data *= given["spread"]
        nn.init.zeros_(self[3].weight)

    def forward(self, x):
        KEPT["rows"] = len(x)
        return SCALE * super().forward(x)
"""
USUAL = {"width": 8, "slope": 0.1, "dropout": 0.1, "bias": 0.5, "spread": 1.0, "scale": 1.0}


def settle(**changes):
    Path("settings.json").write_text(json.dumps(USUAL | changes))


def problem(**choice):
    return load_problem(
        ProblemOptions(data=Path("data.npz"), **(choice or {"model": "model.py:Net"})), ""
    )


def name_and_key():
    found = problem()
    return found.data.name, found.architecture.code.key


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    rows = torch.randn(60, 4)
    np.savez("data.npz", x=rows.numpy(), y=(rows[:, 0] > 0).long().numpy())
    settle()


@pytest.fixture
def forget_versions():
    def forget():
        for cached in (imports._release, imports._owners, jobs._versions):
            cached.cache_clear()

    yield forget
    forget()


@pytest.mark.parametrize("setting", USUAL)
def test_a_setting_from_another_file_changes_the_name_and_the_key(setting):
    first = name_and_key()
    settle(**{setting: 2 * USUAL[setting]})
    assert not set(name_and_key()) & set(first)
    settle()
    assert name_and_key() == first


def test_a_registered_network_is_named_by_what_it_builds_too():
    more = "from fsdbench.harness.architectures import register_network\n"
    more += "register_network('mine')(lambda data: Net())"
    Path("plugin.py").write_text(MODEL + more)
    load_plugin("plugin.py")
    first = problem(network="mine").data.name
    assert problem(network="mine").data.name == first
    settle(width=64)
    assert problem(network="mine").data.name != first


def test_each_width_has_its_own_rows_and_comes_from_the_cache_again(command, tiny, monkeypatch):
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)

    def run(width):
        settle(width=width)
        own = "--model", "model.py:Net", "--data", "data.npz", "--estimators", "weights"
        done = command("run", "cost", *own, "--jobs", 1)
        assert done.status == 0, done.err
        table = pd.read_csv("results/tables/cost.csv")
        assert table["dataset"].is_unique
        return sorted(table["anchor_nbytes"]), "\n0 jobs to run" in done.err

    narrow, wide = (4 * (7 * width + 2) for width in (8, 64))
    assert run(8) == ([narrow], False)
    assert run(64) == ([narrow, wide], False)
    assert run(8) == ([narrow, wide], True)


@pytest.mark.parametrize("setting", ["width", "slope", "bias", "scale"])
def test_a_file_that_changes_during_the_run_stops_its_jobs(setting, monkeypatch):
    found = problem()
    monkeypatch.setattr("fsdbench.harness.planning.problem.os.getpid", lambda: -1)
    settle(**{setting: 3 * USUAL[setting]})
    with pytest.raises(FsdError, match="another network than when the run began"):
        found.architecture.new(found.data, 0)
    again = problem()
    assert again.architecture.new(again.data, 0)(torch.ones(2, 4)).shape == (2, 2)


def test_a_name_from_before_builds_counted_stays_with_the_first_build():
    def in_folder(name, *formers):
        names.recognize(name, *formers)
        return names.in_folder(name)

    names = FormerNames({}, {"by-code"})
    assert in_folder("narrow", "by-code", "by-bytes") == "by-code"
    assert in_folder("wide", "by-code", "by-bytes") == "wide"
    assert in_folder("narrow", "by-code", "by-bytes") == "by-code"
    # The folder is older still, and its files have gained a comment since.
    names = FormerNames({"by-bytes": "by-code"}, {"by-bytes"})
    assert in_folder("narrow", "by-code", "commented") == "by-bytes"
    assert in_folder("wide", "by-code", "commented") == "wide"


@pytest.mark.parametrize("upgraded", ["Some_Layers", "its_kernels", "unrelated"])
def test_an_upgrade_of_a_models_library_changes_the_key_and_not_the_name(
    upgraded, tmp_path, monkeypatch, forget_versions
):
    def install(name, version):
        (record := tmp_path / "site" / f"{name}-1.dist-info").mkdir(parents=True, exist_ok=True)
        needs = "Requires-Dist: its_kernels>=1\n" * (name == "Some_Layers")
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{needs}")
        (record / "top_level.txt").write_text("layers_of_theirs" if needs else name)
        forget_versions()

    for name in ("Some_Layers", "its_kernels", "unrelated"):
        install(name, 1)
    (tmp_path / "site/layers_of_theirs.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "layers_of_theirs", raising=False)
    Path("model.py").write_text(f"import layers_of_theirs{MODEL}")
    name, key = name_and_key()
    install(upgraded, 2)
    new_name, new_key = name_and_key()
    assert (new_name, new_key == key) == (name, upgraded == "unrelated")


@pytest.mark.parametrize("library", ["transformers", "tokenizers", "timm", "peft", "scikit-learn"])
def test_an_upgrade_reaches_built_in_jobs(library, monkeypatch, forget_versions):
    version = metadata.Distribution.version.fget
    key = anchor_on("toy-plane", Training(1, 0.01, 64)).key
    upgraded = property(lambda package: "99" if package.name == library else version(package))
    monkeypatch.setattr(metadata.Distribution, "version", upgraded)
    forget_versions()
    assert anchor_on("toy-plane", Training(1, 0.01, 64)).key != key
