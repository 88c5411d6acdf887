"""Tiny float64 networks with convolutions, skip connections, normalization and attention."""

import types

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x.clone())
        out += x
        return out


class Apply(nn.Module):
    """A function as a layer. `pointwise` tells the oracles that it is an activation."""

    def __init__(self, function, pointwise=False):
        super().__init__()
        self.function, self.pointwise = function, pointwise

    def forward(self, x):
        return self.function(x)


def settled(network, inputs):
    """In float64 and eval mode, with lazy layers sized, and no normalization at its defaults."""
    network.double().eval()(inputs.clone())
    with torch.no_grad():
        for module in network.modules():
            if "Norm" in type(module).__name__:
                for tensor in (*module.parameters(), *module.buffers()):
                    if tensor.is_floating_point():
                        tensor += 0.4 * torch.rand_like(tensor) - 0.2
    return network


def labelled_noise(rows, *shape):
    return torch.randn(rows, *shape, dtype=torch.float64), torch.arange(rows) % 2


def with_head(layers, inputs, outputs=3):
    width = nn.Sequential(*layers).double().eval()(inputs.clone())[0].numel()
    return settled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, outputs)), inputs)


IMAGE = (2, 5, 6)
BODIES = {
    "pooled": lambda: [
        nn.Conv2d(2, 3, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(),
        nn.Conv2d(3, 4, 2, padding=1),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
    ],
    "residual": lambda: [
        nn.Conv2d(2, 3, 3, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(inplace=True),
        Residual(nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(3)),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
    ],
    "normalized": lambda: [
        nn.Conv2d(2, 4, 3),
        nn.GroupNorm(2, 4),
        nn.ReLU(),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([3, 4]),
        nn.Linear(4, 3),
        nn.ReLU(),
        nn.RMSNorm(3),
    ],
    "functions": lambda: [
        Apply(lambda x: functional.pad(x, (1, 0, 0, 1), "circular")),
        nn.Conv2d(2, 2, 2),
        nn.ReLU(),
        Apply(lambda x: torch.cat([x[:, :1] / 2, functional.max_pool2d(x, 3, 1, 1)], 1)),
        Apply(lambda x: x.view(x.size(0), 3, -1).transpose(1, 2)),
        nn.Linear(3, 4),
        nn.ReLU(),
        Apply(lambda x: x.mean(1)),
    ],
}


class Encoder(nn.Module):
    """Sequences of 4 vectors, or of 4 tokens with 0 as padding, to 3 logits."""

    def __init__(self, tokens=False, batch_first=True, **options):
        super().__init__()
        self.embed = nn.Embedding(7, 4) if tokens else nn.Linear(2, 4)
        self.position = nn.Parameter(torch.randn(4, 4) / 3)
        options = {"activation": nn.GELU(), "batch_first": batch_first} | options
        layer = nn.TransformerEncoderLayer(4, 2, 6, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head, self.batch_first = nn.Linear(4, 3), batch_first

    def forward(self, x):
        padding = None if x.is_floating_point() else x == 0
        x = self.embed(x) + self.position
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        return self.head(x.mean(1 if self.batch_first else 0))


def token_rows(rows):
    tokens = torch.randint(1, 7, (rows, 4))
    tokens[::2, -1] = 0
    return tokens, torch.arange(rows) % 2


def in_a_closure(model):
    inner = model.forward
    model.forward = lambda rows: inner(rows)


def in_a_default(model):
    model.forward = lambda rows, layers=model: nn.Sequential.forward(layers, rows)


def in_a_decorator(model):
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)


def in_a_method(model):
    inner = model.forward
    model.forward = types.MethodType(lambda _, rows: inner(rows), model)


def in_a_layers_closure(model):
    layer = next(module for module in model.modules() if isinstance(module, nn.Linear))
    layer.forward = lambda rows: nn.functional.linear(rows, layer.weight, layer.bias)


WRAPPINGS = [in_a_closure, in_a_default, in_a_decorator, in_a_method, in_a_layers_closure]
"""Each replaces a `forward` of a `Sequential` with a function that does the same."""


class Packed(nn.Module):
    def __init__(self, wants_sorted, per_step):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 3), nn.Linear(4, 2)
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.wants_sorted, self.per_step = wants_sorted, per_step

    def forward(self, ids, lengths=None, mask=None):
        if lengths is None:
            lengths = (ids != 0 if mask is None else mask).sum(1)
        packed = pack_padded_sequence(self.embed(ids), lengths, True, self.wants_sorted)
        steps, (last, _) = self.lstm(packed)
        return self.head(pad_packed_sequence(steps, True)[0] if self.per_step else last[0])
