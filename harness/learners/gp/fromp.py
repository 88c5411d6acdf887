"""FROMP, from "Continual Deep Learning by Functional Regularisation of Memorable Past".

    loss = cross-entropy / τ + strength · ½ Σ_{s<t} Σ_c d_scᵀ K_sc⁻¹ d_sc
    K_sc = J_sc diag(1 / (H + δ)) J_scᵀ + εI

d_sc is the change in class c's probability at task s's memorable inputs since the last task ended,
and J_sc is that probability's Jacobian then. H is the diagonal Gauss-Newton matrix, summed over all
examples of all past tasks. The state holds the weights, H and the memorable inputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import fit
from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import Context, State, under
from fsdbench.estimators.curvature.gauss_newton import Curvature
from fsdbench.estimators.curvature.taps import MAX_VALUES
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import (
    call_with,
    evaluating,
    forward,
    placement,
    plain_attention,
    two_or_more,
)
from fsdbench.estimators.statistics.sampling import rank_within
from fsdbench.harness.learners.gp.algebra import cholesky, identity, solve
from fsdbench.harness.learners.gp.memory import (
    alongside,
    count_remembered,
    evened,
    recall,
    remember,
    require_one_label,
)
from fsdbench.harness.learners.interface import (
    Learner,
    Scenario,
    finish,
    prefixed,
    register_learner,
    require_finite,
    weights,
)
from fsdbench.harness.training.loop import outputs_of

CURVATURE = "curvature/"


@register_learner("fromp")
@dataclass(frozen=True)
class Fromp(Learner):
    """Holds the probabilities at a few memorable inputs, under the network's own GP posterior."""

    version = 1
    bayesian = True
    starts_plainly = True
    step_cost = 1.3
    old_task_cost = 0.6

    size: Count = 40
    """The memorable inputs of each task."""
    tau: PositiveFloat = 10.0
    """τ."""
    prior_precision: PositiveFloat = 1e-3
    """δ."""
    jitter: PositiveFloat = 1e-6
    """ε."""
    clip: PositiveFloat | None = 0.1
    """The greatest norm of the whole loss's gradient."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        require_one_label("fromp", examples, scenario)
        network = scenario.network(state).train()
        if task == 1 and self.first_epochs is not None:
            # Without τ, which Adam all but ignores here, and without the clip.
            steps = self.train(network, examples, task, scenario)
        else:
            loss = self.objective(network, state, task, scenario)
            steps = self.descend(
                network.parameters(),
                loss,
                examples,
                task,
                scenario,
                clip=self.clip,
                network=network,
            )
        finish(steps)
        view = scenario.view(network, task)
        logits = outputs_of(view, examples.inputs)
        require_finite([widened(logits).square()])  # The curvature squares the activations.
        means = fit("ewc", view, examples.inputs, distance="kl").state
        old = under(CURVATURE, state)
        curvature = {
            name: means[in_view] * len(logits) + old.get(name, 0)
            for name, in_view in _trained(network, view).items()
        }
        require_finite(curvature.values())
        memory = examples.inputs[memorable(logits, examples.labels, self.size)]
        return state | weights(network) | prefixed(CURVATURE, curvature) | remember(task, memory)

    def datapoints(self, state: State) -> int:
        return count_remembered(state)

    def objective(
        self, network: nn.Module, state: State, task: int, scenario: Scenario
    ) -> Callable[[Examples], Tensor]:
        """A batch's loss. The network must still have the state's weights."""
        if task == 1:
            view = scenario.view(network, task)
            return lambda batch: (
                functional.cross_entropy(view(batch.inputs), batch.labels) / self.tau
            )
        memories = [recall(old, state) for old in range(1, task)]
        inputs = evened(memories)

        def probabilities(outputs: Tensor) -> Tensor:
            """(tasks, classes, M), each task's from its own head."""
            logits = torch.unflatten(widened(outputs), 0, (len(memories), -1))
            if scenario.multi_head:
                by_head = logits.unflatten(2, (-1, scenario.classes))
                logits = by_head.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            return logits.mT.softmax(1)

        with torch.no_grad(), evaluating(network, scenario.device):
            targets = probabilities(forward(network, inputs))
        whiteners = self._whiteners(network, state, memories, scenario).to(targets.dtype)
        run, head = alongside(network, inputs), scenario.head(task)

        def loss(batch: Examples) -> Tensor:
            new, old = run(batch.inputs)
            whitened = (whiteners @ (probabilities(old) - targets)[..., None]).flatten()
            value = functional.cross_entropy(new[:, head], batch.labels) / self.tau
            return value.add(whitened.dot(whitened), alpha=self.strength / 2)

        return loss

    def _whiteners(
        self, network: nn.Module, state: State, memories: list[Tensor], scenario: Scenario
    ) -> Tensor:
        """W with WᵀW = K⁻¹, as (tasks, classes, M, M). Zero where a short memory repeats itself."""
        longest, whiteners = max(map(len, memories)), []
        for old, memory in enumerate(memories, 1):
            view = scenario.view(network, old)
            variances = {
                in_view: 1 / (state[CURVATURE + name] + self.prior_precision)
                for name, in_view in _trained(network, view).items()
            }
            kernels = probability_kernels(view, memory, variances)
            inverses = solve(cholesky(kernels + self.jitter * identity(kernels)), identity(kernels))
            whiteners.append(functional.pad(inverses, (0, longest - len(memory)) * 2))
        require_finite(whiteners)
        return torch.stack(whiteners)


def memorable(logits: Tensor, labels: Tensor, size: int) -> Tensor:
    """The rows with the largest Σ_c p_c(1 − p_c), taken from each class in turn."""
    p = logits.double().softmax(1)
    order = (p * (1 - p)).sum(1).argsort(descending=True, stable=True)
    return order[rank_within(labels[order]).argsort(stable=True)[:size]]


def _trained(network: nn.Module, view: nn.Module) -> dict[str, str]:
    """The parameters that learn: from their names in the network to their names in the view."""
    in_view = {id(parameter): name for name, parameter in view.named_parameters()}
    return {name: in_view[id(p)] for name, p in network.named_parameters() if p.requires_grad}


class _Signals(Curvature):
    """Each layer's a and g, for the softmax probabilities."""

    def columns(self, outputs: Tensor, chunk: int = 1) -> Iterator[Tensor]:
        yield from _softmax_rows(outputs).split(chunk)


def probability_kernels(view: nn.Module, inputs: Tensor, variances: State) -> Tensor:
    """K_c = J_c diag(v) J_cᵀ as (classes, M, M), in float64 and eval mode.

    J_c is the Jacobian of class c's probability. A parameter without a variance is held fixed.
    A dense layer s = Wa + b needs no Jacobian. With g = ∂p_c/∂s, its share of K_c[n, m] is

        Σ_o g_no g_mo (Σ_i v_oi a_ni a_mi + v_o),

    and all classes share the bracket. Other parameters' Jacobians are formed a block at a time.
    """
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
