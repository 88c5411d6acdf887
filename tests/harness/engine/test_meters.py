import pytest
import torch

from fsdbench.harness.engine.meters import Meter, best_seconds


def test_flops_of_products_pointwise_operations_and_sums():
    a, b, v = torch.ones(3, 4), torch.ones(4, 5), torch.ones(4)
    with Meter() as meter:
        (a @ b).clone().exp().sum()
        a @ v
    assert meter.flops == 2 * 3 * 4 * 5 + 15 + 15 + 2 * 12


def test_the_peak_counts_live_new_tensors_and_no_views():
    old = torch.ones(1000)
    with Meter() as meter:
        for _ in range(5):
            first = old.view(10, 100) + 1
            second = first.mul_(2) + 1
            del first, second
    assert meter.peak_nbytes == 2 * 4000


def test_seconds_are_each_works_fastest_block_per_call(monkeypatch):
    clock = iter([0, 4, 10, 110, 200, 208, 300, 320])
    monkeypatch.setattr("fsdbench.harness.engine.meters.time.perf_counter", lambda: next(clock))
    assert best_seconds([list, dict], calls=4, repeats=2, device="cpu") == [1, 5]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_peak_is_the_allocators():
    old = torch.ones(2**16, device="cuda")
    with Meter("cuda") as meter:
        (old + 1) + 1
    assert meter.peak_nbytes == 2 * old.nbytes
