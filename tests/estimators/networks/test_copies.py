"""An anchor shares nothing with the live model, and holds no earlier anchors."""

import copy
import functools
import gc
import pickle
import types
import weakref

import oracles
import pytest
import torch
from problems import mlp, moved
from torch import nn
from zoo import WRAPPINGS

from fsdbench.estimators import FsdError, fit, load

INPUTS = torch.randn(30, 4, dtype=torch.float64)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("name", ["coreset", "ntk", "laftr", "ewc", "mixture"])
@pytest.mark.parametrize("wrap", WRAPPINGS, ids=lambda wrap: wrap.__name__)
def test_an_anchor_stays_when_a_wrapped_model_moves(wrap, name, tmp_path):
    later = moved(plain := mlp(4, 6, 3), 0.01)
    wrap(model := copy.deepcopy(plain))
    summary = fit(name, model, INPUTS)
    summary.save(tmp_path / "summary")
    loaded = load(tmp_path / "summary", model)
    model.load_state_dict(later.state_dict())
    expected = fit(name, plain, INPUTS)(later).item()
    assert [summary(model).item(), loaded(model).item()] == pytest.approx([expected] * 2, rel=1e-9)


def test_a_hook_that_reads_the_model_reads_the_copy():
    model = mlp(4, 6, 3)
    model.register_forward_hook(lambda _, __, outputs: outputs * model[0].bias.sum())
    summary, before = fit("exact", model, INPUTS).to(torch.float64), model(INPUTS)
    model[0].bias.data += 1
    expected = (model(INPUTS) - before).square().sum() / 60
    assert summary.to(torch.float64)(model).item() == pytest.approx(expected.item())


def test_a_copy_that_cannot_be_cut_loose_is_refused(tmp_path):
    model, summary = mlp(4, 6, 3), fit("coreset", mlp(4, 6, 3), INPUTS)
    model.load_state_dict(summary.anchor.state_dict())
    summary.save(tmp_path / "summary")
    holder = types.SimpleNamespace(run=model.forward)
    model.forward = lambda rows: holder.run(rows)
    for call in (
        functools.partial(fit, "ntk", model, INPUTS),
        functools.partial(summary.with_anchor, model),
        functools.partial(load, tmp_path / "summary", model),
    ):
        with pytest.raises(FsdError, match=r"still reads the original's '0\.weight'"):
            call()


@pytest.mark.parametrize("hold", [lambda s: s, lambda s: {"old": s}, lambda s: s.__call__])
def test_summaries_kept_on_the_model_take_one_anchor_each(hold):
    class Counted(nn.Linear):
        pass

    model = Counted(4, 3).double()
    model.summaries = []
    for _ in range(6):
        model.summaries.append(hold(fit("coreset", model, INPUTS)))
    gc.collect()
    assert sum(type(one) is Counted for one in gc.get_objects()) == 1 + 6


def test_a_replaced_summary_is_freed_and_the_users_own_copies_are_whole():
    model = mlp(4, 6, 3)
    model.summary = fit("ewc", model, INPUTS)
    first = weakref.ref(model.summary)
    model.summary = fit("ntk", model, INPUTS)
    gc.collect()
    assert first() is None
    later = moved(model)
    expected = oracles.ntk(model, later, INPUTS).item()
    assert model.summary(later).item() == pytest.approx(expected)
    for twin in (later.summary, pickle.loads(pickle.dumps(model.summary))):
        assert twin.anchor is not model.summary.anchor
        assert twin(later).item() == pytest.approx(expected)
