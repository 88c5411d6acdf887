"""Plain forms of K-FAC, EKFAC and the layerwise error for any network of modules. No fsdbench code.

Each example runs alone, so `inputs` may be a list of sequences of different lengths. The layers are
watched through hooks, and the blocks of the Gauss-Newton matrix G are written out.
"""

import copy
from collections import Counter, defaultdict
from functools import partial

import torch
from layer_oracles import CONVOLUTIONS, by_position, patches, replacing
from oracles import jacobians, output_hessian, step
from torch import nn


def is_transposed(module):
    return type(module).__name__ == "Conv1D"


def is_matrix(module):
    return isinstance(module, (nn.Linear, *CONVOLUTIONS)) or is_transposed(module)


def has_own_outputs(module):
    is_normalization = "Norm" in type(module).__name__ and list(module.parameters())
    return is_matrix(module) or isinstance(module, nn.Embedding) or is_normalization


def _attend(attention, query, key, value, key_padding_mask=None, **_):
    assert query is key is value
    x = query if attention.batch_first else query.transpose(0, 1)
    parts = attention.in_proj(x).unflatten(-1, (3, attention.num_heads, -1))
    q, k, v = parts.permute(2, 0, 3, 1, 4)
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if key_padding_mask is not None:
        scores = scores.masked_fill(key_padding_mask[:, None, None] != 0, -torch.inf)
    y = attention.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
    return y if attention.batch_first else y.transpose(0, 1), None


def written_out(network):
    """A copy with the very same parameters, whose self-attention calls linear modules."""
    twin = copy.deepcopy(network, {id(parameter): parameter for parameter in network.parameters()})
    for module in list(twin.modules()):
        if isinstance(module, nn.MultiheadAttention):
            module.in_proj = nn.Linear(1, 1)
            module.in_proj.weight, module.in_proj.bias = module.in_proj_weight, module.in_proj_bias
            module.forward = partial(_attend, module)
    return twin


def calls(anchor, x, chosen):
    """The outputs on one example, and (module, input, result) for each call of a chosen module."""
    seen = []

    def watch(module, given):
        seen.append((module, given.detach(), module.forward(given)))
        return seen[-1][2].clone()

    with replacing(anchor, chosen, watch):
        return anchor(x[None].clone()), seen


def _factors(anchor, inputs, distance):
    """A and S for each module that has its matrix to itself, as (groups, width, width)."""
    a_rows, g_rows = defaultdict(list), defaultdict(list)
    owners = Counter(id(module.weight) for module in anchor.modules() if hasattr(module, "weight"))
    for x in inputs:
        outputs, seen = calls(anchor, x, is_matrix)
        values, vectors = torch.linalg.eigh(output_hessian(outputs[0], **distance))
        results = [s for _, _, s in seen]
        gradients = [
            torch.autograd.grad(
                outputs, results, v.view_as(outputs), retain_graph=True, materialize_grads=True
            )
            for v in (vectors * values.clamp_min(0).sqrt()).T
        ]
        for (module, given, _), columns in zip(seen, zip(*gradients, strict=True), strict=True):
            if owners[id(module.weight)] > 1 or sum(module is other for other, _, _ in seen) > 1:
                continue
            a, g = patches(module, given), torch.stack([by_position(module, c) for c in columns], 1)
            if module.bias is not None:
                a = torch.cat([a, torch.ones_like(a[..., :1])], 2)
            a_rows[module].append(a)
            g_rows[module].append(g.flatten(1, 2))
    for module in a_rows:
        a, g = torch.cat(a_rows[module], 1), torch.cat(g_rows[module], 1)
        yield module, a.mT @ a / a.shape[1], g.mT @ g / len(inputs)


def _places(anchor, module, groups):
    """Where the entries of [W, b] are among all parameters, as (groups, out × in)."""
    sizes = [parameter.numel() for parameter in anchor.parameters()]
    ranges = torch.arange(sum(sizes)).split(sizes)
    places = {id(p): r.view(p.shape) for p, r in zip(anchor.parameters(), ranges, strict=True)}
    weight = places[id(module.weight)]
    weight = weight.T if is_transposed(module) else weight.flatten(1)
    bias = [] if module.bias is None else [places[id(module.bias)][:, None]]
    return torch.cat([weight, *bias], 1).reshape(groups, -1)


def _quadratic(block, anchor, model, inputs, **distance):
    """½ ΔθᵀMΔθ. M is G's diagonal, but for `block(A, S, G's block)` in the layers with factors."""
    anchor, delta = written_out(anchor), step(anchor, model)
    g = 0
    for x in inputs:
        j = jacobians(anchor, x[None])[0]
        g = g + j.T @ output_hessian(anchor(x[None].clone())[0], **distance) @ j / len(inputs)
    matrix = g.diagonal().diag()
    for module, a_factors, s_factors in _factors(anchor, inputs, distance):
        groups = zip(_places(anchor, module, len(a_factors)), a_factors, s_factors, strict=True)
        for at, a, s in groups:
            matrix[at[:, None], at] = block(a, s, g[at[:, None], at])
    return delta @ matrix @ delta / 2


def _kron(left, right):
    return torch.kron(left.contiguous(), right.contiguous())


def _corrected(a, s, g):
    basis = _kron(torch.linalg.eigh(s)[1], torch.linalg.eigh(a)[1])
    return basis @ (basis.T @ g @ basis).diagonal().diag() @ basis.T


kfac = partial(_quadratic, lambda a, s, _: _kron(s, a))
ekfac = partial(_quadratic, _corrected)
ewc = partial(_quadratic, lambda _, __, g: g.diagonal().diag())


def layerwise(anchor, model, inputs, **_):
    """The model's layers run on what the anchor's got. Other parameters count as they are."""
    anchor, model = written_out(anchor), written_out(model)
    counterpart, total = dict(zip(anchor.modules(), model.modules(), strict=True)), 0
    for x in inputs:
        for module, given, s in calls(anchor, x, has_own_outputs)[1]:
            total = total + (counterpart[module](given) - s.detach()).square().sum() / len(inputs)
    layers = filter(has_own_outputs, anchor.modules())
    in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
    for old, new in zip(anchor.parameters(), model.parameters(), strict=True):
        if id(old) not in in_layers:
            total = total + (new - old.detach()).square().sum()
    return total / 2
