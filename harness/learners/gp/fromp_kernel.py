"""FROMP's kernels K_c = J_c diag(v) J_cᵀ, where J_c is the Jacobian of class c's probability.

A dense layer s = Wa + b needs no Jacobian. With g = ∂p_c/∂s, its share of K_c[n, m] is

    Σ_o g_no g_mo (Σ_i v_oi a_ni a_mi + v_o),

and all classes share the bracket. Other parameters' Jacobians are formed a block at a time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.core.interface import Context, State
from fsdbench.estimators.curvature.gauss_newton import Curvature
from fsdbench.estimators.curvature.taps import MAX_VALUES
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.modes import evaluating, plain_attention
from fsdbench.estimators.networks.running import call_with, forward, placement, two_or_more


class _Signals(Curvature):
    """Each layer's a and g, for the softmax probabilities."""

    def columns(self, outputs: Tensor, chunk: int = 1) -> Iterator[Tensor]:
        yield from _softmax_rows(outputs).split(chunk)


def probability_kernels(view: nn.Module, inputs: Tensor, variances: State) -> Tensor:
    """(classes, M, M), in float64 and eval mode. A parameter without a variance is held fixed."""
    count, inputs, view = len(inputs), two_or_more(inputs), frozen_copy(view)
    dtype, device = placement(view)
    context = Context(Distance("kl", 1.0), dtype, device, 0, "kernel")
    with torch.enable_grad(), plain_attention(), evaluating(view, device):
        signals = _Signals(view, inputs[:3], context, None)
        signals.layers = [
            layer
            for layer in signals.layers
            if layer.dense
            and signals.uses[layer.weight] == 1
            and {layer.weight, layer.bias} - {None} <= variances.keys()
        ]
        outputs, activations, chunks = signals.signals(inputs)
        gradients = [torch.cat(parts) for parts in zip(*chunks, strict=True)]
        shape = (outputs.shape[1], len(inputs), len(inputs))
        kernels, rest = outputs.new_zeros(shape, dtype=torch.float64), dict(variances)
        for layer, a, g in zip(signals.layers, activations, gradients, strict=True):
            a, v = a[:, 0].double(), rest.pop(layer.weight).double()
            if layer.bias is not None:
                a = nn.functional.pad(a, (0, 1), value=1.0)
                v = torch.cat([v, rest.pop(layer.bias).double()[:, None]], 1)
            _add_dense(kernels, a, g[:, :, 0].double(), v)
        for block in _blocks(rest, max(1, MAX_VALUES // len(inputs))):
            for kernel, rows in zip(kernels, _softmax_rows(outputs), strict=True):
                for name, jacobian in _jacobians(view, inputs, rows, block).items():
                    scaled = jacobian.double() * rest[name].flatten()[block[name]].double().sqrt()
                    kernel.addmm_(scaled, scaled.T)
    return kernels[:, :count, :count]


def _softmax_rows(logits: Tensor) -> Tensor:
    """∂p_c/∂z = p_c(e_c − p), as (classes, M, classes). In float32, 1 − p would round to 0."""
    p = logits.double().softmax(1)
    return (p.diag_embed() - p[:, :, None] * p[:, None]).transpose(0, 1).to(logits.dtype)


def _add_dense(kernels: Tensor, a: Tensor, g: Tensor, v: Tensor) -> None:
    """a is (M, in), g is (classes, M, out), and v is (out, in)."""
    units = max(1, MAX_VALUES // 8 // (len(a) * max(a.shape)))
    for v_part, g_part in zip(v.split(units), g.mT.split(units, 1), strict=True):
        brackets = (v_part[:, None] * a) @ a.T
        for kernel, by_unit in zip(kernels, g_part, strict=True):
            kernel += (brackets * by_unit[:, :, None]).mul_(by_unit[:, None]).sum(0)


def _blocks(tensors: State, size: int) -> Iterator[dict[str, slice]]:
    """Stretches of the flattened tensors, `size` numbers in each block."""
    block: dict[str, slice] = {}
    room = size
    for name, tensor in tensors.items():
        start = 0
        while taken := min(room, tensor.numel() - start):
            block[name] = slice(start, start + taken)
            start, room = start + taken, room - taken
            if not room:
                yield block
                block, room = {}, size
    if block:
        yield block


def _jacobians(view: nn.Module, inputs: Tensor, rows: Tensor, block: dict[str, slice]) -> State:
    """Each example's gradient of rowᵀz in the block's parameters, as (M, stretch)."""
    origin = {name: view.get_parameter(name).detach() for name in block}

    def score(parameters: State, example: Tensor, row: Tensor) -> Tensor:
        def network(batch: Tensor) -> Tensor:
            outputs: Tensor = call_with(view, parameters, batch)
            return outputs

        return (forward(network, example[None])[0] * row).sum()

    def together(examples: Tensor, rows: Tensor) -> State:
        found = torch.vmap(torch.func.grad(score), (None, 0, 0))(origin, examples, rows)
        return {n: found[n].reshape(len(rows), -1)[:, at].clone() for n, at in block.items()}

    def alone(example: Tensor, row: Tensor) -> State:
        watched = {name: tensor.detach().requires_grad_() for name, tensor in origin.items()}
        value = score(watched, example, row).requires_grad_()
        found = torch.autograd.grad(value, list(watched.values()), materialize_grads=True)
        pairs = zip(block.items(), found, strict=True)
        return {name: g.to_dense().reshape(1, -1)[:, at].clone() for (name, at), g in pairs}

    step = max(1, MAX_VALUES // sum(tensor.numel() for tensor in origin.values()))
    try:
        parts = list(map(together, inputs.split(step), rows.split(step)))
    except RuntimeError as error:
        if is_interruption(error):
            raise
        # Recurrent layers, and branches on a tensor's values. The loop repeats real faults.
        parts = list(map(alone, inputs, rows))
    return {name: torch.cat([part[name] for part in parts]) for name in block}
