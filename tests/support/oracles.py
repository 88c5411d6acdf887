"""Plain, slow forms of the estimators, straight from their definitions. No fsdbench code."""

import itertools

import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian


def rho(z0, z1, distance="euclidean", temperature=1.0):
    """One example's distance."""
    if distance == "euclidean":
        return ((z1 - z0) ** 2).sum() / 2
    if distance == "bernoulli-kl":
        p, q = (torch.sigmoid(z / temperature) for z in (z0, z1))
        return (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).sum()
    p, q = (torch.softmax(z / temperature, -1) for z in (z0, z1))
    if distance == "probability":
        return ((q - p) ** 2).sum() / 2
    return (p * (p / q).log()).sum()


def mean_rho(z0, z1, **distance):
    return sum(rho(a, b, **distance) for a, b in zip(z0, z1, strict=True)) / len(z0)


def true_fsd(anchor, model, inputs, **distance):
    return mean_rho(anchor(inputs).detach(), model(inputs), **distance)


def step(anchor, model):
    pairs = zip(anchor.parameters(), model.parameters(), strict=True)
    return torch.cat([(new - old.detach()).flatten() for old, new in pairs])


def jacobians(anchor, inputs):
    """(examples, outputs, parameters), by one backward pass per entry."""
    rows = []
    for x in inputs:
        for output in anchor(x[None].clone()).flatten():
            parts = torch.autograd.grad(
                output, list(anchor.parameters()), retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows).reshape(len(inputs), -1, len(rows[0]))


def output_hessian(z0, **distance):
    z0 = z0.detach()
    return hessian(lambda z: rho(z0, z, **distance), z0).reshape(z0.numel(), z0.numel())


def gauss_newton_diagonal(anchor, inputs, **distance):
    pairs = zip(jacobians(anchor, inputs), anchor(inputs.clone()), strict=True)
    return sum((j * (output_hessian(z, **distance) @ j)).sum(0) for j, z in pairs) / len(inputs)


def ewc(anchor, model, inputs, **distance):
    diagonal = gauss_newton_diagonal(anchor, inputs, **distance)
    return (diagonal * step(anchor, model) ** 2).sum() / 2


def ntk(anchor, model, inputs, **distance):
    z0 = anchor(inputs).detach()
    change = jacobians(anchor, inputs) @ step(anchor, model)
    return mean_rho(z0, z0 + change.reshape(z0.shape), **distance)


def kfac(anchor, model, inputs, **distance):
    """With each layer's Kronecker product written out."""
    total = 0
    for index, (old, new) in enumerate(zip(anchor, model, strict=True)):
        if not isinstance(old, nn.Linear):
            continue
        a, delta = anchor[:index](inputs).detach(), new.weight - old.weight.detach()
        rest, s_factor = anchor[index + 1 :], 0
        for s in old(a).detach():
            j = jacobian(rest, s)
            s_factor = s_factor + j.T @ output_hessian(rest(s), **distance) @ j / len(inputs)
        if old.bias is not None:
            a = torch.cat([a, torch.ones(len(a), 1)], 1)
            delta = torch.cat([delta, (new.bias - old.bias.detach())[:, None]], 1)
        block = torch.kron(s_factor.contiguous(), (a.T @ a / len(a)).contiguous())
        total = total + delta.flatten() @ block @ delta.flatten() / 2
    return total


def laftr(anchor, model, inputs, **distance):
    """Equations 6 to 9."""
    a0 = a1 = inputs
    for old, new in zip(anchor, model, strict=True):
        if isinstance(old, nn.Linear):
            a0, a1 = old(a0).detach(), new(a1)
        else:
            slope = torch.stack([jacobian(old, s).diagonal() for s in a0])
            a0, a1 = old(a0), old(a0) + slope * (a1 - a0)
    return mean_rho(a0, a1, **distance)


