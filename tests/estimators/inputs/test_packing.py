"""Networks that pack their sequences."""

import pytest
import torch
from problems import moved
from zoo import Packed

from fsdbench.estimators import fit, load, true_fsd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def sequences(rows, given):
    lengths = torch.randint(1, 6, (rows,))
    mask = torch.arange(7) < lengths[:, None]
    data = {"ids": torch.randint(1, 9, (rows, 7)) * mask, "lengths": lengths, "mask": mask}
    order = lengths.argsort(descending=True)
    return [{key: data[key][rows] for key in given} for rows in (slice(None), order)]


@pytest.mark.parametrize("given", [["ids", "lengths"], ["ids", "mask"], ["ids"]], ids="-".join)
@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("wants_sorted", [False, True])
def test_the_value_is_that_of_one_sorted_batch(wants_sorted, per_step, given, tmp_path):
    model = moved(anchor := Packed(wants_sorted, per_step).double())
    data, ordered = sequences(1030, given)
    expected = (anchor(**ordered) - model(**ordered)).square().sum().item() / (2 * 1030)
    keys = {"input_key": given if len(given) > 1 else "ids"}
    fit("coreset", anchor, ordered, size=2000, **keys).save(tmp_path / "summary")
    found = [true_fsd(anchor, model, rows, **keys) for rows in (data, ordered)]
    found.append(load(tmp_path / "summary", model)(model).item())
    assert found == pytest.approx([expected] * 3)


@pytest.mark.parametrize("per_step", [False, True])
def test_ewc_has_the_squared_jacobian_of_one_sorted_batch(per_step):
    anchor, (data, ordered) = Packed(True, per_step).double(), sequences(6, ["ids", "lengths"])
    state = fit("ewc", anchor, data, input_key=list(data)).state
    outputs = anchor(**ordered).flatten()
    for name, parameter in anchor.named_parameters():
        rows = [torch.autograd.grad(z, parameter, retain_graph=True)[0] for z in outputs]
        torch.testing.assert_close(state[name], torch.stack(rows).square().sum(0) / 6)
