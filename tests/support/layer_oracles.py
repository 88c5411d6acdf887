"""Plain forms of K-FAC and the gated estimators for any network of modules. No fsdbench code.

They watch modules through hooks, where the library intercepts function calls.
"""

import copy
from contextlib import contextmanager

import torch
from oracles import gauss_newton_diagonal, mean_rho, output_hessian, step
from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NOT_POINTWISE = (nn.GLU, nn.LogSoftmax, nn.MultiheadAttention, nn.Softmax)


def is_activation(module):
    built_in = type(module).__module__ == "torch.nn.modules.activation"
    return getattr(module, "pointwise", built_in and not isinstance(module, NOT_POINTWISE))


def is_matrix(module):
    return isinstance(module, (nn.Linear, *CONVOLUTIONS))


@contextmanager
def replacing(network, chosen, replacement):
    """Each call of a chosen module gives `replacement(module, its input)`."""
    modules = [module for module in network.modules() if chosen(module)]
    hooks = [m.register_forward_pre_hook(lambda m, x: given.append(x[0].clone())) for m in modules]
    hooks += [m.register_forward_hook(lambda m, *_: replacement(m, given.pop())) for m in modules]
    given = []
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def preactivations(anchor, inputs):
    """(module, s) for each call of an activation."""
    calls = []
    with torch.no_grad(), replacing(anchor, is_activation, lambda *call: calls.append(call)):
        anchor(inputs.clone())
    return calls


def gate_rates(anchor, inputs):
    return [(s > 0).double().mean(0) for _, s in preactivations(anchor, inputs)]


def laftr(anchor, model, inputs, **distance):
    """Equations 6 to 9: a₁ = φ(s₀) + φ′(s₀)(s₁ − s₀)."""
    calls = iter(preactivations(anchor, inputs))

    def linearized(_, s1):
        phi, s0 = next(calls)
        a0 = phi.forward(s0.requires_grad_().clone())
        (slope,) = torch.autograd.grad(a0.sum(), s0)
        return a0.detach() + slope * (s1 - s0.detach())

    with replacing(model, is_activation, linearized):
        z1 = model(inputs.clone())
    return mean_rho(anchor(inputs.clone()).detach(), z1, **distance)


def masked(anchor, model, inputs, masks, **distance):
    """Both networks, with the same masks in place of their ReLUs."""

    def run(network):
        waiting = list(masks)
        with replacing(network, is_activation, lambda _, s: waiting.pop(0) * s):
            outputs = network(inputs.clone())
        assert not waiting
        return outputs

    return mean_rho(run(anchor).detach(), run(model), **distance)


def algorithm_3(anchor, model, x, masks):
    """Δz line by line, for a Sequential. Unlike the printed form, a ReLU updates a₀ and a₁."""
    a0, a1, masks = x, x, iter(masks)
    for old, new in zip(anchor, model, strict=True):
        if is_matrix(old):
            s0, s1 = old(a0).detach(), new(a1)
            a0, a1 = s0, s1
        elif isinstance(old, nn.ReLU):
            m = next(masks)
            da = m * (a1 - a0)
            a0 = m * a0
            a1 = a0 + da
        elif not isinstance(old, nn.Dropout):
            a0, a1 = old(a0).detach(), new(a1)
    return s1 - s0


def patches(layer, x):
    """(groups, rows × positions, inputs): what the layer itself gives with one-hot weights."""
    if not isinstance(layer, CONVOLUTIONS):
        return x.reshape(1, -1, x.shape[-1])
    width, picker = layer.weight[0].numel(), copy.deepcopy(layer)
    one_hot = torch.eye(width, dtype=x.dtype).repeat(layer.groups, 1)
    picker.weight, picker.bias = nn.Parameter(one_hot.reshape(-1, *layer.weight.shape[1:])), None
    return by_position(layer, picker(x).detach())


def by_position(layer, s):
    """(groups, rows × positions, outputs)."""
    if not isinstance(layer, CONVOLUTIONS):
        return s.reshape(1, -1, s.shape[-1])
    return torch.stack([g.movedim(1, -1).flatten(0, -2) for g in s.chunk(layer.groups, 1)])


def kfac(anchor, model, inputs, **distance):
    """A is the mean over positions and S the sum. Parameters of other layers get the diagonal."""
    seen = {}

    def watch(layer, x):
        seen[layer] = x.detach(), layer.forward(x)
        return seen[layer][1].clone()

    with replacing(anchor, is_matrix, watch):
        outputs = anchor(inputs.clone())
    columns = []
    for z in outputs:
        values, vectors = torch.linalg.eigh(output_hessian(z, **distance))
        columns.append((vectors * values.clamp_min(0).sqrt()).T.reshape(-1, *z.shape))
    gradients = [
        torch.autograd.grad(
            outputs, [s for _, s in seen.values()], v, retain_graph=True, materialize_grads=True
        )
        for v in torch.stack(columns, 1)
    ]
    total, counterpart = 0, dict(zip(anchor.modules(), model.modules(), strict=True))
    for (old, (x, _)), columns in zip(seen.items(), zip(*gradients, strict=True), strict=True):
        a, g = patches(old, x), torch.cat([by_position(old, one) for one in columns], 1)
        delta = (counterpart[old].weight - old.weight.detach()).flatten(1)
        if old.bias is not None:
            a = torch.cat([a, torch.ones_like(a[..., :1])], 2)
            delta = torch.cat([delta, (counterpart[old].bias - old.bias.detach())[:, None]], 1)
        # tr(ΔWᵀ S ΔW A) is the sum of (gᵀ ΔW a)² over every pair of a g and an a.
        pairs = g @ (delta.reshape(len(a), -1, a.shape[2]) @ a.mT)
        total = total + pairs.square().sum() / (2 * len(inputs) * a.shape[1])
    factored = {id(p) for layer in seen for p in layer.parameters()}
    rest = torch.cat([torch.full([p.numel()], id(p) not in factored) for p in anchor.parameters()])
    if rest.any():
        diagonal = gauss_newton_diagonal(anchor, inputs, **distance)
        total = total + (diagonal[rest] * step(anchor, model)[rest] ** 2).sum() / 2
    return total
