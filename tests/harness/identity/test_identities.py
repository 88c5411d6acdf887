"""What names results, tuned values and cached jobs, and what must not."""

import json
import shutil
import sys

import pandas as pd
import pytest
from checkout import Checkout
from digits import ROOT
from plugins import write_plugin

from fsdbench.estimators import available, load_plugin
from fsdbench.estimators.ewc import Ewc
from fsdbench.harness.identity.code import Code

RELEASED = ROOT / "tests" / "fixtures" / "identities-v1"
PLUGINS = [word for name in ("rows", "subclass", "grid") for word in ("--plugin", f"{name}.py")]
ON_GRID = [*PLUGINS, "--dataset", "grid", "--jobs", 1]


def add_comments(folder):
    for path in folder.rglob("*.py"):
        text = path.read_text("utf-8").replace('"""Both', '"""Just both')
        path.write_text(f"# A comment.\n{text}\n# Another.\n", "utf-8")


def code_of(path, **edits):
    load_plugin(write_plugin(path, **edits))
    return Code.of(available()["first-rows"])


def pieces(folder):
    return pd.DataFrame(json.loads((folder / "results/run.json").read_text())["pieces"])


def test_comments_change_no_name_tuned_value_or_cache_key(tmp_path):
    checkout = Checkout(tmp_path)
    for path in RELEASED.glob("*.py"):
        shutil.copy(path, tmp_path)
    with (checkout.source / "harness/overrides.toml").open("a") as file:
        file.write("[quick.own.fidelity]\nlrs = [0.01]\nsteps = [1, 2]\n")
    with (checkout.source / "harness/continual.toml").open("a") as file:
        file.write("[quick.own.tuning]\ntrials = 2\nlong_trials = 1\nstrengths = [0.1]\n")
    chosen = [*ON_GRID, "--model", "model.py:net", "--estimators", "first-rows"]
    run = ["run", "fidelity", "continual", *chosen]
    checkout.commands(["tune", *chosen], run, report=False)
    before = pieces(tmp_path)
    add_comments(tmp_path)
    assert "\n0 jobs to run" in checkout.commands(run, report=False)
    assert pieces(tmp_path).equals(before)
    assert pd.read_csv(tmp_path / "results/tables/continual.csv")["chosen_by"].item() == "file"

    # A change to our code is different: the cache lets go, and the names hold.
    with (checkout.source / "estimators/core/fitting.py").open("a") as file:
        file.write("UNUSED = 1\n")
    listed = checkout.fsdbench(*run, "--dry-run")
    assert ", 0 already stored" in listed
    assert f"named {before['dataset'][0]}." in listed
    assert "a search comes first" not in listed


@pytest.fixture
def released(command, tiny, tmp_path, monkeypatch):
    """Runs in a folder whose plugins, results and tuned values are of commit c9ebe1e."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)

    def run(*words):
        done = command("run", *words, *ON_GRID)
        assert done.status == 0, done.err
        return done.err

    return run


def test_results_of_the_first_release_are_joined_even_after_a_comment(released, tmp_path):
    before = pieces(tmp_path).query("experiment == 'fidelity' and estimator != 'weights'")
    for seed in (2, 3):
        released("fidelity", "--estimators", "first-rows,my-ewc", "--seeds", seed)
        released("fidelity", "--estimators", "weights", "--seeds", seed, "--model", "model.py:net")
        add_comments(tmp_path)
    after = pieces(tmp_path).query("experiment == 'fidelity'")
    assert after.groupby("dataset")["seed"].apply(set).to_dict() == {
        "narrow-on-grid-e2bbef46": {1, 2, 3},
        "model-net-on-grid-b67bed1a": {1, 2, 3},
    }
    assert set(after.query("estimator != 'weights'")["source"]) == set(before["source"])


@pytest.mark.parametrize("out", ["results", "elsewhere"])
def test_values_tuned_by_the_first_release_are_found_until_the_code_changes(
    released, tmp_path, out
):
    def chosen_by():
        tuned = ["--tuned", "results/tuned.toml", "--out", out]
        released("continual", "--estimators", "first-rows,weights", *tuned)
        return list(pd.read_csv(f"{out}/tables/continual.csv").sort_values("label")["chosen_by"])

    assert chosen_by() == ["file", "file"]
    add_comments(tmp_path)
    assert chosen_by() == ["file", "file"]
    (path := tmp_path / "rows.py").write_text(path.read_text().replace(":16", ":8"))
    assert chosen_by() == ["search", "file"]


def test_a_plugins_identity_follows_its_code_and_that_of_its_helpers(tmp_path):
    path, helper = tmp_path / "p.py", tmp_path / "identity_helper.py"
    helper.write_text("A = 1")
    first = code_of(path, preamble="import identity_helper")
    helper.write_text('"""Words."""\nA = 1  # More words.')
    assert code_of(path, preamble="import identity_helper  # Why.") == first
    helper.write_text("A = 1.0")
    edited = code_of(path, preamble="import identity_helper"), code_of(path, rows=3)
    assert len({code.identity for code in (first, *edited)}) == 3
    assert len({code.key for code in (first, *edited)}) == 3


def test_an_installed_package_is_not_read_wherever_it_lies(tmp_path, monkeypatch):
    """As with `pip install --target`, and that folder on `PYTHONPATH` or in a `.pth` file."""
    (record := tmp_path / "site" / "Other_Name-1.0.dist-info").mkdir(parents=True)
    (record / "RECORD").write_text("third_party/__init__.py,,\n")
    (library := tmp_path / "site" / "third_party" / "__init__.py").parent.mkdir()
    library.write_text("A = 1")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "third_party", raising=False)
    first = code_of(tmp_path / "p.py", preamble="import third_party")
    library.write_text("A = 2")
    second = code_of(tmp_path / "p.py", preamble="import third_party")
    assert (second.key, second.identity) == (first.key, first.identity)


def test_a_built_in_version_names_its_class_and_reaches_subclasses(monkeypatch):
    load_plugin(RELEASED / "subclass.py")
    subclass = Code.of(available()["my-ewc"]).identity
    assert Code.of(Ewc).identity == "v1" != subclass
    monkeypatch.setattr(Ewc, "version", 2)
    assert Code.of(Ewc).identity == "v2"
    assert Code.of(available()["my-ewc"]).identity != subclass
