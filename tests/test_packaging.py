"""The package as others install it, and the boundaries between its four parts."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest
from checkout import FOLDERS
from digits import ROOT, write_digits

from fsdbench.reports.folder.reading import table_names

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
    shutil.copytree(ROOT / "docs/results", copy / "docs/results")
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


def test_the_wheel_holds_every_source_file_and_the_published_measurements(repository, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = call("git", "ls-files", *FOLDERS, cwd=repository).split()
    raw = ["run.json", *(f"tables/{name}.csv" for name in table_names(ROOT / "docs/results"))]
    tracked += [f"published/{name}" for name in raw if (ROOT / "docs/results" / name).exists()]
    assert packed == {f"fsdbench/{name}" for name in tracked}
    assert {f"fsdbench/{folder}/py.typed" for folder in FOLDERS} <= packed


def install(origin, folder):
    """Gives the keywords of `call` for a process that finds just this copy."""
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", folder / "site", origin)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}}


def test_a_copy_from_git_runs_fidelity_and_records_its_commit(repository, tmp_path):
    outside = install(f"git+{repository.as_uri()}", tmp_path)
    where = call(sys.executable, "-c", "import fsdbench.harness as h; print(h.__file__)", **outside)
    assert where.startswith(str(tmp_path / "site"))
    write_digits(tmp_path / "data")
    options = ["--estimators", "ewc", "--dataset", "permuted-mnist", "--data-dir", "data"]
    command = tmp_path / "site/bin/fsdbench", "run", "fidelity", "--jobs", "1"
    assert "Leaderboard" in call(*command, *options, **outside)
    (run,) = json.loads((tmp_path / "results/run.json").read_text())["runs"].values()
    assert run["commit"] == call("git", "rev-parse", "HEAD", cwd=repository).strip()


def test_the_how_to_goes_from_a_plugin_to_a_verdict_a_figure_and_a_table(wheel, tmp_path):
    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)

    outside = install(wheel, tmp_path)
    (tmp_path / "first_rows.py").write_text(blocks("adding-an-estimator.md", "python")[0])
    lines = "".join(blocks("comparing.md", "sh")).replace("\\\n", "").splitlines()
    run, *_ = [
        call(tmp_path / "site/bin/fsdbench", *shlex.split(line)[1:], **outside) for line in lines
    ]
    assert "first-rows[rows=10] (31.4 kB) against coreset[size=10]" in run
    published = "from fsdbench.harness.runs.results import published_folder as f; print(f())"
    found = call(sys.executable, "-c", blocks("comparing.md", "python")[0] + published, **outside)
    assert re.search("verdict +(better|worse|not settled)", found)
    assert found.endswith(f"{tmp_path.resolve() / 'site/fsdbench/published'}\n")
    width = re.search(rb"/MediaBox \[ ?0 0 ([\d.]+)", (tmp_path / "sizes.pdf").read_bytes())[1]
    assert float(width) / 72 <= 3.5
    assert "Ours (rows=40)" in (tmp_path / "sizes.tex").read_text()
    (record,) = json.loads((tmp_path / "results/run.json").read_text())["runs"].values()
    assert record["commit"] is None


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
