"""The package as others install it, and the boundaries between its four parts."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from checkout import FOLDERS
from digits import ROOT, write_digits

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def call(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's source, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "commit.gpgsign=no"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        call(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_nothing_else(repository, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = call("git", "ls-files", *FOLDERS, cwd=repository).split()
    assert packed == {f"fsdbench/{name}" for name in tracked}
    assert {f"fsdbench/{folder}/py.typed" for folder in FOLDERS} <= packed


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_fidelity(source, repository, wheel, tmp_path):
    site = tmp_path / "site"
    origin = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    call(*PIP, "install", *OFFLINE, "--target", site, origin)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = call(sys.executable, "-c", "import fsdbench.harness as h; print(h.__file__)", **outside)
    assert where.startswith(str(site))
    write_digits(tmp_path / "data")
    options = ["--estimators", "ewc", "--dataset", "permuted-mnist", "--data-dir", "data"]
    command = site / "bin/fsdbench", "run", "fidelity", "--jobs", "1"
    assert "Leaderboard" in call(*command, *options, **outside)
    (run,) = json.loads((tmp_path / "results/run.json").read_text())["runs"].values()
    head = call("git", "rev-parse", "HEAD", cwd=repository).strip()
    assert run["commit"] == (head if source == "git" else None)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import fsdbench.harness.cli.app, fsdbench.reports.render.terminal", ["torch"]),
        ("from fsdbench.reports import open_results", ["torch"]),
        ("from fsdbench.estimators import *; available()", ["pandas", "matplotlib"]),
    ],
)
def test_heavy_libraries_stay_out(code, absent):
    loaded = call(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert set(absent) & set(loaded) == set()