def linear_layers(anchor, model):
    """(W₀, b₀, W₁, ΔW, Δb) for each layer."""
    for old, new in zip(anchor[::2], model[::2], strict=True):
        w0, zero = old.weight.detach(), torch.zeros(old.out_features, dtype=torch.float64)
        b0, b1 = (zero, zero) if old.bias is None else (old.bias.detach(), new.bias)
        yield w0, b0, new.weight, new.weight - w0, b1 - b0


def statistics(anchor, inputs, diagonal=False):
    """E[x], Cov(x) and each hidden layer's μ."""
    covariance = torch.cov(inputs.T, correction=0).reshape(inputs.shape[1], -1)
    rates = [(anchor[:i](inputs) > 0).double().mean(0) for i in range(1, len(anchor), 2)]
    return inputs.mean(0), covariance.diag().diag() if diagonal else covariance, rates


def algorithm_1(anchor, model, x, masks):
    """z₀ and Δz, for given inputs and masks."""
    *hidden, (w0, b0, w1, dw, db) = linear_layers(anchor, model)
    a0, da = x, torch.zeros_like(x)
    for (v0, c0, v1, dv, dc), m in zip(hidden, masks, strict=True):
        s0 = a0 @ v0.T + c0
        ds = a0 @ dv.T + da @ v1.T + dc
        a0, da = m * s0, m * ds
    return a0 @ w0.T + b0, a0 @ dw.T + da @ w1.T + db


def algorithm_2(anchor, model, mean, covariance, rates):
    """Line by line as printed."""
    *hidden, last = linear_layers(anchor, model)
    e_a0, cov_a0 = mean, covariance
    e_da, cov_da = torch.zeros_like(mean), torch.zeros_like(covariance)
    for (w0, b0, w1, dw, db), mu in zip(hidden, rates, strict=True):
        e_s0 = w0 @ e_a0 + b0
        e_ds = dw @ e_a0 + w1 @ e_da + db
        e_a0 = mu * e_s0
        e_da = mu * e_ds
        cov_s0 = w0 @ cov_a0 @ w0.T
        cov_ds = dw @ cov_a0 @ dw.T + w1 @ cov_da @ w1.T
        cov_a0 = torch.outer(mu, mu) * cov_s0
        cov_da = torch.outer(mu, mu) * cov_ds
    _, _, w1, dw, db = last
    e_dz = dw @ e_a0 + w1 @ e_da + db
    cov_dz = dw @ cov_a0 @ dw.T + w1 @ cov_da @ w1.T
    return e_dz @ e_dz / 2 + cov_dz.trace() / 2


def enumerated_gates(anchor, model, mean, covariance, rates):
    """BGLN-S's exact expectation. Under fixed masks Δz is affine in x, so two moments suffice."""
    mu, total = torch.cat(rates), 0
    points = torch.cat([mean[None], mean + torch.eye(len(mean))])
    for bits in itertools.product([0.0, 1.0], repeat=len(mu)):
        m = torch.tensor(bits, dtype=torch.float64)
        dz = algorithm_1(anchor, model, points, m.split([len(rate) for rate in rates]))[1]
        slope = dz[1:] - dz[0]
        chance = (m * mu + (1 - m) * (1 - mu)).prod()
        total = total + chance * (dz[0] @ dz[0] + (slope.T @ covariance @ slope).trace()) / 2
    return total


def bgln(propagate, name, anchor, model, inputs, labels):
    """`algorithm_2` or `enumerated_gates`, with the statistics of the variant called `name`."""
    groups = [inputs[labels == c] for c in labels.unique()] if name.endswith("-cw") else [inputs]
    while len(groups) > 1 and (small := [x for x in groups if len(x) < 10]):
        groups = [x for x in groups if len(x) >= 10]
        if len(small) == 1:
            small.append(groups.pop(max(range(len(groups)), key=lambda k: len(groups[k]))))
        groups.append(torch.cat(small))
    return sum(
        len(x) / len(inputs) * propagate(anchor, model, *statistics(anchor, x, "-var" in name))
        for x in groups
    )
