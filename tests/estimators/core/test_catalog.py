"""Registering estimators, from Python and from plugin files."""

import pytest
from plugins import write_plugin
from problems import labelled, mlp, moved
from torch import nn

from fsdbench.estimators import FsdError, Unsupported, available, create, fit, load_plugin, register
from fsdbench.estimators.weights import Weights


@pytest.mark.parametrize("name", ["ewc", "kfac", "ntk", "laftr", "weights", "bgln-s", "bgln-d"])
def test_a_subclass_under_another_name_refuses_other_activations(name):
    register("renamed")(type("Renamed", (available()[name],), {}))
    summary = fit("renamed", mlp(4, 5, 3), labelled())
    with pytest.raises(Unsupported, match="which renamed cannot see"):
        summary(mlp(4, 5, 3, activation=nn.Tanh))


@pytest.mark.parametrize("name", ["", "a,b", "a[b]", "=SUM(1)", "-x", " a", "a\nb", "none", "ewc"])
def test_names_that_would_cause_trouble_are_refused(name):
    with pytest.raises(FsdError, match="name"):
        register(name)(type("Renamed", (Weights,), {}))


def test_an_edited_plugin_file_is_loaded_anew(tmp_path):
    load_plugin(write_plugin(tmp_path / "plugin.py", rows=11))
    assert create("first-rows").rows == 11
    load_plugin(write_plugin(tmp_path / "plugin.py", rows=12))
    anchor = mlp(4, 3)
    summary = fit("first-rows", anchor, labelled())
    assert summary.nbytes - summary.anchor_nbytes == 12 * 4 * 8
    assert summary(moved(anchor)) > 0


def test_a_plugin_that_fails_halfway_registers_nothing(tmp_path):
    path = write_plugin(tmp_path / "plugin.py")
    path.write_text(path.read_text() + "import absent_module\n")
    with pytest.raises(FsdError, match=r"plugin\.py failed to import.*absent_module"):
        load_plugin(path)
    assert "first-rows" not in available()


def test_a_file_without_an_estimator_is_refused(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(FsdError, match="registers no estimator"):
        load_plugin(tmp_path / "empty.py")
