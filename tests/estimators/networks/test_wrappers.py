"""Networks that torch's own tools have wrapped or rewritten."""

import pytest
import torch
from expectations import BEYOND_CHAINS, PLAIN, expected, fit_small
from problems import NAMES, assert_same, labelled, mlp, moved
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from fsdbench.estimators import Unsupported, fit


@pytest.mark.skipif(torch.cuda.is_available(), reason="DataParallel moves the network to a GPU")
@pytest.mark.parametrize("name", NAMES)
def test_data_parallel(name):
    anchor, data = mlp(4, 5, 3), labelled(12)
    model, summary = moved(anchor), fit_small(name, nn.DataParallel(anchor), data)
    assert_same(summary(nn.DataParallel(model)), expected(summary, anchor, model, data), model)


@pytest.mark.parametrize("name", sorted(set(BEYOND_CHAINS) - {"kfac", "ekfac", "layerwise"}))
def test_a_pruned_layer_that_keeps_its_weight_as_a_result(name):
    anchor, data, mask = mlp(4, 5, 3), labelled(12), torch.rand(5, 4) > 0.3
    model = moved(anchor)
    for network in (anchor, model):
        prune.custom_from_mask(network[0], "weight", mask)
    summary = fit_small(name, anchor, data)
    assert_same(summary(model), expected(summary, anchor, model, data), model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_can_be_run_but_not_watched():
    anchor, (inputs, _) = mlp(4, 5, 3), labelled(12)
    model = moved(anchor)
    old, new = torch.jit.script(anchor), torch.jit.script(model)
    assert_same(fit("coreset", old, inputs)(new), PLAIN["exact"](anchor, model, inputs), model)
    for name in ("ewc", "kfac", "ekfac", "layerwise", "ntk", "laftr", "bgln-s", "bgln-d"):
        with pytest.raises(Unsupported, match="TorchScript"):
            fit(name, old, inputs)


class Checkpointed(nn.Sequential):
    reentrant, always = False, True

    def forward(self, x):
        if self.always or self.training:
            return checkpoint(super().forward, x, use_reentrant=self.reentrant)
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_refused_unless_it_is_for_training_only(reentrant):
    anchor, (inputs, _) = nn.Sequential(mlp(4, 4), Checkpointed(*mlp(4, 5, 3))), labelled(12)
    anchor[1].reentrant = reentrant
    with pytest.raises(Unsupported, match=r"Layer '1[.0]*' uses torch\.utils\.checkpoint"):
        fit("laftr", anchor, inputs)
    anchor[1].always = False
    model = moved(anchor)
    found = fit("laftr", anchor, inputs)(model)
    assert_same(found, PLAIN["laftr"](anchor.eval(), model.eval(), inputs), model)
