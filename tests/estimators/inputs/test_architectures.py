"""Many architectures under default settings, against plain PyTorch on one row at a time."""

import copy
import math

import pytest
import torch
from architectures import ARCHITECTURES, build, collated
from problems import moved

from fsdbench.estimators import drift, fit, load

pytestmark = pytest.mark.filterwarnings("ignore")


@torch.no_grad()
def logits(network, row):
    """(positions, classes). A copy runs, since a pass may leave state behind."""
    outputs = copy.deepcopy(network)(**row)
    if "start_logits" in outputs:
        return torch.cat([outputs.start_logits, outputs.end_logits]).double()
    found = outputs.logits.movedim(1, -1) if outputs.logits.ndim == 4 else outputs.logits
    return found.flatten(0, -2).double()


def divergences(anchor, model, row):
    p, q = (logits(network, row).log_softmax(-1) for network in (anchor, model))
    return (p.exp() * (p - q)).sum(-1)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_padded_batch_gives_the_value_of_its_rows_alone(name, tmp_path):
    anchor, rows = build(name)
    model = moved(anchor, 0.05)
    each = [divergences(anchor, model, row) for row in rows]
    per_position = anchor(**rows[0]).get("logits", torch.zeros(0)).ndim == 3
    expected = torch.stack([one.mean() if per_position else one.sum() for one in each])
    mean = float(torch.cat(each).mean() if per_position else expected.mean())
    for side in ("right", "left"):
        found = drift(anchor, model, batch := collated(rows, side))
        assert (found.distance, found.positions) == ("kl", sum(map(len, each)))
        torch.testing.assert_close(found.per_example, expected, rtol=1e-3, atol=0)
        assert found.mean == pytest.approx(mean, rel=1e-4)
    fit("coreset", anchor, batch).save(tmp_path / "summary")
    assert load(tmp_path / "summary", anchor)(model).item() == pytest.approx(mean, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_coreset_is_zero_at_its_anchor(name, dtype):
    anchor, rows = build(name)
    if name == "fnet" and dtype == torch.bfloat16:
        pytest.skip("torch has no Fourier transform in bfloat16")
    anchor.to(dtype)
    assert fit("coreset", anchor, collated(rows, "left"))(anchor).item() == pytest.approx(
        0, abs=1e-9
    )


@pytest.mark.parametrize(
    "name", [name for name, (kind, *_) in ARCHITECTURES.items() if kind in ("causal", "masked")]
)
def test_labels_are_paired_as_in_the_models_own_loss(name):
    anchor, rows = build(name)
    model, classes = moved(anchor, 0.05), logits(anchor, rows[0]).shape[1]
    change = count = 0
    for row in rows:
        row["labels"] = torch.randint(classes, row["input_ids"].shape)
        row["labels"][:, 0] = -100
        with torch.no_grad():
            old, new = (copy.deepcopy(network)(**row) for network in (anchor, model))
        if name == "mixtral":  # Its loss has a term for the router too.
            for outputs in (old, new):
                outputs.loss -= anchor.router_aux_loss_coef * outputs.aux_loss
        count += (labelled := row["labels"].shape[1] - 1)
        change += labelled * float(new.loss - old.loss)
    found = drift(anchor, model, collated(rows, "right"))
    assert found.positions == count
    assert found.perplexity_ratio == pytest.approx(math.exp(change / count), rel=1e-4)
