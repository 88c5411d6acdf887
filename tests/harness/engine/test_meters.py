import pytest
import torch
from torch import nn

from fsdbench.harness.engine.meters import Meter, best_seconds


def test_flops_of_products_pointwise_operations_and_sums():
    a, b, v = torch.ones(3, 4), torch.ones(4, 5), torch.ones(4)
    with Meter() as meter:
        (a @ b).clone().exp().sum()
        a @ v
        torch.ones(3, 5).addmm_(a, b)
    assert meter.flops == 2 * (2 * 3 * 4 * 5) + 15 + 15 + 2 * 12


ROWS, LENGTH, WIDTH = 2, 5, 8
SCORES = LENGTH * WIDTH
LAYERS = {  # Multiply-adds for each position: forward, and backward.
    "lstm": (
        lambda: nn.LSTM(WIDTH, 6, 2, bidirectional=True),
        lambda layer, x: layer(x)[0],
        (products := 2 * 4 * 6 * (WIDTH + 6 + 12 + 6)),
        2 * products,
    ),
    "attention": (
        lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        lambda layer, x: layer(x, x, x, need_weights=False)[0],
        4 * WIDTH**2 + 2 * SCORES,
        8 * WIDTH**2 + 5 * SCORES,
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 3 * WIDTH, batch_first=True),
        lambda layer, x: layer(x),
        10 * WIDTH**2 + 2 * SCORES,
        20 * WIDTH**2 + 5 * SCORES,
    ),
    "bilinear": (
        lambda: nn.Bilinear(WIDTH, WIDTH, 3),
        lambda layer, x: layer(x, x),
        3 * WIDTH**2,
        9 * WIDTH**2,
    ),
}


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(("make", "call", "forward", "backward"), LAYERS.values(), ids=LAYERS)
def test_kernels_for_whole_layers_count_their_products(make, call, forward, backward, mode, device):
    learns = mode is torch.enable_grad
    layer = make().to(device)
    layer.train(learns and isinstance(layer, nn.LSTM))
    inputs = torch.randn(ROWS, LENGTH, WIDTH, device=device, requires_grad=learns)
    with mode(), Meter() as meter:
        outputs = call(layer, inputs)
        if learns:
            outputs.backward(torch.ones_like(outputs))
    products = 2 * ROWS * LENGTH * (forward + learns * backward)
    # The rest is pointwise. On a GPU, inference mode also shows the meter an LSTM's gates.
    shows_gates = isinstance(layer, nn.LSTM) and device == "cuda" and mode is torch.inference_mode
    assert products <= meter.flops <= (1.11 if shows_gates else 1.06) * products


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_padded_encoder_counts_its_real_positions():
    encoder = nn.TransformerEncoder(LAYERS["encoder"][0](), 1).eval()
    padding = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [2]])
    with torch.no_grad(), Meter() as meter:
        encoder(torch.randn(ROWS, LENGTH, WIDTH), src_key_padding_mask=padding)
    assert meter.flops == 2 * sum(n * (10 * WIDTH**2 + 2 * n * WIDTH) for n in (LENGTH, 2))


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
