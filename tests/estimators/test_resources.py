"""What a fit and a call may use, counted and never timed."""

import pytest
import torch
from problems import NAMES, labelled, mlp, moved
from torch.utils._python_dispatch import TorchDispatchMode

from fsdbench.estimators import available, fit
from fsdbench.estimators.curvature import factors
from fsdbench.estimators.mixture import fit as mixture_fit
from fsdbench.harness.engine.meters import Meter

# On a GPU, each of these waits for its result.
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}


class Reads(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= {func.overloadpacket.__name__} & _READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NAMES)
def test_between_refills_a_call_reads_no_value_back(name):
    anchor = mlp(4, 5, 3)
    summary, model = fit(name, anchor, labelled()), moved(anchor)
    summary(model, draw=0)
    with Reads() as reads:
        (value := summary(model, draw=0)).backward()
        assert not reads.seen
        value.item()
    assert reads.seen


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"exact"}))
def test_ten_times_the_rows_take_no_more_working_memory(name, monkeypatch):
    # The mixture's samples grow up to these.
    monkeypatch.setattr(mixture_fit, "_MAX_COORDINATES", 8000)
    monkeypatch.setattr("fsdbench.estimators.statistics.reliability._MAX_ROWS", 512)
    monkeypatch.setattr("fsdbench.estimators.mixture.candidates._HELD_VALUES", 8000)
    anchor, peaks = mlp(64, 32, 3), []
    for rows in (2048, 20480):
        data = labelled(rows, 64)
        with Meter() as meter:
            fit(name, anchor, data, **{"size": 16} if name == "balanced" else {})
        peaks.append(meter.peak_nbytes)
    # Screening notes a few numbers for each row, however wide it is.
    notes = 128 * 20480 if available()[name].keeps_examples is False else 0
    assert peaks[1] <= 1.15 * peaks[0] + notes


@pytest.mark.parametrize("band", [1, 2, 3])
def test_kronecker_factors_in_bands_are_those_in_one_piece(band, monkeypatch):
    anchor, data = mlp(4, 5, 3), labelled()
    whole = fit("kfac", anchor, data, distance="kl").state
    monkeypatch.setattr(factors, "_BAND", band)
    torch.testing.assert_close(fit("kfac", anchor, data, distance="kl").state, whole)
