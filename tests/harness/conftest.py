import copy
from dataclasses import dataclass

import pytest
from digits import write_digits

from fsdbench.harness.cli.app import main
from fsdbench.harness.planning import profiles


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def command(capfd):
    """Runs `fsdbench` in this process."""

    def call(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return Finished(exit_.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def tiny(monkeypatch):
    """The quick profile's settings, cut down to a few steps. Tests may edit them."""
    known = copy.deepcopy(profiles.profiles())
    settings = known["quick"].settings
    del known["quick"].overrides["permuted-mnist-5k"]
    settings["anchor"]["epochs"] = 1
    settings["fidelity"] |= {"tasks": [2], "lrs": [1e-3, 1e-2], "steps": [1, 3], "samples": 50}
    settings["fidelity"]["fits"] = [2, 2]
    settings["minimization"] |= {"epochs": 1, "strengths": [0.1, 1.0], "checkpoints": 2}
    settings["cost"] |= {"call_repeats": 1}
    monkeypatch.setattr(profiles, "profiles", lambda: known)
    return settings


@pytest.fixture
def run(command, tiny, tmp_path, monkeypatch):
    """`fsdbench run` on 300 random images, by default into `tmp_path / "out"`. Draws no figure."""
    write_digits(tmp_path / "data", train=300)
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)

    def call(*arguments, out="out", jobs=1):
        data = ["--dataset", "permuted-mnist", "--data-dir", tmp_path / "data"]
        return command("run", *data, "--out", tmp_path / out, "--jobs", jobs, *arguments)

    return call
