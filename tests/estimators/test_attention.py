"""A small transformer encoder."""

import pytest
import torch
from expectations import BEYOND_RELU, PLAIN, assert_plain
from problems import NAMES, assert_same, moved
from torch import nn
from zoo import Encoder, labelled_noise, settled, token_rows

from fsdbench.estimators import Unsupported, fit, true_fsd

KINDS = {
    "post-norm": {},
    "time first": {"batch_first": False, "norm_first": True, "activation": nn.ReLU()},
    "tokens": {"tokens": True},
}
CASES = [
    (name, kind) for name in BEYOND_RELU for kind in KINDS if name in PLAIN or kind != "tokens"
]


def problem(rows=4, **options):
    """As many rows as positions and features, so that no axis is known by its length."""
    data = token_rows(rows) if options.get("tokens") else labelled_noise(rows, 4, 2)
    anchor = settled(Encoder(**options), data[0])
    return anchor, moved(anchor), data


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_against_the_plain_forms(name, kind):
    rows = 10 if name in ("mixture", "synthetic") else 4
    assert_plain(
        name, *problem(rows, **KINDS[kind]), distance="kl" if kind == "tokens" else "euclidean"
    )


def test_laftr_finds_an_activation_given_by_name():
    torch.manual_seed(1)
    anchor, model, data = problem(activation="gelu")
    torch.manual_seed(1)
    plain_anchor, plain_model, _ = problem(activation=nn.GELU())
    plain = PLAIN["laftr"](plain_anchor, plain_model, data[0]).item()
    assert fit("laftr", anchor, data)(model).item() == pytest.approx(plain, rel=1e-10)


def test_the_fused_path_of_a_frozen_encoder_changes_nothing():
    anchor, _, data = problem(tokens=True, activation="relu")
    anchor.encoder = nn.TransformerEncoder(anchor.encoder.layers[0], 2)
    model = moved(anchor)
    plain = PLAIN["exact"](anchor, model, data[0])
    assert true_fsd(anchor, model, data) == pytest.approx(plain.item(), rel=1e-10)
    assert_same(fit("coreset", anchor, data)(model), plain, model)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("name", [name for name in NAMES if name not in BEYOND_RELU])
def test_bgln_names_what_it_cannot_gate(name):
    anchor, _, data = problem(activation="relu")
    layer = "embed" if name.startswith("bgln-d") else r"encoder\.layers\.0\.self_attn"
    with pytest.raises(Unsupported, match=f"in layer '{layer}'"):
        fit(name, anchor, data)
