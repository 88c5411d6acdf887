"""Running out of time or memory is no reason to call a network unsupported."""

import pytest
import torch
from submitit.core.utils import UncompletedJobError
from torch import nn

from fsdbench.estimators import FsdError, fit, self_influence

INPUTS = torch.randn(8, 4)


def too_large():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


ERRORS = [too_large(), torch.OutOfMemoryError(), UncompletedJobError("timed out"), MemoryError()]


def failing(error, when):
    class Failing(nn.Linear):
        def forward(self, x):
            if when():
                raise error
            return x @ self.weight.T

    return Failing(4, 2)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize("name", ["ntk", "ewc", "coreset"])
def test_it_passes_through_at_any_point(name, error):
    def work(limit):
        calls = iter(range(10**6))
        summary = fit(name, failing(error, lambda: next(calls) == limit), INPUTS)
        self_influence(summary, (INPUTS[:2], INPUTS[:2, :2]), steps=1)
        return next(calls)

    for limit in range(work(-1)):
        with pytest.raises(type(error)):
            work(limit)


def test_an_unknown_error_in_ntk_is_no_refusal():
    model = failing(RuntimeError("unheard of"), torch._C._are_functorch_transforms_active)
    with pytest.raises(RuntimeError, match="unheard of") as caught:
        fit("ntk", model, INPUTS)
    assert not isinstance(caught.value, FsdError)
