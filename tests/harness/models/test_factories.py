"""The user's model file: `--model FILE.py:FACTORY`."""

import pickle
import sys

import pytest
import torch

from fsdbench.estimators import FsdError
from fsdbench.harness.models import factories
from fsdbench.harness.models.factories import ModelFactory

MODELS = """
from __future__ import annotations
from dataclasses import dataclass
import torch
from torch import nn

@dataclass
class Settings:
    inputs: int = 3

class Net(nn.Linear):
    def __init__(self, width=2):
        super().__init__(Settings().inputs, width)

    @classmethod
    def wide(cls):
        return cls(9)

def sized(sizes, bias):
    return nn.Linear(*sizes, bias=bias)

made = Net()

def shared():
    return nn.Sequential(made)

def pair():
    return Net(), "optimizer"
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Writes `m.py` into the working folder, and afterwards forgets what it imported from there."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(factory, more="", file="m.py"):
        (tmp_path / file).write_text(MODELS + more, encoding="utf-8")
        return ModelFactory.parse(f"{file}:{factory}")

    yield call
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("call", "outputs"),
    [("Net", 2), ("Net(5)", 5), (" Net(width=4)", 4), ("Net.wide", 9), ("sized([3, 6], False)", 6)],
)
def test_a_class_or_function_with_literal_arguments(parse, call, outputs):
    assert parse(call).build().weight.shape == (outputs, 3)


@pytest.mark.parametrize("file", ["my model-v2.py", "torch.py", "größe.py"])
def test_the_files_name_does_not_matter(parse, file):
    assert parse("Net", file=file).build().weight.shape == (2, 3)


@pytest.mark.parametrize(
    ("call", "more", "message"),
    [
        ("Nett", "", "Did you mean 'Net'"),
        ("", "", "FILE.py:FACTORY"),
        ("made", "", "a Net object"),
        ("shared", "", "the same '0.weight' on every call"),
        ("pair", "", "gave a tuple"),
        ("sized", "", r"Give arguments as 'm\.py:sized\(key=value\)'"),
        ("Net(depth=2)", "", "unexpected keyword argument 'depth'"),
        ("Net(2 * len('ab'))", "", "literal arguments"),
        ("Net", "import absent_package", r"m\.py failed to import.*absent_package"),
        ("Net", "def broken(:", "SyntaxError.*line 29"),
        ("Net", "raise SystemExit(3)", "__main__"),
    ],
)
def test_a_fault_is_named(parse, call, more, message):
    with pytest.raises(FsdError, match=message):
        [factory.build() for factory in [parse(call, more)] * 2]


def test_wrappers_for_speed_are_taken_off(parse):
    inner = "nn.Sequential(torch.compile(Net(), backend='eager'))"
    network = parse("fast", f"def fast(): return nn.DataParallel({inner})").build()
    assert list(network.state_dict()) == ["0.weight", "0.bias"]


def test_a_missing_file_is_named(parse):
    with pytest.raises(FsdError, match=r"no model file absent\.py"):
        ModelFactory.parse("absent.py:Net")


def test_a_training_script_is_imported_and_changes_nothing_here(parse, capsys):
    script = """
import argparse
argparse.ArgumentParser().parse_args()
print("loading")
torch.manual_seed(1)
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
if __name__ == "__main__":
    raise RuntimeError("training")
"""
    state = torch.get_rng_state()
    factory = parse("Net", script)
    assert torch.equal(torch.get_rng_state(), state)
    assert factory.build().weight.dtype == torch.float64
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)
    assert capsys.readouterr() == ("", "loading\n")


@pytest.mark.parametrize("package", [True, False])
def test_it_imports_its_neighbours_and_their_edits_count(parse, tmp_path, package):
    (folder := tmp_path / "my_models").mkdir()
    if package:
        (folder / "__init__.py").touch()
    more = f"from {'.' * package}my_sizes import WIDTH\ndef build(): return Net(WIDTH)"
    (folder / "my_sizes.py").write_text("WIDTH = 7")
    first = parse("build", more, "my_models/m.py")
    assert first.build().out_features == 7
    assert parse("build", more, "my_models/m.py") == first
    (folder / "my_sizes.py").write_text("WIDTH = 70")
    assert parse("build", more, "my_models/m.py") != first


def test_another_process_builds_it_from_any_folder(parse, monkeypatch):
    factory = pickle.loads(pickle.dumps(parse("Net(4)")))
    monkeypatch.setattr(factories, "_loaded", {})
    monkeypatch.chdir("..")
    assert factory.build().out_features == 4
