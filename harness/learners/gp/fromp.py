"""FROMP, from "Continual Deep Learning by Functional Regularisation of Memorable Past".

    loss = cross-entropy / τ + strength · ½ Σ_{s<t} Σ_c d_scᵀ K_sc⁻¹ d_sc
    K_sc = J_sc diag(1 / (H + δ)) J_scᵀ + εI

d_sc is the change in class c's probability at task s's memorable inputs since the last task ended,
and J_sc is that probability's Jacobian then. H is the diagonal Gauss-Newton matrix, summed over all
examples of all past tasks. The state holds the weights, H and the memorable inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import fit
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.modes import evaluating
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.sampling import rank_within
from fsdbench.harness.learners.gp.algebra import cholesky, identity, solve
from fsdbench.harness.learners.gp.fromp_kernel import probability_kernels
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
        objective = self.objective(network, state, task, scenario)
        steps = self.descend(
            network.parameters(),
            objective,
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
