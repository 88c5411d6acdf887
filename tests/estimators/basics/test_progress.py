import time

import pytest
import torch
from problems import mlp
from torch.utils.data import TensorDataset

from fsdbench.estimators import fit
from fsdbench.estimators.basics import progress

INPUTS = torch.randn(600, 4)


@pytest.mark.parametrize("data", [INPUTS, (INPUTS, None), TensorDataset(INPUTS)])
def test_a_long_fit_shows_its_rows(data, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.001)
    anchor, shown = mlp(4, 3), ""

    def wait_for_the_bar(_, inputs):
        nonlocal shown
        for _ in range(3000 * (len(inputs[0]) == 600 - 512)):
            shown += capsys.readouterr().err
            if "512/600" in shown:
                return
            time.sleep(0.01)

    anchor.register_forward_pre_hook(wait_for_the_bar)
    fit("ewc", anchor, data)
    assert "Fitting ewc, rows: 512/600" in shown


def test_a_short_fit_and_a_silenced_one_show_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 1000)
    fit("ewc", mlp(4, 3), INPUTS)
    monkeypatch.setattr(progress, "DELAY", 0)
    fit("mixture", mlp(4, 3), INPUTS, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ewc", "kfac"])
def test_many_outputs_get_a_notice_that_names_probes(name):
    with pytest.warns(UserWarning, match="each of 300 outputs. Set probes=32"):
        fit(name, mlp(4, 300), INPUTS[:5])
    fit(name, mlp(4, 300), INPUTS[:5], probes=300)
